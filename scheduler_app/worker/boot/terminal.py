"""What `python -c` runs on a node for the `shell` command.

Arguments: a marker that sets our bytes off from a login's, the worker's process id, TERM, and the terminal's
columns and lines, which are 0 without one.
"""

import os
import pty
import sys
from pathlib import Path

if __name__ == "__main__":
    marker, pid, os.environ["TERM"], columns, lines = sys.argv[1:]
    folder = Path("/proc", pid, "cwd")
    os.chdir(folder if folder.is_dir() else Path.home())
    shell = os.environ.get("SHELL", "/bin/sh")
    os.write(1, marker.encode() + b"+")
    if columns == "0":
        os.dup2(1, 2)
        os.execvp(shell, [shell])
    ending = pty.spawn(["/bin/sh", "-c", 'stty cols "$1" rows "$2"; exec "$0"', shell, columns, lines])
    sys.exit(os.waitstatus_to_exitcode(ending))
