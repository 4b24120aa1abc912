seed_everything: 0
optimizer:
  class_path: torch.optim.AdamW
trainer:
  max_epochs: 5
  log_every_n_steps: 7
  callbacks:
    - class_path: ckptwatch.CkptWatch
      init_args:
        policy: configs/cautious.yaml   # Or a preset's name, or the keys themselves.
        weights: ["net.2"]
        activations: ["net.1"]
