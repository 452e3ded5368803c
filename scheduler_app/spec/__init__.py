"""What a user asks for: a job, its settings, and the runs that they expand to."""
