"""Sends the pending queries of a run to one target, and stores the responses."""

import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby

from sea_eval.evaluators.answers import Query, Status
from sea_eval.evaluators.dispatch.dispatcher import Responses
from sea_eval.pipeline.config.arm_names import CLEAN, REPEAT
from sea_eval.pipeline.config.audit import Audit
from sea_eval.pipeline.progress import Progress
from sea_eval.pipeline.querying.targets import Target
from sea_eval.pipeline.storage.database import ImageRow, ImageVariantRow, RunDatabase
from sea_eval.pipeline.storage.run_directory import StoredRun

ShardVariants = dict[tuple[int, str], ImageVariantRow]  # by image ID and arm


class QueryRunner:
    """Sends the queries that have no final response in `database`. Must be closed.

    Args:
        audit: The audit that defines the target.
        target: The connected target.
        database: Lists the images, and receives the responses.
        arms: The arms to query for each image.
        load_image: Returns the PNG file of an image in an arm, given the variants of its shard.
        planned_count: The number of queries, which sets the default query limit.
        progress: Receives the response count and the stop reason.

    Attributes:
        stop_reason: The complete message for a stopped target, otherwise None.
    """

    def __init__(
        self,
        audit: Audit,
        target: Target,
        database: RunDatabase,
        arms: Sequence[str],
        load_image: Callable[[ImageRow, str, ShardVariants], bytes],
        planned_count: int,
        progress: Progress,
    ) -> None:
        self.target, self.target_name = target, target.record.name
        self.stop_reason: str | None = None
        self._database, self._arms, self._load_image = database, arms, load_image
        self._progress, self._stop_lock = progress, threading.Lock()
        self.dispatcher = target.create_dispatcher(
            audit, database, planned_count, self._save_responses
        )
        self._completed_count = database.count_final_responses(self.target_name)
        self._total_count = self._count_queries()

    def probe_target(self) -> None:
        """Send a pending query for a clean image, to check that the target responds."""
        retryable_ids = self._database.get_retryable_image_ids(self.target_name)
        unsent = (
            query for query in self._load_clean_queries() if query.image_id not in retryable_ids
        )
        failed = (query for query in self._load_clean_queries() if query.image_id in retryable_ids)
        # Do not probe with retryable images once the target has responded.
        self.dispatcher.probe_target(unsent if self._completed_count else chain(unsent, failed))
        self._report_stop_reason()

    def query_shard(self, image_ids: range) -> None:
        """Send the pending queries for all arms of `image_ids`, and wait for the responses.

        Raises:
            OSError: An image file was modified, or a response cannot be stored.
        """
        self._total_count = self._count_queries()  # an image of this shard may be unreadable
        self.dispatcher.send_queries(self._load_pending_queries(image_ids, self._arms))
        self._report_stop_reason()

    def close(self) -> None:
        """Close the dispatcher, and finalize its responses if every query has been sent."""
        self.dispatcher.close()
        if self._database.count_responses(self.target_name) == self._total_count:
            self.dispatcher.confirm_rejections()

    def _count_queries(self) -> int:
        return (
            self._database.count_readable_images()
            * len(self._arms)
            * len(self.target.record.prompts)
        )

    def _load_clean_queries(self) -> Iterator[Query]:
        """Lazily load one pending query per clean image."""
        for image_ids in self._database.iter_shards(16):
            queries = self._load_pending_queries(image_ids, [CLEAN])
            yield from (next(group) for _, group in groupby(queries, lambda query: query.image_id))

    def _load_pending_queries(self, image_ids: range, arms: Sequence[str]) -> Iterator[Query]:
        """Lazily load the queries image by image, so that a stop leaves complete pairs."""
        responses = self._database.get_responses(self.target_name, image_ids)
        variants = self._database.get_variants(image_ids)
        for image in self._database.get_images(image_ids):
            for prompt in () if image.problem else self.target.record.prompts:
                for arm in arms:
                    response = responses.get((image.id, prompt.name if prompt else "", arm))
                    if response is None or response.status is Status.UNREACHED:
                        yield Query(image.id, arm, self._load_image(image, arm, variants), prompt)

    def _save_responses(self, responses: Responses) -> None:
        self._database.save_responses(self.target_name, responses)
        self._completed_count += sum(
            answer.status is not Status.UNREACHED for _, answer in responses
        )
        self._progress.report_progress(
            f"query {self.target_name}", self._completed_count, self._total_count
        )

    def _report_stop_reason(self) -> None:
        with self._stop_lock:
            if (reason := self.dispatcher.stop_reason) and not self.stop_reason:
                self.stop_reason = f"{self.target_name} stopped: {reason}, then resume the run."
                self._progress.report_message(self.stop_reason)


def create_query_runners(
    run: StoredRun, audit: Audit, targets: Sequence[Target], progress: Progress
) -> Iterator[QueryRunner]:
    """Lazily create a runner for each connected target, for `schedule_queries` to close."""

    def load_image(image: ImageRow, arm: str, variants: ShardVariants) -> bytes:
        path = run.get_image_path(arm, image.file)
        expected_hash = variants[image.id, CLEAN if arm == REPEAT else arm].sha256
        if hashlib.sha256(png := path.read_bytes()).hexdigest() != expected_hash:
            raise OSError(f"{path} changed while the run was using it; resume to regenerate it")
        return png

    for target in targets:
        arms = run.manifest.get_queried_arms(target.record)
        planned_count = target.count_planned_queries(audit, run.database.count_images())
        yield QueryRunner(audit, target, run.database, arms, load_image, planned_count, progress)
