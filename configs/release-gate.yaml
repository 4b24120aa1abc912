# For CI: what a model must be before it ships. See examples/ci_gate.sh.

preset: strict

# `ckptwatch validate` holds the checkpoint to these. Whatever is left out is not checked.
expect:
  model_class: GPT2LMHeadModel
  submodules:
    lm_head: Linear
  config:
    model_type: gpt2
