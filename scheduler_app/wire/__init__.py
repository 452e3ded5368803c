"""Frames and tensor codecs, shared by the engine and the worker. Python 3.10 and torch only."""
