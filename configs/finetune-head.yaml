# Fine-tuning a pretrained backbone under a new head.

preset: finetune   # Start from a preset, and change what follows.

overrides:
  # The head starts at random and moves fast, so give it more room than the backbone.
  # Quote a pattern that starts with *, or YAML takes it for an alias.
  - layers: ["head.*", "*.classifier.*"]
    rules:
      weight-jump: {factor: 10}

  # The pooler is loaded with the backbone, but this model never calls it.
  - layers: ["*.pooler.*"]
    rules:
      not-learning: {severity: ignore}
