"""Lends this process's fork server to a command, which would otherwise start one for its first worker."""

import os
from pathlib import Path

from scheduler_app.backends import local

COMMANDS_THAT_TRAIN = {"resume", "run", "scheduler", "serve", "train"}
USUAL_VARIABLES = local.worker_variables(os.environ)


def lending_options(command, env):
    """For `start_command`. A command whose workers get other variables needs a server of its own."""
    ours, theirs = local.worker_variables(os.environ), local.worker_variables(os.environ | env)
    may_share = command in COMMANDS_THAT_TRAIN and ours == theirs == USUAL_VARIABLES
    if not (may_share and (server := local.warm_up())):
        return {}
    requests = server.requests.fileno()
    return {"through": [Path(__file__).with_name("borrower.py"), str(requests)], "pass_fds": [requests]}
