"""The round loop, merging, dealing data and checkpoints. No Django, SSH or provider."""
