"""Match names; diff two checkpoints; validate one against a model, or load it."""
