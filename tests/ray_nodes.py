"""Starts the nodes of a Ray cluster, a line of JSON at a time. Only `ray_cluster.py` may run it.

`ray start` adds no node to a cluster that is held to 127.0.0.1, so this is Ray's own cluster for tests.
"""

import json
import os
import sys

from ray.cluster_utils import Cluster
from ray.experimental import internal_kv

cluster = Cluster()


def start_node(env, **options):
    os.environ.update(env)
    node = cluster.add_node(object_store_memory=100_000_000, include_log_monitor=False, **options)
    return [started.process.pid for kind in node.all_processes.values() for started in kind]


def actor_states():
    return [actor["State"] for actor in cluster.global_state.actor_table(None).values()]


def claim_version(version):
    metadata = json.loads(internal_kv._internal_kv_get("CLUSTER_METADATA", namespace="cluster"))
    changed = json.dumps(metadata | {"ray_version": version})
    internal_kv._internal_kv_put("CLUSTER_METADATA", changed, namespace="cluster")


with os.fdopen(os.dup(1), "w") as answers:
    os.dup2(2, 1)
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(globals()[name](**arguments)), file=answers, flush=True)
