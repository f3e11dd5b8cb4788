"""Connecting to Dask. Workers receive pixels and settings, never secrets or the run directory."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

import torch

from sea_eval.errors import InputError
from sea_eval.pipeline.config.audit import ClusterConfig

CONNECT_TIMEOUT_SECONDS = 20
WORKER_TIMEOUT_SECONDS = 120


@contextmanager
def connect_cluster(cluster: ClusterConfig) -> Iterator[Any]:
    """Yield a Dask client with at least one worker. Without a scheduler, start local workers.

    Raises:
        InputError: Dask is not installed, or no scheduler or worker responds within its timeout.
    """
    if find_spec("prefect_dask") is None:
        raise InputError("[cluster] needs Dask; install sea-eval with the extra `cluster`")
    from distributed import Client

    with ExitStack() as stack:
        scheduler = cluster.scheduler or stack.enter_context(_start_local_cluster(cluster))
        try:
            client = stack.enter_context(
                Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
            )
            client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
        except (OSError, ValueError) as error:
            raise InputError(f"cluster.scheduler: {error}") from None
        yield client


def _start_local_cluster(cluster: ClusterConfig) -> Any:
    """Start a scheduler on loopback and worker processes, assigning GPUs round-robin."""
    from distributed import Nanny, Scheduler, SpecCluster

    gpus = [str(index) for index in range(torch.cuda.device_count())]
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(gpus)).split(",")[: len(gpus)]
    count = cluster.workers if isinstance(cluster.workers, int) else len(gpus)
    if count == 0:
        raise InputError("cluster: this machine has no GPU; set workers to a number, or scheduler")
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, torch.get_num_threads() // count))
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
    workers = {}
    for index in range(count):
        gpu = gpus[index % len(gpus)] if gpus else ""
        env = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, "CUDA_VISIBLE_DEVICES": gpu}
        options = loopback | {"nthreads": 1, "memory_limit": 0, "env": env}
        workers[index] = {"cls": Nanny, "options": options}
    scheduler = {"cls": Scheduler, "options": loopback | {"port": 0}}
    return SpecCluster(workers, scheduler, silence_logs=40)
