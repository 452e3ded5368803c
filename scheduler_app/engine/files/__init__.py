"""The files that workers write, on their way into the run's folder."""
