"""Distributes each shard to all targets, so that no target waits for another."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from contextvars import copy_context

from sea_eval.pipeline.querying.query_runner import QueryRunner

QueryShard = Callable[[QueryRunner, range], None]

PROBE_TIMEOUT_SECONDS = 5.0  # for which an unresponsive target delays crafting for the others
MAX_CONCURRENT_SHARDS = 2  # the next shard starts while the last responses of a shard arrive
# The main thread handles a SIGINT that arrives just before a wait, or on another thread, only
# after that wait ends.
SIGNAL_CHECK_INTERVAL_SECONDS = 0.5


class QueryScheduler:
    """Queries remote targets on background threads, and local targets on the calling thread.

    Local targets alternate with crafting, because they use the same processor. Create instances
    with `schedule_queries`.
    """

    def __init__(self, cancelled: threading.Event, query_shard: QueryShard) -> None:
        self._cancelled, self._query_shard = cancelled, query_shard
        self._runners: list[QueryRunner] = []
        self._executors: dict[QueryRunner, ThreadPoolExecutor] = {}
        self._probes: dict[QueryRunner, Future[None]] = {}
        self._futures: set[Future[None]] = set()

    @property
    def stop_reasons(self) -> dict[str, str]:
        """The message of each stopped target, by target name."""
        return {
            runner.target_name: runner.stop_reason for runner in self._runners if runner.stop_reason
        }

    def probe_targets(self, runners: Iterable[QueryRunner]) -> None:
        """Add `runners` and probe the remote ones. After a timeout, any usable target suffices."""
        for runner in runners:
            self._runners.append(runner)
            if runner.dispatcher.is_remote:
                self._executors[runner] = ThreadPoolExecutor(MAX_CONCURRENT_SHARDS)
        self._probes = {
            runner: self._submit_task(runner, runner.probe_target) for runner in self._executors
        }
        pending = wait(self._probes.values(), PROBE_TIMEOUT_SECONDS).not_done
        while pending and all(
            runner.stop_reason or self._probes.get(runner) in pending for runner in self._runners
        ):
            pending = wait(pending, SIGNAL_CHECK_INTERVAL_SECONDS, FIRST_COMPLETED).not_done

    def submit_shard(self, image_ids: range) -> None:
        """Enqueue `image_ids` for the remote targets, then query the local targets."""
        for runner in self._executors:
            self._submit_task(runner, self._query_after_probe, runner, image_ids)
        for runner in self._runners:
            if runner not in self._executors:
                self._run_task(self._query_after_probe, runner, image_ids)

    def wait_for_responses(self) -> None:
        """Wait for all submitted shards, raising the first exception of a background thread."""
        while self._futures:
            done, self._futures = wait(
                self._futures, SIGNAL_CHECK_INTERVAL_SECONDS, FIRST_EXCEPTION
            )
            for future in done:
                future.result()

    def close(self) -> None:
        """Cancel the requests of all targets first, then wait for their threads."""
        for runner in self._runners:
            runner.dispatcher.cancel_requests()
        for executor in self._executors.values():
            executor.shutdown(cancel_futures=True)
        for runner in self._runners:
            runner.close()

    def _submit_task(
        self, runner: QueryRunner, task: Callable[..., None], *arguments: object
    ) -> Future[None]:
        # Prefect finds the flow that a task belongs to through the submitting thread's context.
        future = self._executors[runner].submit(
            copy_context().run, self._run_task, task, *arguments
        )
        self._futures.add(future)
        return future

    def _run_task(self, task: Callable[..., None], *arguments: object) -> None:
        try:
            task(*arguments)
        except BaseException:
            self._cancelled.set()
            raise
        if all(runner.stop_reason for runner in self._runners):
            self._cancelled.set()

    def _query_after_probe(self, runner: QueryRunner, image_ids: range) -> None:
        if runner in self._probes:
            self._probes[runner].result()
        if not runner.stop_reason:
            self._query_shard(runner, image_ids)


@contextmanager
def schedule_queries(
    runners: Iterable[QueryRunner],
    cancelled: threading.Event,
    query_shard: QueryShard = QueryRunner.query_shard,
) -> Iterator[QueryScheduler]:
    """Probe the targets on entry, accept shards in the body, and wait for responses on exit.

    An exception in the body cancels the outstanding requests. The runners are always closed.

    Args:
        runners: One runner per target. The clean images of a remote target must exist.
        cancelled: Set when further crafting is unnecessary, because every target has stopped or a
            query raised an exception. That exception is raised on a normal exit.
        query_shard: Queries one shard. The Prefect flow wraps it in a task.
    """
    with closing(QueryScheduler(cancelled, query_shard)) as scheduler:
        scheduler.probe_targets(runners)
        yield scheduler
        scheduler.wait_for_responses()
