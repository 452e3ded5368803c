"""Workers as actors of an existing Ray cluster. Only `driver.py`, a process of its own, imports Ray."""
