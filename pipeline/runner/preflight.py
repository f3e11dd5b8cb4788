"""Starting a run: validating all inputs, loading the models, and opening the run directory.

Nothing is written before the last check has passed, so invalid input creates no directory.
"""

import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from sea_eval import plugins
from sea_eval.concurrency import map_in_threads
from sea_eval.errors import InputError
from sea_eval.files import hash_file
from sea_eval.pipeline.config.audit import Audit
from sea_eval.pipeline.data.dataset import Sample, iter_readable_images, load_dataset
from sea_eval.pipeline.generation.arms import Arms, load_arms
from sea_eval.pipeline.querying.targets import (
    Target,
    connect_targets,
    create_targets,
    validate_query_limits,
)
from sea_eval.pipeline.runner.resume import (
    dump_audit_settings,
    find_resumable_attempt,
    merge_previous_attempt,
)
from sea_eval.pipeline.scoring.embeddings import load_embedder
from sea_eval.pipeline.scoring.metrics import requires_embedder
from sea_eval.pipeline.storage.cache_keys import build_identity
from sea_eval.pipeline.storage.database import ImageRow
from sea_eval.pipeline.storage.manifest import RUN_FORMAT, Manifest
from sea_eval.pipeline.storage.run_directory import (
    REPORT_FILES,
    StoredRun,
    lock_directory,
    open_writable_run,
)
from sea_eval.pipeline.storage.series import get_series
from sea_eval.zoo.devices import choose_device

_LIBRARIES = ("sea-eval", "torch", "torchvision", "timm", "transformers", "numpy", "pillow")


@dataclass(frozen=True)
class OpenRun:
    """A validated audit with its loaded models and its locked, writable run directory."""

    audit: Audit
    run: StoredRun
    samples: list[Sample]  # indexed by image ID
    arms: Arms
    targets: list[Target]  # connected; excludes those that this attempt does not query


@contextmanager
def open_run(
    audit: Audit, directory: Path, *, offline: bool, query_targets: bool
) -> Iterator[OpenRun]:
    """Validate `audit`, then create or resume its run in `directory`.

    Args:
        audit: The audit.
        directory: The run directory. It stays locked until the context exits.
        offline: Whether to skip the hosted targets.
        query_targets: Whether to connect the targets. If False, the attempt only crafts.

    Raises:
        InputError: An input is invalid, or `directory` is locked or contains a different run.
    """
    plugins.set_search_directory(audit.directory)
    if query_targets and not audit.targets:
        raise InputError("the audit has no [[targets]]; add one, or craft with `sea-eval attack`")
    is_remote = audit.cluster is not None and audit.cluster.scheduler is not None
    devices = {
        str(attack.device if is_remote else choose_device(attack.device))
        for attack in audit.attacks
    }
    dataset, series = load_dataset(audit, directory), get_series(audit)
    samples = dataset.samples
    next(iter_readable_images(audit, samples))  # raises if no image is readable
    file_hashes = map_in_threads(hash_file, (sample.path for sample in samples))
    identity = build_identity(audit, samples, file_hashes)
    targets = create_targets(audit, offline)
    active = [target for target in targets if query_targets and target.record.state != "skipped"]
    find_resumable_attempt(directory, identity, offline)  # fail before loading any model
    validate_query_limits(audit, active, len(samples))
    with ExitStack() as stack:
        active = stack.enter_context(connect_targets(audit, active))
        if any(requires_embedder(target.record) for target in active):
            load_embedder(audit.scoring.semantic_model)  # fail before any query is paid for
        arms = load_arms(audit, samples)
        active_records = {target.record.name: target.record for target in active}
        manifest = Manifest(
            format=RUN_FORMAT,
            name=audit.name,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            audit_file=str(audit.file) if audit.file else None,
            settings=dump_audit_settings(audit),
            identity=identity,
            libraries={"python": platform.python_version()}
            | {name: version(name) for name in _LIBRARIES},
            device=", ".join(sorted(devices)),
            rules=audit.scoring,
            arms=arms.ordered,
            found=dataset.found_count,
            missing=dataset.missing,
            unlisted=dataset.unlisted,
            notes=[*filter(None, [audit.note]), *arms.notes],
            targets=[active_records.get(target.record.name, target.record) for target in targets],
        )
        directory.mkdir(parents=True, exist_ok=True)
        stack.enter_context(lock_directory(directory))
        # Check again: another command may have written to the directory while the models loaded.
        if previous := find_resumable_attempt(directory, identity, offline):
            manifest = merge_previous_attempt(directory, previous, manifest, active_records)
        for file_name in REPORT_FILES:  # a CI gate must not read a previous attempt's verdict
            (directory / file_name).unlink(missing_ok=True)
        run = stack.enter_context(open_writable_run(directory, manifest))
        run.database.add_images(
            ImageRow(image_id, sample.name, sample.file, file_hashes[image_id], label)
            for image_id, (sample, label) in enumerate(zip(samples, arms.ground_truth, strict=True))
        )
        # Attach them now, so that an interrupted run is also compared.
        if query_targets and directory in series:
            run = series.attach_baselines(run)
        yield OpenRun(audit, run, samples, arms, active)
