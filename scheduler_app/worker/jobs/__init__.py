"""The built-in training loop, over a job's functions."""
