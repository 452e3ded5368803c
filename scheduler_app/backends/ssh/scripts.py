import asyncio
from contextlib import suppress

import asyncssh

from scheduler_app.errors import NodeError

SCRIPT_SECONDS = 60.0
OUTPUT_LIMIT = 1 << 20


async def run_script(
    connection: asyncssh.SSHClientConnection, name: str, script: str, seconds: float = SCRIPT_SECONDS
) -> str:
    """Runs a short sh script, and returns the end of what it and the login printed."""
    output = b""
    try:
        async with asyncio.timeout(seconds):
            # On standard input the script needs no quoting for the login shell, which may be csh or fish.
            process: asyncssh.SSHClientProcess[bytes] = await connection.create_process(
                "sh", stderr=asyncssh.STDOUT, encoding=None
            )
            with suppress(BrokenPipeError):  # a login that has ended already may have said why
                process.stdin.write(script.encode())
                process.stdin.write_eof()
            while data := await process.stdout.read(OUTPUT_LIMIT):
                output = (output + data)[-OUTPUT_LIMIT:]
    except TimeoutError:
        raise NodeError(
            f"{name} lets us log in, but a command did not end within {seconds:g} s. "
            "Check that its shell's start-up files wait for nothing."
        ) from None
    return output.decode(errors="replace")
