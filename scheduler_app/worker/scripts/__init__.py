"""Runs a user's own script as a worker: joining, sharing out its data, and restarts."""
