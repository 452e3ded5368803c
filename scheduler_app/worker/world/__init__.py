"""The world of ranks that a program written for torchrun sees.

On one machine it is torch's own. Across several it is a process group written in Python (process_group.py),
whose collectives go over the workers' streams (exchange.py). DDP gets a group of its own machine, so
gradients stay there, and the weights merge by rounds as any script's do. opening.py puts all that in place.
"""
