"""Weights and activations as `.npy` files, and checkpoints as safetensors."""
