"""Programs that are run by their path or with `python -c`, and so import nothing of ours at their top."""
