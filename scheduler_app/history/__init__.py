"""Results over time: recording runs and imported logs, checking them, and submitting on a schedule."""
