"""What the benchmarks share: driving Roundhouse, watching processes, and reporting."""
