"""The watchdog: a shell loop on each instance that destroys it once no coordinator has reset it for a while.

A reset touches a file, which the loop removes. The files' names stay as they are, because a coordinator may
adopt an instance that an earlier release started.

While the instance waits for a next run, another file holds the end of that wait, by the instance's own clock,
and only that counts. The loop renames the file when the time has come, and a run that takes the instance
removes it. Only one of the two can succeed, so a run never gets an instance that is about to be destroyed.

The same script prepares the instance for logins. It passes on the image's variables, which sshd would drop,
and keeps our key in a file that sshd accepts: some hosts leave it with a wrong owner or mode, or wipe it.
"""

import math
import shlex

from scheduler_app.backends.cloud.provider import WatchdogReport
from scheduler_app.errors import NodeError

MARKER, WATCHED = "roundhouse-says", "roundhouse-watched"
# The stand-in sets ROUNDHOUSE_NET_DEV, because its instances have no network interface of their own.
RESET = f"""
touch ~/.roundhouse-fed || exit
[ -n "$(find ~/.roundhouse-watching -mmin -3 2>/dev/null)" ] && echo {WATCHED}
echo {MARKER}
cat "${{ROUNDHOUSE_NET_DEV:-/proc/net/dev}}"
"""
BEGIN_WAIT = """
echo $(($(date +%s) + @SECONDS@)) >~/.roundhouse-waits.new || exit
mv ~/.roundhouse-waits.new ~/.roundhouse-waits || exit
"""
# The reset comes first, and the loop looks for it last. So it never finds neither the wait nor the reset.
END_WAIT = """
touch ~/.roundhouse-fed && rm -f ~/.roundhouse-waits || exit
if [ -e ~/.roundhouse-waited ]; then echo its wait is over; exit; fi
"""

# It sets ROUNDHOUSE_ETC_ENVIRONMENT too, as the real file is the user's own.
WATCHDOG = """\
cd "${HOME:-/root}"
touch .no_auto_tmux
env | grep -E '^[A-Za-z_][A-Za-z0-9_]*=' |
  grep -Ev '^(CONTAINER_API_KEY|JUPYTER_TOKEN|HOME|PWD|OLDPWD|SHLVL|TERM|_|SSH_[A-Z_]*)=' \\
  >>"${ROUNDHOUSE_ETC_ENVIRONMENT:-/etc/environment}"
authorize() {
  mkdir -p .ssh
  grep -qsF @KEY@ .ssh/authorized_keys || printf '\\n%s\\n' @KEY@ >>.ssh/authorized_keys
  chown "$(id -u)" . .ssh .ssh/authorized_keys
  chmod go-w . .ssh .ssh/authorized_keys
}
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
  reset_at=$(date +%s)
  while :; do
    authorize
    if [ -n "$CONTAINER_ID" ] && [ -n "$CONTAINER_API_KEY" ]; then touch .roundhouse-watching; fi
    sleep @PAUSE@
    wait_ends=
    read -r wait_ends 2>/dev/null <.roundhouse-waits
    now=$(date +%s)
    if rm .roundhouse-fed 2>/dev/null; then reset_at=$(date +%s); fi
    if [ -n "$wait_ends" ] && [ "$now" -ge "$wait_ends" ]; then mv .roundhouse-waits .roundhouse-waited; fi
    if [ -e .roundhouse-waited ]; then destroy
    elif [ -z "$wait_ends" ] && [ $((now - reset_at)) -gt @TIMEOUT@ ]; then destroy
    fi
  done
) </dev/null >.roundhouse-watchdog.log 2>&1 &
"""


def start_script(url: str, timeout: float, public_key: str) -> str:
    """It runs at each boot, and destroys the instance with the instance's own key."""
    values = {"@URL@": shlex.quote(url), "@PAUSE@": _pause(timeout), "@TIMEOUT@": math.ceil(timeout)}
    script = WATCHDOG.replace("@KEY@", shlex.quote(public_key))
    for name, value in values.items():
        script = script.replace(name, str(value))
    return script


def begin_wait(seconds: float) -> str:
    """The instance's clock counts whole seconds, so one is added lest it fire early."""
    return BEGIN_WAIT.replace("@SECONDS@", str(math.ceil(seconds) + 1)) + RESET


def delay(timeout: float) -> float:
    """The longest that an instance outlives the last reset."""
    return math.ceil(timeout) + 2 * _pause(timeout) + 1


def _pause(timeout: float) -> int:
    return min(10, math.ceil(timeout / 20))


def read_report(output: str) -> WatchdogReport:
    """Reads what RESET printed, after whatever the login did."""
    _, marker, counters = output.rpartition(MARKER)
    if not marker:
        raise NodeError(f"Its watchdog cannot be reset: {output.strip()[-200:]}")
    return WatchdogReport(WATCHED in output, traffic(counters))


def traffic(net_dev: str) -> tuple[int, int] | None:
    """Bytes down and up, from the text of /proc/net/dev."""
    lines = (line.partition(":") for line in net_dev.splitlines())
    rows = [counts.split() for name, _, counts in lines if name.strip() != "lo"]
    rows = [
        row
        for row in rows
        if len(row) == 16 and all(figure.isdecimal() and len(figure) < 17 for figure in row)
    ]
    return (sum(int(row[0]) for row in rows), sum(int(row[8]) for row in rows)) if rows else None
