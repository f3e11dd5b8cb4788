"""Running a study: build its cells, run their audits, then write the tables and the plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sea_eval.errors import InputError
from sea_eval.files import expand_user_path
from sea_eval.pipeline.progress import Progress
from sea_eval.pipeline.reporting.tables import Table, escape_markdown
from sea_eval.pipeline.storage.atomic_io import write_file
from sea_eval.pipeline.studies.audits import group_cells, run_groups
from sea_eval.pipeline.studies.config import RawConfig, load_study
from sea_eval.pipeline.studies.diversity import count_distinct_models, measure_gradient_similarity
from sea_eval.pipeline.studies.grid import build_cells
from sea_eval.pipeline.studies.plot import write_plot
from sea_eval.pipeline.studies.resolution import (
    ResolvedStudy,
    describe_scale_changes,
    resolve_cell_settings,
    resolve_study,
)
from sea_eval.pipeline.studies.results import StudyResults
from sea_eval.pipeline.studies.success import measure_success
from sea_eval.pipeline.studies.tables import build_legend, build_tables, write_csv


@dataclass(frozen=True)
class PreparedStudy:
    """A validated study that is ready to run.

    Attributes:
        resolved: Its cells and targets.
        scale_notes: How the selected scale differs from the paper's.
        partial_reasons: Why its table will be partial; empty if it will be complete.
    """

    resolved: ResolvedStudy
    scale_notes: list[str]
    partial_reasons: list[str]


@dataclass(frozen=True)
class StudyReport:
    """The output of a study. `directory` contains table.md, table.csv and plot.png."""

    directory: Path
    results: StudyResults
    tables: list[Table]
    notes: list[str]


def prepare_study(
    source: str,
    scale: str = "paper",
    overrides: RawConfig | None = None,
    *,
    only: Sequence[str] = (),
    limit: int | None = None,
) -> PreparedStudy:
    """Load and validate a study, without loading a model.

    Args:
        source: The name of a built-in study, or the path of a study file.
        scale: "paper" or "small".
        overrides: Study file keys that take precedence over the file.
        only: Selectors such as "MI / SEA". If there are any, a cell must match one of them.
        limit: An upper bound on each cell's number of images.

    Raises:
        InputError: The study, one of its cells or an argument is invalid.
    """
    study = load_study(source, scale, overrides)
    all_cells, cells = build_cells(study.config), build_cells(study.config, only, limit)
    resolved = resolve_study(study, cells)
    for cell in resolved.cells:
        resolve_cell_settings(cell)  # rejects an invalid cell before any cell is crafted
    reasons = []
    if len(cells) < len(all_cells):
        reasons.append(f"Only {len(cells)} of {len(all_cells)} cells were run.")
    if cells != build_cells(study.config, only):
        reasons.append(f"Cells were limited to {limit} images.")
    if resolved.missing_checkpoints:
        reasons.append(f"Omitted for missing files: {', '.join(resolved.missing_checkpoints)}.")
    if resolved.dropped_cells:
        reasons.append(f"Omitted for too few surrogates: {', '.join(resolved.dropped_cells)}.")
    paper_config = load_study(source, "paper", overrides).config
    return PreparedStudy(resolved, describe_scale_changes(paper_config, study.config), reasons)


def run_study(
    prepared: PreparedStudy,
    out: Path,
    *,
    skip_missing: bool = False,
    progress: Progress | None = None,
) -> StudyReport:
    """Run a study, and write its tables and plot.

    Args:
        prepared: The result of `prepare_study`.
        out: The output directory. Results of earlier studies in it are reused.
        skip_missing: Whether to run without the models whose checkpoints are missing.
        progress: Receives progress updates.

    Raises:
        InputError: Checkpoints, images, labels or targets are missing.
    """
    resolved, study, out = (
        prepared.resolved,
        prepared.resolved.study,
        expand_user_path(out).resolve(),
    )
    if (messages := resolved.missing_file_messages) and not skip_missing:
        remainder = f" ({len(messages) - 1} more files are missing)" if len(messages) > 1 else ""
        raise InputError(
            f"{messages[0]}{remainder}; --dry-run lists the files, --model-folder sets their"
            " directory, and --skip-missing or --scale small runs without them"
        )
    if not resolved.cells:
        raise InputError("no cell has enough surrogates; --dry-run lists the missing files")
    results = _measure_cells(resolved, out, progress or Progress())
    partial_reasons = prepared.partial_reasons + results.stop_reasons
    title = study.heading + (", partial" if partial_reasons else "")
    tables = build_tables(study.config, results, title)
    notes = [f"Partial. {reason}" for reason in partial_reasons]
    notes += results.notes + build_legend(study.config, results) + prepared.scale_notes
    # A separate directory, so that a partial table never overwrites a complete one.
    directory = out / f"{study.name}-{study.scale}{'-partial' if partial_reasons else ''}"
    directory.mkdir(parents=True, exist_ok=True)
    sections = [table.render_markdown() for table in tables]
    sections.append("".join(f"- {escape_markdown(note)}\n" for note in notes))
    write_file(directory / "table.md", "\n".join(sections).encode())
    write_csv(directory / "table.csv", study, results, is_partial=bool(partial_reasons))
    write_plot(directory / "plot.png", study.config, results, title)
    return StudyReport(directory, results, tables, notes)


def _measure_cells(resolved: ResolvedStudy, out: Path, progress: Progress) -> StudyResults:
    if (measure := resolved.study.config.measure) == "models":
        return count_distinct_models(resolved.cells)
    groups = group_cells(resolved, out)
    if measure == "diversity":
        return measure_gradient_similarity(resolved.cells, groups, out, progress)
    resolved.validate_scoring(groups[0].audit)
    return measure_success(resolved, run_groups(groups, out, progress))
