"""The program sent to a node. It needs Python 3.10, torch 2.3, and psutil only for resource samples."""
