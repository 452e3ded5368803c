"""Checkpoints, and the models that are exported from them."""
