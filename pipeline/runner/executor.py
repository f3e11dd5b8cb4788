"""Execution backends for crafting and querying: this process, Dask, or Prefect tasks."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from typing import Any

from sea_eval.pipeline.config.audit import ClusterConfig
from sea_eval.pipeline.generation.cluster import connect_cluster
from sea_eval.pipeline.generation.image_cache import PendingJob
from sea_eval.pipeline.generation.worker import (
    AttackResult,
    ProgressCallback,
    craft_shard,
)
from sea_eval.pipeline.querying.query_runner import QueryRunner

SHARDS_PER_WORKER = 2  # one executing and one in transfer


class InlineExecutor(Executor):
    """Calls the function on the submitting thread, where Ctrl-C interrupts it."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*args, **kwargs))
        return future


class ExecutionBackend:
    """Executes crafting and querying. The Prefect flow overrides it to wrap them in tasks."""

    @contextmanager
    def open_executor(self, dask_client: Any | None) -> Iterator[Executor]:
        """Yield the executor for `craft_shard`: on `dask_client`, or inline if that is None."""
        yield InlineExecutor() if dask_client is None else dask_client.get_executor(pure=False)

    def query_shard(self, runner: QueryRunner, image_ids: range) -> None:
        runner.query_shard(image_ids)


class CraftingQueue(ExitStack):
    """Submits shards to the backend's executor, and closes the executor on exit.

    The executor is opened for the first job, so a run that reuses all images starts no workers.
    """

    def __init__(
        self, backend: ExecutionBackend, cluster: ClusterConfig | None, cancelled: threading.Event
    ) -> None:
        super().__init__()
        self._backend, self._cluster, self._cancelled = backend, cluster, cancelled
        self._client: Any | None = None
        self._executor: Executor | None = None

    @property
    def capacity(self) -> int:
        """The number of pending shards that saturates the workers; 0 without a cluster."""
        return 0 if self._client is None else SHARDS_PER_WORKER * len(self._client.nthreads())

    def submit_jobs(
        self, jobs: list[PendingJob], on_progress: ProgressCallback
    ) -> Future[list[AttackResult]]:
        """Start crafting `jobs`. Without a cluster, this blocks until they are complete."""
        if not jobs:
            return InlineExecutor().submit(list)
        if self._executor is None:
            self._client = self._cluster and self.enter_context(connect_cluster(self._cluster))
            self._executor = self.enter_context(self._backend.open_executor(self._client))
        hooks = () if self._cluster else (on_progress, self._cancelled)  # they are not picklable
        return self._executor.submit(craft_shard, [pending.job for pending in jobs], *hooks)
