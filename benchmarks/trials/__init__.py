"""Hundreds of small trainings at once, with Roundhouse's arithmetic and none of its machinery.

All replicas' weights are rows of one tensor, so a GPU takes a step of every trial in a few milliseconds. That
is what makes it possible to try a rule on many models, lengths and numbers of workers.
"""
