"""What the records say of one run: its time, results, settings and files, as plain values."""
