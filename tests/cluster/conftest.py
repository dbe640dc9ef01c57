import contextlib

import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

from tests.support import alive, eventually
from vecenv._engine.transport import worker_main as worker_main
from vecenv.cluster._runtime import NO_TPU, loopback_only

STORE_BYTES = 80 * 2**20
# Ray takes the disk for full, so that what the store cannot hold fails at once.
NO_SPILLING = {"local_fs_capacity_threshold": 0.0, "oom_grace_period_s": 0}


def descendants():
    return {child for child in psutil.Process().children(recursive=True) if alive(child.pid)}


def env_workers():
    found = set()
    for process in descendants():
        with contextlib.suppress(psutil.NoSuchProcess):
            if worker_main.__name__ in " ".join(process.cmdline()):
                found.add(process)
    return found


def add_node(cluster, **options):
    options |= {"object_store_memory": STORE_BYTES, "include_dashboard": False}
    return cluster.add_node(num_cpus=2, resources=NO_TPU, **options)


@pytest.fixture(scope="module")
def running_cluster():
    before = descendants()
    with loopback_only():
        cluster = Cluster()
        try:
            add_node(cluster, _system_config=NO_SPILLING)
            ray.init(address=cluster.address, logging_level="ERROR", log_to_driver=False)
            yield cluster
        finally:
            started = descendants() - before
            ray.shutdown()
            cluster.shutdown()
    assert eventually(lambda: not any(alive(process.pid) for process in started), 30)


@pytest.fixture
def cluster(running_cluster):
    """Two nodes with two CPUs each. A test may remove the second."""
    if not running_cluster.worker_nodes:
        add_node(running_cluster)
    return running_cluster


@pytest.fixture
def stop_waiting_for_cpus(monkeypatch):
    """A function to call once no more CPUs can come free, as vecenv would wait 3 s for them."""
    return lambda: monkeypatch.setattr("vecenv.cluster._nodes._STALE_SECONDS", 0.1)


@pytest.fixture
def lose_node(cluster):
    """A function that ends all of the second node at once, as a power cut would."""

    def lose():
        (node,) = cluster.worker_nodes
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        residents = raylet.children(recursive=True)
        cluster.remove_node(node, allow_graceful=False)
        for process in residents:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        return node.node_id

    return lose


@pytest.fixture(autouse=True)
def no_process_left():
    """Ray keeps spare processes between tests, so those are checked when the cluster ends."""
    yield
    assert eventually(lambda: not env_workers(), 10)
