"""The first help that anyone sees. It imports no command, so it answers at once."""

import sys
from pathlib import Path

COMMANDS = {
    "Train": {
        "init": "Write a starter job",
        "run": "Run your own training script, here and now",
        "train": "Train a job or a YAML experiment, here and now",
        "set": "Change a live run's workers, rate, length or budget",
        "stop": "Stop a run or a set, with a checkpoint",
        "resume": "Continue a run, or extend a finished one",
        "export": "Save a run's model and files",
        "delete": "Delete an experiment with its files",
    },
    "Watch": {
        "status": "List experiments, or show one",
        "logs": "A run's events and its workers' output",
        "monitor": "CPU, memory and GPUs of live workers",
        "shell": "A shell on a worker's node",
        "compare": "What each run took to reach a level: steps, minutes, dollars",
        "report": "A run's log, Gantt chart, summary or HTML page",
        "import_logs": "Add benchmark logs to the history, and check them",
        "tensorboard": "Serve TensorBoard for an experiment",
    },
    "Machines": {
        "nodes": "Add, check, list and remove machines",
        "offers": "Search vast.ai",
        "selftest": "Prove that a machine trains correctly, by every path",
        "standin": "Rehearse renting for free, on this machine",
    },
    "Server": {
        "server": "Install, choose or open a server elsewhere",
        "serve": "The dashboard and the scheduler",
        "scheduler": "The scheduler alone",
        "token": "Print a new API token",
        "import_sqlite": "Move the records from SQLite to PostgreSQL",
    },
}


def overview() -> str:
    lines = ["Roundhouse trains one PyTorch model over cheap, unreliable machines.", ""]
    for group, commands in COMMANDS.items():
        lines += [f"{group}:", *(f"  {name:<15}{purpose}" for name, purpose in commands.items()), ""]
    hints = {
        "Start with": "train mnist",
        "A command's flags": "COMMAND --help",
        "Django's commands": "help --commands",
    }
    return "\n".join(
        [*lines, *(f"{purpose + ':':<19}{typed(command)}" for purpose, command in hints.items())]
    )


def typed(command: str) -> str:
    """A command as this user would type it."""
    return (
        f"python {sys.argv[0]} {command}"
        if Path(sys.argv[0]).name == "manage.py"
        else f"roundhouse {command}"
    )
