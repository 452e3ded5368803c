"""Only sitecustomize.py belongs here, since this folder goes on the PYTHONPATH of a command."""
