"""Both ends of the protocol, joined in memory, under seeded schedules of faults.

    python -m tests.simulation 1234              follows that schedule, message by message
    python -m tests.simulation 0 1000000         checks a million

What decides is real: the run's state, each session's state, outbox and link, when a cut link is given up, and
each worker's channel, receiver and protocol. They talk in real frames. What only performs is imitated:
coordinator.py stands in for asyncio and the checkpoints, node.py for a worker's threads, and wire.py for SSH.
A quarter of the schedules merge on a node, which depot.py loses and replaces.

A worker has one process here. Every step adds 1 to every weight, so the right answer is a matter of counting.
referee.py has what is checked. The weights are one number for each fragment (numbers.py), or else the real
Replica and Merger (tensors.py).
"""
