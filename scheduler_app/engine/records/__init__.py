"""What a run has done, as events and as an account of its time and bytes."""
