"""The attack success rate as the paper defines it, and the crafting cost, of a study's cells."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Literal, NamedTuple

from sea_eval.pipeline.reporting.trend import read_report
from sea_eval.pipeline.scoring.formatting import format_subject
from sea_eval.pipeline.scoring.metrics import METRICS
from sea_eval.pipeline.scoring.outcomes import Outcome, iter_outcomes
from sea_eval.pipeline.scoring.predictions import TargetPrompt
from sea_eval.pipeline.storage.manifest import Arm
from sea_eval.pipeline.storage.run_directory import StoredRun, open_stored_run
from sea_eval.pipeline.studies.audits import CellLocation
from sea_eval.pipeline.studies.grid import find_compared_pairs
from sea_eval.pipeline.studies.resolution import ResolvedStudy
from sea_eval.pipeline.studies.results import (
    MEAN_COLUMN,
    Estimate,
    Estimates,
    StudyResults,
    estimate_difference,
    estimate_success_rate,
)

_ColumnMembers = Mapping[str, set[str]]  # each table column, and the target columns it averages


class _Trial(NamedTuple):
    column: str
    image: str
    seed: int


@dataclass
class _CellRecord:
    """The observations of one cell, over all seeds."""

    successes: dict[_Trial, bool] = field(default_factory=dict)
    noise_successes: dict[_Trial, bool] = field(default_factory=dict)
    white_box_columns: set[str] = field(default_factory=set)
    seconds_per_image: list[float] = field(default_factory=list)
    peak_memory_mb: float = 0


def measure_success(
    resolved: ResolvedStudy, locations: Mapping[str, Sequence[CellLocation]]
) -> StudyResults:
    """Score the stored responses of a study.

    Args:
        resolved: The study.
        locations: The locations of each cell's responses, by cell name and in order of seed.
    """
    entries_by_run: dict[Path, list[tuple[str, int, str]]] = defaultdict(list)
    for cell_name, cell_locations in locations.items():
        for seed, location in enumerate(cell_locations):
            entries_by_run[location.run_directory].append((cell_name, seed, location.arm))
    collector = _OutcomeCollector(resolved)
    for run_directory, entries in entries_by_run.items():
        with open_stored_run(run_directory) as run:
            collector.add_run(run, entries)
    records, target_columns = collector.records, list(collector.is_averaged)
    columns = {name: {name} for name in target_columns}
    columns[MEAN_COLUMN] = {name for name in target_columns if collector.is_averaged[name]}
    return StudyResults(
        rows=[(cell, _summarize_cell(records[cell.name], columns)) for cell in resolved.cells],
        default_plot_columns=[MEAN_COLUMN],
        notes=collector.build_notes(),
        differences={
            f"{first.name} − {second.name}": _compare_cells(
                records[first.name], records[second.name], columns
            )
            for first, second in find_compared_pairs(resolved.study.config, resolved.cells)
        },
        target_columns=target_columns,
        stop_reasons=list(dict.fromkeys(collector.stop_reasons)),
    )


class _OutcomeCollector:
    """Accumulates the outcomes of several runs by cell."""

    def __init__(self, resolved: ResolvedStudy) -> None:
        self._resolved = resolved
        self.records: dict[str, _CellRecord] = defaultdict(_CellRecord)
        self.is_averaged: dict[str, bool] = {}  # by target column; False for a side target
        self.stop_reasons: list[str] = []
        self._validity_warnings: list[str] = []
        self._metrics: dict[str, None] = {}  # an ordered set
        self._special_case_counts: Counter[tuple[str, str]] = Counter()  # by column and description

    def add_run(self, run: StoredRun, entries: Sequence[tuple[str, int, str]]) -> None:
        """Add the outcomes in `run` of `entries`, each a cell name, a seed and an arm name."""
        arms_by_name = {arm.name: arm for arm in run.manifest.arms}
        cells = [(self.records[name], seed, arms_by_name[arm]) for name, seed, arm in entries]
        for record, _, arm in cells:
            for variant in run.database.get_arm_variants(arm.name):
                record.seconds_per_image.append(variant.seconds)
                record.peak_memory_mb = max(record.peak_memory_mb, variant.peak_memory_mb)
        if report := read_report(run.directory):
            self._validity_warnings += [
                f"{target.name}: {reason}"
                for target in report.targets
                for reason in target.reasons
                if not target.sound
            ]
        for target in run.manifest.targets:
            if target.state != "finished":
                self.stop_reasons.append(target.reason or f"{target.name} has pending queries.")
            for prompt in target.prompts:
                target_prompt = TargetPrompt(target, prompt)
                prompt_name = target_prompt.prompt_name if len(target.prompts) > 1 else ""
                column = format_subject(target.name, prompt_name)
                self.is_averaged[column] = target.name not in self._resolved.side_target_names
                for record, _, arm in cells:
                    if target.fingerprint in [fingerprint for _, fingerprint in arm.surrogates]:
                        record.white_box_columns.add(column)
                for outcome in iter_outcomes(run, target_prompt, run.manifest.rules):
                    for record, seed, arm in cells:
                        trial = _Trial(column, outcome.image.name, seed)
                        self._add_outcome(record, trial, outcome, arm)

    def build_notes(self) -> list[str]:
        """Explain the columns, and list the responses that were not scored normally."""
        criteria = ", or ".join(METRICS[metric].display_name for metric in self._metrics)
        side_columns = [name for name, is_averaged in self.is_averaged.items() if not is_averaged]
        seed_count = self._resolved.study.config.seeds
        notes = [
            f"The attack success rate ({criteria}) is a percentage of the images. Its 95% intervals"
            f" are conditional on {'the seed' if seed_count == 1 else f'the {seed_count} seeds'}.",
            f"The mean excludes {', '.join(side_columns)}." if side_columns else None,
            "Noise is the mean success rate of random ±ε noise."
            if list(self._metrics) != ["hit"]
            else None,
            "Minutes is the time to craft 1000 images, and GB is the peak memory while crafting.",
            *(
                f"{column}: {count} responses {description}."
                for (column, description), count in self._special_case_counts.items()
            ),
            *dict.fromkeys(self._validity_warnings),
        ]
        return list(filter(None, notes))

    def _add_outcome(self, record: _CellRecord, trial: _Trial, outcome: Outcome, arm: Arm) -> None:
        metric = "hit" if arm.targeted else self._resolved.study.config.success
        self._metrics[metric] = None
        if (is_success := _get_success(outcome, arm.name, metric)) is not None:
            record.successes[trial] = is_success
        if outcome.predictions[arm.name].missing_reason == "abstained":
            self._special_case_counts[trial.column, "abstained, counted as attack failures"] += 1
        elif is_success is None:
            reason = outcome.get_missing_reason(arm.name) or f'cannot be scored as "{metric}"'
            self._special_case_counts[trial.column, f"excluded: {reason}"] += 1
        if arm.control and (is_success := _get_success(outcome, arm.control, metric)) is not None:
            record.noise_successes[trial] = is_success


def _get_success(outcome: Outcome, arm: str, metric: str) -> bool | None:
    """Return whether `arm` succeeded, or None if unknown. An abstention is a failure."""
    successes = outcome.successes[arm]
    abstained = metric in successes and outcome.predictions[arm].missing_reason == "abstained"
    return False if abstained else successes.get(metric)


def _summarize_cell(record: _CellRecord, columns: _ColumnMembers) -> Estimates:
    estimates = {"Images": Estimate(len({trial.image for trial in record.successes}), decimals=0)}
    for name, members in columns.items():
        if fractions := _average_trials(record.successes.items(), members, "image"):
            estimates[name] = replace(
                estimate_success_rate(fractions), white_box=name in record.white_box_columns
            )
        if len(seed_rates := _average_trials(record.successes.items(), members, "seed")) > 1:
            estimates[f"{name} sd"] = Estimate(100 * stdev(seed_rates), decimals=2)
    if fractions := _average_trials(record.noise_successes.items(), columns[MEAN_COLUMN], "image"):
        estimates["Noise"] = Estimate(100 * fmean(fractions))
    return estimates | {name: Estimate(cost) for name, cost in _compute_costs(record).items()}


def _compare_cells(first: _CellRecord, second: _CellRecord, columns: _ColumnMembers) -> Estimates:
    """Estimate `first` minus `second`: success rates paired by trial, then costs."""
    paired = [
        (trial, is_success - second.successes[trial])
        for trial, is_success in first.successes.items()
        if trial in second.successes
    ]
    second_costs = _compute_costs(second)
    return {
        name: estimate_difference(differences)
        for name, members in columns.items()
        if (differences := _average_trials(paired, members, "image"))
    } | {
        name: Estimate(cost - second_costs[name])
        for name, cost in _compute_costs(first).items()
        if name in second_costs
    }


def _compute_costs(record: _CellRecord) -> dict[str, float]:
    """Return the minutes per 1000 images and the peak memory; empty if nothing was crafted."""
    if not record.seconds_per_image:
        return {}
    return {
        "Minutes": 1000 * fmean(record.seconds_per_image) / 60,
        "GB": record.peak_memory_mb / 1024,
    }


def _average_trials(
    values: Iterable[tuple[_Trial, int]], columns: set[str], group_by: Literal["image", "seed"]
) -> list[float]:
    """Return the mean of the `values` in `columns`, for each image or for each seed."""
    groups = defaultdict(list)
    for trial, value in values:
        if trial.column in columns:
            groups[getattr(trial, group_by)].append(value)
    return [fmean(group) for group in groups.values()]
