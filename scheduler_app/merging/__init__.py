"""Updates in, bases and merged weights out. It needs only Python 3.10 and torch, as a node has them."""
