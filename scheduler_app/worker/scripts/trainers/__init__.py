"""An adapter for each training framework. preparing.py says when it is imported."""
