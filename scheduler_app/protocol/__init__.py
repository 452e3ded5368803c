"""What the engine and the worker share: messages, frames and tensor codecs. Python 3.10 and torch only."""
