"""Several runs side by side: what differs, how each did, and what each took to reach a level."""
