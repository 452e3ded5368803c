"""Getting and reaching machines.

The runner knows a backend only as a `Fleet` (fleet.py): the machines of one attempt at a run. A fleet finds a
`Machine` for each rank (machine.py), starts the worker program on it (launch.py), and gives the worker its
GPUs and threads (allotment.py).

    local, inventory    inventory.py, on the seats of seating.py, by local.py or ssh/
    ray                 ray/
    vast                cloud/, by ssh/
"""
