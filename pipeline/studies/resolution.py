"""Resolving a study against the available checkpoints and the selected scale."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sea_eval.attackers.recipes import DEFAULT_RECIPE, resolve
from sea_eval.attackers.settings import ResolvedSettings
from sea_eval.errors import InputError, create_unknown_name_error
from sea_eval.pipeline.config.attack import AttackConfig
from sea_eval.pipeline.config.audit import Audit
from sea_eval.pipeline.data.dataset import load_dataset
from sea_eval.pipeline.scoring.metrics import METRICS
from sea_eval.pipeline.studies.config import RawConfig, Study, StudyConfig
from sea_eval.pipeline.studies.grid import Cell, iter_cell_labels, prefix_errors
from sea_eval.pipeline.studies.paper_targets import PAPER_TARGETS
from sea_eval.settings import validate_settings
from sea_eval.zoo.models import describe_missing_files
from sea_eval.zoo.spec import ModelSpec


@dataclass(frozen=True)
class ResolvedStudy:
    """The cells and targets that a study runs, without models whose checkpoints are missing.

    Attributes:
        targets: The raw `[[targets]]` entries, side targets included.
        missing_checkpoints: For each omitted model, one message per missing file.
        dropped_cells: The names of the cells with fewer available surrogates than `per_step`.
    """

    study: Study
    cells: list[Cell]
    targets: list[RawConfig]
    missing_checkpoints: dict[str, list[str]]
    dropped_cells: list[str]

    @property
    def side_target_names(self) -> set[str]:
        return {expand_target(entry).get("name", "") for entry in self.study.config.side_targets}

    @property
    def missing_file_messages(self) -> list[str]:
        return [message for messages in self.missing_checkpoints.values() for message in messages]

    def build_attack(self, cell: Cell, name: str = "cell", seed: int = 0) -> AttackConfig:
        """Build the validated `[[attacks]]` entry of `cell`."""
        defaults = {"name": name, "seed": seed, "device": self.study.config.device}
        entry = defaults | cell.attack | {"surrogates": cell.surrogates}
        with prefix_errors(cell.name):
            return validate_settings(AttackConfig, entry, self.study.directory)

    def build_audit(self, attacks: Sequence[AttackConfig], limit: int | None, out: Path) -> Audit:
        """Build the audit that runs `attacks` on at most `limit` images, writing under `out`."""
        config = self.study.config
        if "images" not in config.data:
            raise InputError("the study has no images; pass --images and --labels")
        batch_sizes = [attack.batch_size for attack in attacks if attack.batch_size]
        raw_config = {
            "name": "study",
            "runs": out,
            "device": config.device,
            # A smaller shard would truncate the batches.
            "shard_size": max(batch_sizes, default=None),
            "data": config.data | {"limit": limit},
            "attacks": attacks,
            "targets": self.targets,
        }
        return validate_settings(Audit, raw_config, self.study.directory)

    def validate_scoring(self, audit: Audit) -> None:
        """Raise `InputError` before crafting if `audit` cannot produce a success rate."""
        if not audit.targets:
            hint = (
                "--dry-run lists the missing files"
                if self.missing_checkpoints
                else "add [[targets]]"
            )
            raise InputError(f"the study has no target to query; {hint}")
        if (
            METRICS[metric := self.study.config.success].reference == "ground_truth"
            and not all(attack.settings.targeted for attack in audit.attacks)
            and all(sample.label is None for sample in load_dataset(audit).samples)
        ):
            raise InputError(
                f'success = "{metric}" requires ground-truth labels; pass --labels,'
                ' or set success = "label-change" in a study file'
            )


def resolve_study(study: Study, cells: Sequence[Cell]) -> ResolvedStudy:
    """Remove the surrogates and targets whose checkpoints are missing. No model is loaded."""
    config = study.config
    if config.measure == "models":
        return ResolvedStudy(study, list(cells), [], {}, [])
    missing_checkpoints: dict[str, list[str]] = {}

    def filter_available(entries: Sequence[Any]) -> list[Any]:
        available = []
        for entry in entries:
            model = str(entry.get("model")) if isinstance(entry, dict) else ""
            if not model.startswith("folder:") or entry.keys() & {"weights", "model_folder"}:
                available.append(entry)
            elif messages := describe_missing_files(ModelSpec(model, folder=config.model_folder)):
                missing_checkpoints[model] = messages
            else:
                available.append(entry | {"model_folder": config.model_folder})
        return available

    target_entries = (*config.side_targets, *config.targets) if config.measure == "success" else ()
    targets = filter_available([expand_target(entry) for entry in target_entries])
    runnable_cells, dropped_cells = [], []
    for cell in cells:
        pool, per_step = filter_available(cell.surrogates), cell.attack.get("per_step", 1)
        if type(per_step) is int and len(pool) < per_step <= len(cell.surrogates):
            dropped_cells.append(cell.name)
        else:
            runnable_cells.append(replace(cell, surrogates=tuple(pool)))
    return ResolvedStudy(study, runnable_cells, targets, missing_checkpoints, dropped_cells)


def resolve_cell_settings(cell: Cell) -> ResolvedSettings:
    """Resolve the attack settings of `cell`. Its checkpoints need not exist."""
    entry_keys = AttackConfig.model_fields.keys()
    overrides = {key: value for key, value in cell.attack.items() if key not in entry_keys}
    with prefix_errors(cell.name):
        settings = resolve(cell.attack.get("recipe", DEFAULT_RECIPE), overrides)
        return settings.resolve_for_pool(len(cell.surrogates))


def expand_target(entry: str | RawConfig) -> RawConfig:
    """Expand a column heading of the paper to a `[[targets]]` entry. A dict passes through."""
    if isinstance(entry, dict):
        return entry
    if entry not in PAPER_TARGETS:
        raise InputError(
            f"targets: {create_unknown_name_error('target of the paper', entry, PAPER_TARGETS)}"
        )
    return {"name": entry, "kind": "local"} | PAPER_TARGETS[entry]


def describe_scale_changes(paper: StudyConfig, scaled: StudyConfig) -> list[str]:
    """Return one note for each difference between a study at the paper's scale and `scaled`."""
    old_values, new_values = _get_shared_values(paper), _get_shared_values(scaled)
    changes = [
        f"{key} = {_format_value(value)}"
        + (f", not {_format_value(old_values[key])}" if key in old_values else "")
        for key, value in new_values.items()
        if old_values.get(key) != value
    ]
    old_cells, new_cells = set(iter_cell_labels(paper)), set(iter_cell_labels(scaled))
    used_labels = {label for labels in new_cells for label in labels}
    old_entries = {label: entry for axis in paper.grid.values() for label, entry in axis.items()}
    changes += [
        f"{label} is {_format_value(entry)}"
        for axis in scaled.grid.values()
        for label, entry in axis.items()
        if label in used_labels and entry != old_entries.get(label)
    ]
    if omitted_count := len(old_cells - new_cells):
        omitted_labels = ", ".join(label for label in old_entries if label not in used_labels)
        summary = f"{omitted_count} of {len(old_cells)} cells are omitted"
        changes.append(f"{summary}: {omitted_labels}" if omitted_labels else summary)
    return [f"Small scale: {change}." for change in changes]


def _get_shared_values(config: StudyConfig) -> dict[str, Any]:
    """Return the values that apply to all cells, as one flat dict."""
    names = [expand_target(entry).get("name") for entry in (*config.side_targets, *config.targets)]
    return {"seeds": config.seeds, "targets": names} | config.data | config.attack


def _format_value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str).replace('"', "")
