"""Renting for a run, within its budget, and making sure that nothing is left billing."""
