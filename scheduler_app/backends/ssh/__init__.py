"""Reaching a machine over SSH. `line` and `listing` do not import asyncssh."""

import warnings

# Importing asyncssh makes cryptography warn about DSA, which the user can do nothing about.
warnings.filterwarnings("ignore", module=r"asyncssh\.crypto")
