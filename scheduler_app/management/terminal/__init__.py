"""Draws the reports in a terminal."""
