"""The `sea-eval study` command."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sea_eval.cli import terminal


def run_study_command(
    name: Annotated[
        str, Argument(help="A built-in study, such as table3 or figure5, or a study file.")
    ],
    images: Annotated[Path | None, Option(metavar="DIR", help="The image directory.")] = None,
    labels: Annotated[Path | None, Option(metavar="FILE", help="The ground-truth labels.")] = None,
    label_base: Annotated[
        int | None, Option(min=0, max=1, help="The index of the first class in the label file.")
    ] = None,
    model_folder: Annotated[
        Path | None, Option(metavar="DIR", help="The directory of manually downloaded checkpoints.")
    ] = None,
    scale: Annotated[str, Option(help="paper, or small for a CPU.")] = "paper",
    output_directory: Annotated[
        Path,
        Option(
            "--out",
            metavar="DIR",
            help="The output directory. Studies in the same directory share and resume results.",
        ),
    ] = Path("studies"),
    only: Annotated[
        list[str] | None,
        Option(
            metavar="LABELS",
            help='Run only the cells with these labels, as in "MI / SEA". Repeatable.',
        ),
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="The maximum image count per cell.")] = None,
    seeds: Annotated[int | None, Option(min=1, help="The number of seeds per cell.")] = None,
    device: Annotated[str | None, Option(help="auto, cpu, cuda, cuda:1 or mps.")] = None,
    skip_missing: Annotated[
        bool, Option("--skip-missing", help="Skip the models whose checkpoints are missing.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the missing files and the estimated time, and exit.")
    ] = False,
) -> None:
    """Run one of the paper's experiments, or a custom grid of attacks."""
    from sea_eval.pipeline.studies.dry_run import plan_study
    from sea_eval.pipeline.studies.runner import prepare_study, run_study

    data = _collect_overrides(images=images, labels=labels, label_base=label_base)
    overrides = _collect_overrides(data=data, model_folder=model_folder, seeds=seeds, device=device)
    study = prepare_study(name, scale.lower(), overrides, only=only or (), limit=limit)
    if dry_run:
        table, lines = plan_study(study.resolved, output_directory)
        terminal.print_tables(table)
        terminal.print_lines(*study.scale_notes, *lines)
        return
    with terminal.monitor_run(*sys.argv[1:]) as progress:
        result = run_study(study, output_directory, skip_missing=skip_missing, progress=progress)
    terminal.print_tables(*result.tables)
    terminal.print_lines(
        *result.notes, f"table.md, table.csv and plot.png are in {result.directory}"
    )
    if result.results.stop_reasons:
        terminal.print_resume_hint(*sys.argv[1:])
        raise typer.Exit(4)


def _collect_overrides(**options: Any) -> dict[str, Any]:
    """Return the options that are set.

    Paths are made absolute, because they are relative to the working directory and not to the
    study file.
    """
    from sea_eval.files import expand_user_path

    return {
        key: expand_user_path(value).absolute() if isinstance(value, Path) else value
        for key, value in options.items()
        if value is not None
    }
