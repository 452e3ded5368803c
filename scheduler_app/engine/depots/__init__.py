"""Merging on one of the workers' machines, whose links are far faster than a laptop's.

That machine keeps a *depot*: a folder of *parcels*, a Merger, and a door through which the other machines put
and get parcels over SSH (worker/node/depot.py, worker/depot/). Only bytes take that way. Every message still
passes the coordinator, which makes all decisions, and tells the depot what to take, merge and pack. So the
run's state does not know where its Merger is.

| File | Job |
|---|---|
| depot.py | the connections to one depot |
| choosing.py | times the ways, and chooses a machine or the coordinator |
| merging_node.py | the depot in use, and its replacement when it is lost |
| node_merger.py | stands in for the Merger |
| homecoming.py | brings checkpoints home in the background |
| model_on_node.py | the run's model, made of those |
| hosts.py | depots that only pass bytes on |
| data_sources.py | where a node gets its data |
| handovers.py | large collectives, and the files that ranks lend each other |

When a depot is lost another takes over from a worker's base, and merging/journal.py has it make up what that
lacks. If that cannot be done, or a worker cannot reach the depot, MergerLost ends the driver. The next one
takes the workers over from the last checkpoint, as a new coordinator would.
"""
