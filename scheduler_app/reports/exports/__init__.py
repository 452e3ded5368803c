"""Runs in the formats that other programs read: JSON, HTML, TensorBoard's and Ray Train's."""
