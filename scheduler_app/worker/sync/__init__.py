"""Keeps a worker's model in step with the run's, for jobs and scripts alike."""
