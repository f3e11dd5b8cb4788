"""Write results.csv, with one row per arm, and answers.csv, with one row per response."""

import csv
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sea_eval.pipeline.scoring.metrics import METRICS
from sea_eval.pipeline.scoring.outcomes import Outcome
from sea_eval.pipeline.scoring.predictions import MISSING_REASONS, TargetPrompt
from sea_eval.pipeline.scoring.results import ArmResult
from sea_eval.pipeline.scoring.scorer import OutcomeListener
from sea_eval.pipeline.scoring.statistics import Rate
from sea_eval.pipeline.storage.atomic_io import replace_atomically

_RESULT_COLUMNS = (
    *("target", "prompt", "arm", "role", "white_box", "images", "scored", "changed"),
    *MISSING_REASONS,
    "rate",
)
_RATE_COLUMNS = ("count", "total", "rate", "low", "high")


@contextmanager
def open_csv_writer(
    path: Path, encoding: str = "utf-8"
) -> Iterator[Callable[[Iterable[object]], None]]:
    """Yield a function that writes one row, escaping formulas. Replaces `path` atomically."""
    with (
        replace_atomically(path) as temporary_path,
        temporary_path.open("w", encoding=encoding, newline="") as file,
    ):
        writer = csv.writer(file)
        yield lambda cells: writer.writerow(map(_escape_formula, cells))


def write_results_csv(path: Path, results: Iterable[ArmResult]) -> None:
    """Write one row per result: the primary rate, then five columns for each other metric."""
    metrics = list(METRICS)[1:]
    metric_columns = [f"{metric}_{column}" for metric in metrics for column in _RATE_COLUMNS]
    with open_csv_writer(path) as write_row:
        write_row([*_RESULT_COLUMNS, "low", "high", *metric_columns])
        for result in results:
            write_row(
                [
                    *(getattr(result, column) for column in _RESULT_COLUMNS),
                    *(result.interval or (None, None)),
                    *(cell for name in metrics for cell in _flatten_rate(result.rates.get(name))),
                ]
            )


@contextmanager
def open_responses_csv(path: Path) -> Iterator[OutcomeListener]:
    """Yield a listener for `score_run` that writes one row for each arm of an outcome."""
    # Without a byte-order mark, Excel decodes Chinese labels incorrectly.
    with open_csv_writer(path, "utf-8-sig") as write_row:
        write_row(["target", "prompt", "image", "label", "arm", "status", "answer", *METRICS])

        def write_outcome(target_prompt: TargetPrompt, outcome: Outcome) -> None:
            for arm, prediction in outcome.predictions.items():
                successes = map(outcome.successes.get(arm, {}).get, METRICS)
                write_row(
                    [
                        target_prompt.target.name,
                        target_prompt.prompt_name,
                        outcome.image.name,
                        outcome.image.label,
                        arm,
                        prediction.missing_reason or "ok",
                        prediction.display_text,
                        *(None if success is None else int(success) for success in successes),
                    ]
                )

        yield write_outcome


def _flatten_rate(rate: Rate | None) -> tuple[float | None, ...]:
    if rate is None:
        return (None,) * len(_RATE_COLUMNS)
    return rate.count, rate.total, rate.rate, *(rate.interval or (None, None))


def _escape_formula(cell: object) -> object:
    """Prevent CSV injection: spreadsheets evaluate text that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
