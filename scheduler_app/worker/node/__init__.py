"""The supervisor, and all that it does on the node around the training. None of it imports torch."""
