"""Render report.html, a self-contained file."""

import json
import shlex
from collections import defaultdict
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from sea_eval.pipeline.reporting.gallery import Card
from sea_eval.pipeline.reporting.image_quality import measure_image_quality
from sea_eval.pipeline.reporting.trend import TrendPoint, extract_trend_points, read_trend
from sea_eval.pipeline.scoring import formatting
from sea_eval.pipeline.scoring.metrics import METRICS
from sea_eval.pipeline.scoring.results import Report
from sea_eval.pipeline.storage.run_directory import StoredRun

MAX_LISTED_IMAGES = 200  # per list of excluded images; report.json lists all of them


def render_html_report(run: StoredRun, report: Report, cards: list[Card]) -> str:
    """Render `report` with the gallery's `cards`, and the trend and image quality of `run`.

    Raises:
        InputError: The run's trend.json is corrupt.
    """
    trends: dict[tuple[str, str, str, str], list[TrendPoint]] = defaultdict(list)
    for point in (*read_trend(run.directory), *extract_trend_points(report)):
        if point.rate.total:
            trends[point.target, point.prompt, point.arm, point.metric].append(point)
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    flags = ["--offline"] if any(target.verdict is None for target in report.targets) else []
    return environment.from_string(template).render(
        report=report,
        manifest=run.manifest,
        cards=cards,
        trends=trends,
        qualities={arm.name: measure_image_quality(run, arm.name) for arm in report.attacks},
        command=shlex.join(["sea-eval", "run", run.manifest.audit_file or "audit.toml", *flags]),
        settings=json.dumps(run.manifest.settings, indent=1, ensure_ascii=False),
        max_listed_images=MAX_LISTED_IMAGES,
        metrics=METRICS,
        format_baseline_change=formatting.format_baseline_change,
        format_difference=formatting.format_difference,
        format_missing_counts=formatting.format_missing_counts,
        format_percent=formatting.format_percent,
        format_rate=formatting.format_rate,
    )
