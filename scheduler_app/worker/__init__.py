"""The program sent to a node. It needs Python 3.10, torch 2.3, and psutil only for resource samples."""

import logging

logging.getLogger(__name__).propagate = False  # or a job that logs at DEBUG would print our lines
