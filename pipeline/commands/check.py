"""`sea-eval check`: sends a few clean images to each target, and shows the parsed responses."""

import threading
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from tempfile import TemporaryDirectory

from sea_eval.errors import InputError
from sea_eval.pipeline.config.arm_names import CLEAN
from sea_eval.pipeline.config.audit import Audit
from sea_eval.pipeline.data.dataset import iter_readable_images, load_dataset
from sea_eval.pipeline.data.images import encode_png
from sea_eval.pipeline.progress import Progress
from sea_eval.pipeline.querying.query_runner import QueryRunner
from sea_eval.pipeline.querying.scheduler import schedule_queries
from sea_eval.pipeline.querying.targets import connect_targets, create_targets
from sea_eval.pipeline.reporting.tables import Table
from sea_eval.pipeline.scoring.formatting import format_subject
from sea_eval.pipeline.scoring.predictions import TargetPrompt, parse_prediction
from sea_eval.pipeline.storage.database import ImageRow, RunDatabase
from sea_eval.zoo.hub import set_hub_access

IMAGE_COUNT = 3
# The default query limit is twice the planned count, so this allows for 12 more retries.
EXTRA_PLANNED_QUERIES = 6
MAX_CELL_LENGTH = 200


@dataclass(frozen=True)
class CheckResult:
    """The responses as a table, and one message for each target that is not usable."""

    table: Table
    problems: list[str]


def check_targets(audit: Audit, offline: bool = False) -> CheckResult:
    """Query every target with the first readable images, without creating a run.

    Args:
        audit: Defines the images and the targets.
        offline: Whether to skip hosted targets and downloads.

    Raises:
        InputError: No image is readable, there is no target, or a target cannot be connected.
    """
    samples = islice(iter_readable_images(audit, load_dataset(audit).samples), IMAGE_COUNT)
    images = {sample.name: encode_png(pixels) for sample, pixels in samples}
    targets = [
        target for target in create_targets(audit, offline) if target.record.state != "skipped"
    ]
    if not targets:
        raise InputError("the audit has no target that can be queried; add one under [[targets]]")
    with (
        set_hub_access(not offline),
        connect_targets(audit, targets) as targets,
        TemporaryDirectory() as directory,
        closing(RunDatabase(Path(directory, "check.sqlite"), writable=True)) as database,
    ):
        database.add_images(ImageRow(index, name, name, "") for index, name in enumerate(images))
        runners = [
            QueryRunner(
                audit,
                target,
                database,
                arms=[CLEAN],
                load_image=lambda image, *_: images[image.name],
                planned_count=len(images) * len(target.record.prompts) + EXTRA_PLANNED_QUERIES,
                progress=Progress(),
            )
            for target in targets
        ]
        with schedule_queries(runners, threading.Event()) as scheduler:
            scheduler.submit_shard(range(len(images)))
        return _summarize_responses(runners, database, list(images))


def _summarize_responses(
    runners: list[QueryRunner], database: RunDatabase, image_names: list[str]
) -> CheckResult:
    rows, problems = [], []
    for runner in runners:
        record, is_usable = runner.target.record, False
        responses = database.get_responses(record.name, range(len(image_names)))
        for (image_id, image_name), prompt in product(enumerate(image_names), record.prompts):
            target_prompt = TargetPrompt(record, prompt)
            if response := responses.get((image_id, target_prompt.prompt_name, CLEAN)):
                prediction = parse_prediction(response, record.form, target_prompt.classes)
                is_usable |= prediction.missing_reason is None
                is_unknown = target_prompt.classes and prediction.class_index is None
                label = prediction.top1_label + (" (not one of its classes)" if is_unknown else "")
                cells = (
                    prediction.display_text,
                    f"({prediction.missing_reason})" if prediction.missing_reason else label,
                )
                heading = format_subject(record.name, target_prompt.prompt_name)
                rows.append([heading, image_name, *(cell[:MAX_CELL_LENGTH] for cell in cells)])
        if (stop_reason := runner.dispatcher.stop_reason) or not is_usable:
            problems.append(f"{record.name}: {stop_reason or 'no response was usable'}.")
    headings = ["Target", "Image", "Response", "Parsed as"]
    return CheckResult(Table("Responses to clean images", headings, rows), problems)
