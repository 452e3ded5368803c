"""Measurements of the real product. `python -m benchmarks --help` says how to run them."""
