"""Runs any command, and lets whichever of its Python processes trains join the run.

The worker's trainer process is the *host* (host.py). It starts the command with startup/ on its PYTHONPATH,
so each Python of the command connects to the host when it imports torch, and is a *guest* (guest.py). From
there on it is like a script's process. A script's process is a host too, for the Pythons that it starts.
"""
