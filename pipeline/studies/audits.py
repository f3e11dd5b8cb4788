"""Running a study's cells as audits, reusing the finished audits in the output directory."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from sea_eval.attackers.attack import Attack
from sea_eval.errors import InputError
from sea_eval.files import hash_file
from sea_eval.pipeline.config.attack import AttackConfig
from sea_eval.pipeline.config.audit import Audit
from sea_eval.pipeline.data.dataset import load_dataset
from sea_eval.pipeline.progress import Progress
from sea_eval.pipeline.querying.targets import connect_targets, create_targets
from sea_eval.pipeline.runner.audit_runner import run_audit
from sea_eval.pipeline.storage.cache_keys import (
    build_cell_group_key,
    build_cell_key,
    build_identity,
)
from sea_eval.pipeline.storage.run_directory import MANIFEST_FILE, read_manifest
from sea_eval.pipeline.studies.resolution import ResolvedStudy
from sea_eval.zoo.models import load_model

# Larger audits save few control queries, and their pairwise comparisons grow quadratically.
_MAX_ATTACKS_PER_AUDIT = 8
_TIMED_SUFFIX = "-timed"


@dataclass(frozen=True)
class CellLocation:
    """The run and the arm that contain the responses of one cell under one seed."""

    run_directory: Path
    arm: str


@dataclass(frozen=True)
class CellGroup:
    """The cells with the same image limit. `cell_names` is parallel to `audit.attacks`."""

    audit: Audit
    cell_names: list[str]


def group_cells(resolved: ResolvedStudy, out: Path) -> list[CellGroup]:
    """Build one audit per image limit, with one attack per cell and seed."""
    groups: dict[int | None, list[tuple[str, AttackConfig]]] = defaultdict(list)
    for cell in resolved.cells:
        stem = re.sub(r"[^A-Za-z0-9=]+", "-", cell.name)[:40].strip("-=")
        for seed in range(resolved.study.config.seeds):
            name = f"{len(groups[cell.limit]) + 1}-{stem}-seed{seed}"
            groups[cell.limit].append((cell.name, resolved.build_attack(cell, name, seed)))
    return [
        CellGroup(
            resolved.build_audit([attack for _, attack in members], limit, out),
            [cell_name for cell_name, _ in members],
        )
        for limit, members in groups.items()
    ]


def run_groups(
    groups: Sequence[CellGroup], out: Path, progress: Progress
) -> dict[str, list[CellLocation]]:
    """Run the attacks of `groups` that no finished audit under `out` contains.

    Returns:
        The locations of each cell's responses, by cell name and in order of seed.
    """
    locations = defaultdict(list)
    for group in groups:
        audit, keys = group.audit, _build_cell_keys(group.audit)
        located = dict(_iter_finished_cells(out / "audits"))
        attacks_by_key = dict(zip(keys, audit.attacks, strict=True))  # equal cells run once
        pending = [(key, attack) for key, attack in attacks_by_key.items() if key not in located]
        # `max_queries` applies per audit, so splitting would multiply a hosted target's limit.
        is_hosted = any(target.record.host for target in create_targets(audit, offline=False))
        chunk_size = len(keys) if is_hosted else _MAX_ATTACKS_PER_AUDIT
        for start in range(0, len(pending), chunk_size):
            attacks = dict(pending[start : start + chunk_size])
            located |= _run_attacks(audit, attacks, out / "audits", progress)
        for cell_name, key in zip(group.cell_names, keys, strict=True):
            locations[cell_name].append(located[key])
    return locations


def _build_cell_keys(audit: Audit) -> list[str]:
    """Build the cache key of each attack's results. Loads the local models to hash them."""
    samples = load_dataset(audit).samples
    identity = build_identity(audit, samples, [hash_file(sample.path) for sample in samples])
    local = [target for target in create_targets(audit, offline=False) if not target.record.host]
    with connect_targets(audit, local) as local:
        records = [target.record for target in local]
    return [
        build_cell_key(
            identity,
            records,
            attack.name,
            [load_model(surrogate.build_spec()).fingerprint for surrogate in attack.surrogates],
            attack.batch_size,
        )
        for attack in audit.attacks
    ]


def _list_run_directories(audits_directory: Path) -> list[Path]:
    return sorted(path.parent for path in audits_directory.glob(f"*/{MANIFEST_FILE}"))


def _iter_finished_cells(audits_directory: Path) -> Iterator[tuple[str, CellLocation]]:
    """Yield the cache key and location of each attack in a finished audit."""
    for run_directory in _list_run_directories(audits_directory):
        with suppress(InputError):  # a corrupt run is a cache miss
            manifest = read_manifest(run_directory)
            if {target.state for target in manifest.targets} == {"finished"}:
                for arm, entry in zip(manifest.attacks, manifest.settings["attacks"], strict=True):
                    weights = [fingerprint for _, fingerprint in arm.surrogates]
                    key = build_cell_key(
                        manifest.identity, manifest.targets, arm.name, weights, entry["batch_size"]
                    )
                    yield key, CellLocation(run_directory, arm.name)


def _run_attacks(
    group_audit: Audit, attacks: dict[str, AttackConfig], audits_directory: Path, progress: Progress
) -> dict[str, CellLocation]:
    """Run `group_audit` with only `attacks`. The argument and the result are keyed by cache key."""
    audit = group_audit.model_copy(update={"attacks": tuple(attacks.values())})
    # Warm up, so that the first attack's time does not include model preparation.
    warmup_input = torch.zeros(1, 3, audit.data.size, audit.data.size)
    for attack in audit.attacks:
        models = [load_model(surrogate.build_spec()) for surrogate in attack.surrogates]
        Attack(models, attack.settings, device=attack.device).predict(warmup_input)
    # A cached image keeps its crafting time, so runs with an explicit batch size share no images.
    is_timed = any(attack.batch_size for attack in audit.attacks)
    name = build_cell_group_key(list(attacks), [attack.name for attack in audit.attacks])
    run_directory = audits_directory / (name + _TIMED_SUFFIX if is_timed else name)
    source_runs = [
        directory
        for directory in _list_run_directories(audits_directory)
        if not (is_timed or directory.name.endswith(_TIMED_SUFFIX))
    ]
    run_audit(audit, run_directory, progress=progress, reuse=source_runs)
    return {key: CellLocation(run_directory, attack.name) for key, attack in attacks.items()}
