"""An adapter for each training framework. frameworks.py says when it is imported."""
