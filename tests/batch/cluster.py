"""A Ray cluster of two nodes on loopback. As a program, it runs until its standard input closes."""

import os
import secrets
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

LOCAL_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes Ray use 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_memory_monitor_refresh_ms": "0",  # other programs' memory is no reason to kill our workers
    "RAY_enable_metrics_collection": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_register_timeout_seconds": "600",
    "HF_HUB_OFFLINE": "1",
}
# The GPUs are only Ray's bookkeeping. The models run on whatever the workers find.
NODE = {"num_cpus": 1, "num_gpus": 1, "object_store_memory": 80 * 2**20, "node_ip_address": "127.0.0.1"}


class RunningCluster(NamedTuple):
    address: str
    environment: dict[str, str]  # for the programs that join it
    process: psutil.Process

    def processes(self, title):
        found = []
        for child in self.process.children(recursive=True):
            try:
                found += [child] * (title in " ".join(child.cmdline()))
            except psutil.NoSuchProcess:
                continue
        return found


@contextmanager
def running_cluster(home):
    # Without this file the head asks the cloud providers' metadata services where it is, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    caches = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    own = {"HOME": str(home), "XDG_CACHE_HOME": caches, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    environment = os.environ | LOCAL_ONLY | own
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, __file__], env=environment, **pipes) as process:
        address = next((line for line in process.stdout if line.startswith("127.0.0.1:")), "").strip()
        assert address, "The cluster did not start. Ray's logs say why."
        try:
            yield RunningCluster(address, environment, psutil.Process(process.pid))
        finally:
            process.communicate()


if __name__ == "__main__":
    from ray.cluster_utils import Cluster

    cluster = Cluster(
        initialize_head=True,
        head_node_args=NODE | {"include_dashboard": False, "no_monitor": True, "include_log_monitor": False},
    )
    cluster.add_node(**NODE)
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()
