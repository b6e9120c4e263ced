"""Run in an empty network namespace: a sweep on two Ray nodes, one killed while both train."""

import fcntl
import itertools
import os
import socket
import struct
import sys
import threading
import time
from pathlib import Path

from prunery.cli.main import main
from tests.nets import tiny

SET_INTERFACE_FLAGS, UP = 0x8914, 1
_TRAINING_STEPS = itertools.count()


def gated(num_classes):
    """A model that stops in its second epoch until the node is killed, so runs can be short."""
    model = tiny(num_classes)
    model.register_forward_pre_hook(_wait_for_the_kill)
    return model


def _wait_for_the_kill(model, _):
    if model.training and next(_TRAINING_STEPS) >= 18:
        while not Path(os.environ["KILLED"]).exists():
            time.sleep(0.1)


def kill_while_both_train(cluster, node):
    while (
        sum(
            not (path.parent / "result.json").exists()
            for path in Path().glob("o/*/*/checkpoint.pt")
        )
        < 2
    ):
        time.sleep(0.1)
    cluster.remove_node(node, allow_graceful=False)
    Path(os.environ["KILLED"]).touch()


if __name__ == "__main__":
    fcntl.ioctl(socket.socket(), SET_INTERFACE_FLAGS, struct.pack("16sH14x", b"lo", UP))
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    os.environ["KILLED"] = str(Path("killed").resolve())
    from ray.cluster_utils import Cluster

    size = {"num_cpus": 1, "object_store_memory": 100 << 20}
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
    cluster = Cluster(
        True, head_node_args=size | {"include_dashboard": False, "_system_config": quick}
    )
    try:
        threading.Thread(
            target=kill_while_both_train, args=(cluster, cluster.add_node(**size)), daemon=True
        ).start()
        status = main([*sys.argv[1:], "--ray", cluster.address])
    finally:
        cluster.shutdown()
    sys.exit(status)
