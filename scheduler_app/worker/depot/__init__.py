"""A depot, on the node that merges, and each worker's way to it. engine/depots/__init__.py has the theory."""
