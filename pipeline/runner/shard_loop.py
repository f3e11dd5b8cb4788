"""The main loop of a run: load, craft, save and query, shard by shard."""

import threading
from collections import defaultdict, deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice

from sea_eval.pipeline.generation.image_cache import ImageCache, PendingJob
from sea_eval.pipeline.generation.worker import AttackResult, CraftingCancelledError
from sea_eval.pipeline.progress import Progress
from sea_eval.pipeline.querying.query_runner import create_query_runners
from sea_eval.pipeline.querying.scheduler import schedule_queries
from sea_eval.pipeline.runner.executor import CraftingQueue, ExecutionBackend
from sea_eval.pipeline.runner.preflight import OpenRun

POLL_INTERVAL_SECONDS = 0.5


def process_shards(
    opened: OpenRun, cache: ImageCache, backend: ExecutionBackend, progress: Progress
) -> dict[str, str]:
    """Generate all missing images, and query the targets on each shard once it is saved.

    Crafting and local targets alternate on the calling thread, because they share a device.
    Loading, saving and hosted targets run on background threads. The loop ends early when every
    target has stopped.

    Returns:
        The reason of each target that stopped early, by target name.
    """
    audit, run, cancelled = opened.audit, opened.run, threading.Event()
    default_shard_size, overlap = get_shard_schedule(run.manifest.device)
    shards = list(run.database.iter_shards(audit.shard_size or default_shard_size))
    next_shards = iter(shards)
    save_futures: deque[Future[range]] = deque()
    crafted_counts: defaultdict[str, float] = defaultdict(float)  # by arm

    def report_progress(image_ids: range, arm: str, remaining_count: float) -> None:
        crafted_counts[arm] = max(crafted_counts[arm], image_ids.stop - remaining_count)
        progress.report_progress(f"craft {arm}", crafted_counts[arm], len(opened.samples))

    def save_shard(
        ids: range, jobs: list[PendingJob], results: Future[list[AttackResult]]
    ) -> range:
        while not wait([results], POLL_INTERVAL_SECONDS).done:
            if cancelled.is_set():
                raise CraftingCancelledError
        cache.save_shard(jobs, results.result())
        return ids

    if any(target.record.host for target in opened.targets):
        cache.prepare_clean_images()  # a probe may send any of them
    # On exit, querying stops first, then crafting; images already crafted are still saved.
    with ExitStack() as stack:
        reader, writer = (stack.enter_context(ThreadPoolExecutor(1)) for _ in range(2))
        stack.callback(cancelled.set)
        crafting = stack.enter_context(CraftingQueue(backend, audit.cluster, cancelled))
        runners = create_query_runners(run, audit, opened.targets, progress)
        scheduler = stack.enter_context(schedule_queries(runners, cancelled, backend.query_shard))
        stack.enter_context(suppress(CraftingCancelledError))
        load_futures = deque(
            reader.submit(cache.load_shard, ids) for ids in islice(next_shards, 1 + overlap)
        )
        for image_ids in shards:
            if cancelled.is_set():
                break
            jobs = load_futures.popleft().result()
            results = crafting.submit_jobs(jobs, partial(report_progress, image_ids))
            save_futures.append(writer.submit(save_shard, image_ids, jobs, results))
            load_futures.extend(
                reader.submit(cache.load_shard, ids) for ids in islice(next_shards, 1)
            )
            max_pending = 0 if image_ids is shards[-1] else overlap + crafting.capacity
            while len(save_futures) > max_pending:
                saved_ids = save_futures.popleft().result()
                for arm in opened.arms.crafted:
                    report_progress(saved_ids, arm.arm.name, 0)
                scheduler.submit_shard(saved_ids)
    return scheduler.stop_reasons


def get_shard_schedule(device: str) -> tuple[int, int]:
    """Return the default shard size, and how many shards are loaded and saved during crafting.

    Small shards limit the work lost to an interruption, but a GPU needs full batches. On a CPU,
    crafting uses all cores, so loading overlaps only with saving and querying.
    """
    return (256, 1) if "cuda" in device else (16, 0)
