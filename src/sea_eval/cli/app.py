"""The commands of `sea-eval`. Imports are deferred to each command, so that --help is fast."""

import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer
from typer import Argument, Option

import sea_eval
from sea_eval.cli import terminal
from sea_eval.cli.study import run_study_command

if TYPE_CHECKING:
    from sea_eval.pipeline.config.audit import Audit

app = typer.Typer(
    help="Audit a vision system that you own, or are authorized to test, against transfer attacks."
    "\n\nExit status: 0 pass or measured, 2 invalid input, 3 breach, 4 inconclusive.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

AuditFileArgument = Annotated[Path, Argument(metavar="AUDIT", help="The audit file.")]
RunDirectoryArgument = Annotated[Path, Argument(metavar="RUN", help="A run directory.")]
OutputDirectoryOption = Annotated[
    Path | None,
    Option(
        "--out",
        metavar="DIR",
        help="The run directory; an existing run in it is resumed. [runs/<name>/<time>]",
    ),
]
OfflineOption = Annotated[
    bool, Option("--offline", help="Query only local targets, and use only cached weights.")
]


def main() -> None:
    """Run the command line. An `InputError` exits with status 2, and an `OSError` with 1."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # Windows code pages cannot encode most characters
    try:
        app()
    except (sea_eval.InputError, OSError) as error:
        terminal.print_lines(f"Error: {error}", stderr=True)
        sys.exit(2 if isinstance(error, sea_eval.InputError) else 1)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        terminal.print_lines(f"sea-eval {version('sea-eval')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Declare the options that precede a command. Their callbacks handle them."""


@app.command("demo")
def run_demo(output_directory: OutputDirectoryOption = None) -> None:
    """Run a complete audit that needs no API keys, input files or GPU."""
    from sea_eval.pipeline.commands.demo import create_demo_audit

    terminal.print_lines("Loading seven models; the first run downloads about 600 MB.", stderr=True)
    with create_demo_audit() as audit:
        _run_and_report(audit, output_directory, ["demo"], offline=False)


@app.command("init")
def create_starter_files(directory: Annotated[Path, Argument(metavar="[DIR]")] = Path()) -> None:
    """Write a commented audit.toml and a secrets file."""
    from sea_eval.pipeline.commands.init import write_starter_files

    audit_file = write_starter_files(directory)
    terminal.print_lines(
        f"Wrote {audit_file}. Add images to {directory / 'photos'}, configure a target, then run:",
        terminal.format_command("run", audit_file),
    )


@app.command("run")
def run_audit_file(
    audit_file: AuditFileArgument,
    output_directory: OutputDirectoryOption = None,
    offline: OfflineOption = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and exit.")] = False,
) -> None:
    """Craft images, query the targets, and write the report."""
    audit = sea_eval.load_audit(audit_file)
    if dry_run:
        from sea_eval.pipeline.runner.dry_run import describe_audit

        terminal.print_lines(*describe_audit(audit, offline))
    else:
        arguments = ["run", str(audit_file), *["--offline"] * offline]
        _run_and_report(audit, output_directory, arguments, offline)


@app.command("attack")
def craft_images(
    audit_file: AuditFileArgument, output_directory: OutputDirectoryOption = None
) -> None:
    """Only craft the images; `run` with the same --out resumes."""
    audit = sea_eval.load_audit(audit_file)
    run_directory = output_directory or _choose_run_directory(audit)
    with terminal.monitor_run("attack", audit_file, "--out", run_directory) as progress:
        sea_eval.craft_audit(audit, run_directory, progress=progress)
    terminal.print_lines(
        f"The images are in {run_directory / 'images'}. To query the targets with them:",
        terminal.format_command("run", audit_file, "--out", run_directory),
    )


@app.command("check")
def check_audit_targets(audit_file: AuditFileArgument, offline: OfflineOption = False) -> None:
    """Query each target with a few clean images."""
    from sea_eval.pipeline.commands.check import check_targets

    result = check_targets(sea_eval.load_audit(audit_file), offline)
    if result.table.rows:
        terminal.print_tables(result.table)
    terminal.print_lines(*result.problems)
    raise typer.Exit(4 if result.problems else 0)


@app.command("report")
def rescore_run(
    run_directory: RunDirectoryArgument,
    max_rate: Annotated[
        float | None, Option(help="Override every target's maximum attack success rate.")
    ] = None,
    metric: Annotated[
        str | None, Option(help="Override the metric that determines every target's verdict.")
    ] = None,
    semantic_model: Annotated[str | None, Option(help="The sentence-embedding model.")] = None,
    label_threshold: Annotated[
        float | None, Option(help="The minimum similarity of equivalent labels.")
    ] = None,
    description_threshold: Annotated[
        float | None, Option(help="The minimum similarity of equivalent descriptions.")
    ] = None,
) -> None:
    """Rescore a run's stored responses without querying any target."""
    report = sea_eval.rescore(
        run_directory,
        max_rate=max_rate,
        metric=metric,
        semantic_model=semantic_model,
        label_threshold=label_threshold,
        description_threshold=description_threshold,
    )
    terminal.print_report(report)
    raise typer.Exit(report.verdict.exit_status)


@app.command("compare")
def print_comparison(
    old_directory: Annotated[Path, Argument(metavar="OLD", help="The earlier run directory.")],
    new_directory: Annotated[Path, Argument(metavar="NEW", help="The later run directory.")],
) -> None:
    """Test whether attack success rates increased from OLD to NEW."""
    from sea_eval.pipeline.commands.history import compare_run_directories
    from sea_eval.pipeline.reporting.tables import build_changes_table

    verdict, changes = compare_run_directories(old_directory, new_directory)
    if changes:
        terminal.print_tables(
            build_changes_table(changes, f"{new_directory} against {old_directory}")
        )
    summaries = {3: "A rate increased significantly.", 4: "The runs cannot be fully compared."}
    terminal.print_lines(summaries.get(verdict.exit_status, "No rate increased significantly."))
    raise typer.Exit(verdict.exit_status)


@app.command("history")
def print_history(directory: Annotated[Path, Argument(metavar="[DIR]")] = Path("runs")) -> None:
    """Show each target's attack success rates over time."""
    from sea_eval.pipeline.commands.history import load_history
    from sea_eval.pipeline.reporting.tables import build_history_tables

    terminal.print_tables(*build_history_tables(load_history(directory)))


@app.command("accept")
def accept_run(run_directory: RunDirectoryArgument) -> None:
    """Make a run the baseline that later runs are compared with."""
    from sea_eval.pipeline.commands.history import accept_baseline

    series_directory, accepted_targets, skipped_targets = accept_baseline(run_directory)
    terminal.print_lines(
        f"{run_directory} is now the baseline in {series_directory} "
        f"for {', '.join(accepted_targets)}."
    )
    if skipped_targets:
        terminal.print_lines(
            f"Not accepted for {', '.join(skipped_targets)}: the results are incomplete or invalid."
        )


@app.command("serve")
def serve_audit_files(
    audit_files: Annotated[
        list[Path], Argument(metavar="AUDIT...", help="One or more audit files.")
    ],
    port: Annotated[
        int, Option(min=1, max=65535, help="The port of the Prefect server, if one is started.")
    ] = 4200,
) -> None:
    """Serve audits as Prefect deployments that run on their schedules."""
    from sea_eval.flows.serving import serve_audits

    serve_audits(audit_files, port, terminal.print_lines)


app.command("study")(run_study_command)


@app.command("list")
def print_components() -> None:
    """List the pools, attack components, target kinds and studies."""
    from sea_eval.pipeline.commands.list_components import list_components

    terminal.print_tables(*list_components())


def _choose_run_directory(audit: "Audit") -> Path:
    from sea_eval.pipeline.storage.series import get_series

    return get_series(audit).choose_run_directory()


def _run_and_report(
    audit: "Audit", output_directory: Path | None, arguments: list[str], offline: bool
) -> NoReturn:
    """Run `audit` and exit with its verdict. `arguments` is the command line without --out."""
    run_directory = output_directory or _choose_run_directory(audit)
    with terminal.monitor_run(*arguments, "--out", run_directory) as progress:
        report = sea_eval.run_audit(audit, run_directory, offline=offline, progress=progress)
    terminal.print_report(report)
    if any(target.resumable for target in report.targets):
        terminal.print_resume_hint(*arguments, "--out", run_directory)
    raise typer.Exit(report.verdict.exit_status)
