"""What runs on an instance besides the worker: the watchdog, its feeding, and the check of the GPUs."""

import math
import shlex

MARKER, WORKS = "roundhouse-says", "works"
WATCHED = "roundhouse-watched"
# `ROUNDHOUSE_NET_DEV` and `ROUNDHOUSE_CHECK_DEVICE` are set by the stand-in, which has neither a
# network interface nor a GPU of its own.
FEED = f"""
touch ~/.roundhouse-fed || exit
[ -n "$(find ~/.roundhouse-watching -mmin -3 2>/dev/null)" ] && echo {WATCHED}
echo {MARKER}
cat "${{ROUNDHOUSE_NET_DEV:-/proc/net/dev}}"
"""

WATCHDOG = """\
cd "${HOME:-/root}"
touch .no_auto_tmux
destroy() {
  url=@URL@/api/v0/instances/$CONTAINER_ID/
  auth="Bearer $CONTAINER_API_KEY"
  curl -fsS -m 30 -X DELETE -H "Authorization: $auth" -H 'Content-Type: application/json' -d '{}' "$url" ||
  wget -qO- -T 30 -t 1 --method=DELETE --header="Authorization: $auth" "$url" ||
  for python in python3 /opt/conda/bin/python /venv/main/bin/python; do
    "$python" -c 'import sys, urllib.request as u
u.urlopen(u.Request(sys.argv[1], None, {"Authorization": sys.argv[2]}, method="DELETE"), timeout=30)' \\
      "$url" "$auth" && break
  done
}
(
  trap '' HUP
  fed=$(date +%s)
  while :; do
    if [ -n "$CONTAINER_ID" ] && [ -n "$CONTAINER_API_KEY" ]; then touch .roundhouse-watching; fi
    sleep @PAUSE@
    if rm .roundhouse-fed 2>/dev/null; then fed=$(date +%s); fi
    if [ $(($(date +%s) - fed)) -gt @TIMEOUT@ ]; then destroy; fi
  done
) </dev/null >.roundhouse-watchdog.log 2>&1 &
"""

GPU_CHECK = f"""
import importlib.util, os, subprocess, sys
device = os.environ.get("ROUNDHOUSE_CHECK_DEVICE", "cuda:" + sys.argv[1])
try:
    if importlib.util.find_spec("torch"):
        import torch
        ones = torch.ones(64, 64, device=device)
        assert (ones @ ones).sum().item() == 64**3, "it multiplies wrongly"
    if device != "cpu":
        subprocess.run(["nvidia-smi", "-i", sys.argv[1]], check=True, capture_output=True)
    verdict = "{WORKS}"
except Exception as error:
    verdict = " ".join(str(error).split())[:300]
print("{MARKER}", verdict)
"""


def gpu_check(python: str, index: int) -> str:
    """A script that says WORKS, or what is wrong with that GPU."""
    return shlex.join([python, "-c", GPU_CHECK, str(index)]) + "\n"


def watchdog(url: str, timeout: float) -> str:
    """An onstart script that destroys its instance, with the instance's own key, once it goes unfed."""
    values = {"@URL@": shlex.quote(url), "@PAUSE@": _pause(timeout), "@TIMEOUT@": math.ceil(timeout)}
    script = WATCHDOG
    for name, value in values.items():
        script = script.replace(name, str(value))
    return script


def watchdog_delay(timeout: float) -> float:
    """The longest that an instance outlives its last feeding."""
    return math.ceil(timeout) + 2 * _pause(timeout) + 1


def _pause(timeout: float) -> int:
    return min(10, math.ceil(timeout / 20))


def said(output: str) -> str | None:
    """What one of the programs above printed, without what the login did. None if it did not get that far."""
    _, marker, text = output.rpartition(MARKER)
    return text.strip() if marker else None


def traffic(net_dev: str) -> tuple[int, int] | None:
    """Bytes down and up, from the text of /proc/net/dev."""
    lines = (line.partition(":") for line in net_dev.splitlines())
    rows = [counts.split() for name, _, counts in lines if name.strip() != "lo"]
    rows = [
        row for row in rows if len(row) == 16 and all(each.isdecimal() and len(each) < 17 for each in row)
    ]
    return (sum(int(row[0]) for row in rows), sum(int(row[8]) for row in rows)) if rows else None
