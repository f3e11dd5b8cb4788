"""Crafting and querying as Prefect tasks, and progress as artifacts of the flow run."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any, cast

from prefect import get_run_logger, task
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.cache_policies import NO_CACHE
from prefect.utilities.annotations import quote

from sea_eval.pipeline.progress import Progress
from sea_eval.pipeline.querying.query_runner import QueryRunner
from sea_eval.pipeline.runner.executor import ExecutionBackend, InlineExecutor

_PROGRESS_INTERVAL_SECONDS = 5.0


# No caching or persistence: the run directory has the results, and Prefect would hash and pickle
# the pixels.
@task(name="craft", cache_policy=NO_CACHE, persist_result=False)
def run_craft_task(call: Callable[[], Any]) -> Any:
    return call()


@task(
    name="evaluate",
    task_run_name="evaluate {target} {first}-{last}",
    cache_policy=NO_CACHE,
    persist_result=False,
)
def run_evaluate_task(runner: QueryRunner, target: str, first: int, last: int) -> None:
    runner.query_shard(range(first - 1, last))


class CraftTaskExecutor(Executor):
    """Runs each call as the task `craft`: on a Prefect task runner, or inline without one."""

    def __init__(self, task_runner: Any | None = None) -> None:
        self._task_runner = task_runner

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        # Prefect searches a task's arguments for futures, but does not look inside a partial.
        call = partial(function, *args, **kwargs)
        if self._task_runner is None:
            return InlineExecutor().submit(run_craft_task, call)
        future: Future[Any] = Future()
        task_future = self._task_runner.submit(run_craft_task, {"call": call})
        task_future.add_done_callback(partial(_copy_result, future))
        return future


class PrefectBackend(ExecutionBackend):
    """Records the crafting of each shard, and its queries to each target, as task runs."""

    @contextmanager
    def open_executor(self, dask_client: Any | None) -> Iterator[Executor]:
        if dask_client is None:
            yield CraftTaskExecutor()
        else:
            from prefect_dask.task_runners import DaskTaskRunner

            with DaskTaskRunner(address=dask_client.scheduler.address) as task_runner:
                yield CraftTaskExecutor(task_runner)

    def query_shard(self, runner: QueryRunner, image_ids: range) -> None:
        quoted_runner = cast(QueryRunner, quote(runner))  # or Prefect would search it for futures
        run_evaluate_task(quoted_runner, runner.target_name, image_ids.start + 1, image_ids.stop)


class ArtifactProgress(Progress):
    """Shows a progress artifact per step, and logs warnings. Construct it inside the flow."""

    def __init__(self) -> None:
        self._context, self._logger = copy_context(), get_run_logger()
        self._artifact_ids: dict[str, Any] = {}
        self._last_updates: dict[str, tuple[float, float]] = {}  # monotonic time and percent
        self._lock = threading.Lock()

    def report_progress(self, step: str, completed: float, total: int) -> None:
        percent, now = min(100.0, 100 * completed / total), time.monotonic()
        with self._lock:
            last_time, last_percent = self._last_updates.get(step, (float("-inf"), -1))
            is_throttled = percent < 100 and now < last_time + _PROGRESS_INTERVAL_SECONDS
            if percent == last_percent or is_throttled:
                return
            self._last_updates[step] = now, percent
            try:
                self._context.run(self._publish_progress, step, percent)
            except Exception as error:  # an unreachable server must not end a run with paid queries
                self._logger.warning("Could not publish progress: %s", type(error).__name__)

    def report_message(self, message: str) -> None:
        self._logger.warning("%s", message)

    def _publish_progress(self, step: str, percent: float) -> None:
        if step in self._artifact_ids:
            update_progress_artifact(self._artifact_ids[step], percent)
        else:
            self._artifact_ids[step] = create_progress_artifact(percent, description=step)


def _copy_result(future: Future[Any], task_future: Any) -> None:
    try:
        future.set_result(task_future.result())
    except BaseException as error:  # includes the cancellation of a Dask future
        future.set_exception(error)
