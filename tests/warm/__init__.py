"""Spares the processes that tests start the seconds of importing torch, unless a test is marked `cold`."""
