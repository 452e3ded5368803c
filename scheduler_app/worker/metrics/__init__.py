"""Figures on their way from the training loop to the coordinator."""
