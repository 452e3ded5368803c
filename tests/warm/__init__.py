"""Spares the processes that tests start the seconds of importing torch, unless a test is marked `cold`.

Each test process keeps two Pythons waiting, one with the imports of a worker and one with those of a command.
What would start Python starts a small messenger instead. That hands its streams, folder, variables and
arguments to a waiting Python, which forks a process to run them. So commands, local workers and workers over
SSH are still processes of their own, that run their own program from its first line.

    pythons.py        starts the two, and sends workers and commands to them
    messenger.py      stands in for `python`
    server.py         waits, and forks
    for_workers.py    what each of the two has done
    for_commands.py   before it waits
"""
