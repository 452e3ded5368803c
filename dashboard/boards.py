"""Starts TensorBoard for an experiment: the `tensorboard` command, as a child of the server."""

import select
import subprocess
import sys
import tempfile
import threading

from dashboard.children import child_environment
from scheduler_app.bundled import PACKAGES_DIR
from scheduler_app.errors import BadInput, RoundhouseError
from scheduler_app.models import Board, Experiment
from scheduler_app.reports.exports.tensorboard_file import check_tensorboard
from scheduler_app.reports.formats import gist

MOST_BOARDS = 4
START_SECONDS = 120
STARTING = threading.Lock()


def start(experiment: Experiment) -> None:
    check_tensorboard()
    with STARTING:
        if Board.url_of(experiment):
            return
        if len(others := Board.serving()) >= MOST_BOARDS:
            named = ", ".join(str(board.experiment_id) for board in others)
            raise BadInput(f"TensorBoard is already serving experiments {named}. Stop one of those first.")
        _spawn(experiment)


def _spawn(experiment: Experiment) -> None:
    program = [sys.executable, "-c", "from dashboard.manage import main; main()"]
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        helper = subprocess.Popen(
            [*program, "tensorboard", str(experiment), "--until-stdin-closes"],
            cwd=PACKAGES_DIR,
            env=child_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
        )
        assert helper.stdout
        if not (select.select([helper.stdout], [], [], START_SECONDS)[0] and helper.stdout.readline()):
            helper.kill()
            helper.communicate()
            errors.seek(0)
            raise RoundhouseError(f"TensorBoard did not start: {gist(errors.read())[-500:] or 'no answer'}")
    threading.Thread(target=_hold_input_open, args=[helper], name=f"board-{experiment}", daemon=True).start()


def _hold_input_open(helper: subprocess.Popen[bytes]) -> None:
    with helper:
        helper.wait()
