"""The frontier benchmark's tables and plot."""

from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from matplotlib.figure import Figure

from benchmarks.implementations import NoiseControl, SeaEvalAttack, TorchattacksAttack
from sea_eval.pipeline.studies.results import estimate_difference, estimate_success_rate

MAIN_TARGETS = ("ResNet-50", "ViT-B")


@dataclass(frozen=True)
class Point:
    """The success rate and cost of one attack configuration at one epsilon."""

    name: str
    implementation: SeaEvalAttack | TorchattacksAttack | NoiseControl
    seed_count: int
    ssim: float
    label_changes: dict  # by target: for each image, the fraction of seeds that changed its label
    seconds: float | None = None  # per image
    peak_memory_mb: float | None = None
    float32_seconds: float | None = None  # sea-eval's time without half precision

    @property
    def success_by_image(self):
        return np.mean([self.label_changes[name] for name in MAIN_TARGETS], axis=0)

    @property
    def success_percent(self):
        return 100 * self.success_by_image.mean()


def write_report(points_by_epsilon, description, output_directory):
    """Write table.md and, if the points were timed, plot.png. Return the text of table.md."""
    is_timed = all(point.seconds for points in points_by_epsilon.values() for point in points)
    sections = [description]
    for epsilon, points in points_by_epsilon.items():
        sections += [f"ε = {epsilon}", _format_results(points)]
        if is_timed:
            sections.append(_format_comparisons(points))
    text = "\n\n".join(sections) + "\n"
    (output_directory / "table.md").write_text(text, encoding="utf-8")
    if is_timed:
        _plot_frontier(points_by_epsilon).savefig(output_directory / "plot.png", dpi=110)
    return text


def find_pareto_frontier(points):
    """Return sea-eval's points that are more successful than every faster one, fastest first."""
    frontier = []
    for point in sorted(points, key=attrgetter("seconds")):
        if isinstance(point.implementation, SeaEvalAttack) and (
            not frontier or point.success_percent > frontier[-1].success_percent
        ):
            frontier.append(point)
    return frontier


def interpolate_seconds(success_percent, frontier):
    """Return the time to reach a success rate, interpolated in log time, or None if not reached.

    Below the rate of the first point, the result is that point's time.
    """
    if success_percent > frontier[-1].success_percent:
        return None
    rates = [point.success_percent for point in frontier]
    log_seconds = np.log([point.seconds for point in frontier])
    return float(np.exp(np.interp(success_percent, rates, log_seconds)))


def select_best_torchattacks(points, group_by=("method", "per_step")):
    """Return each group's most successful torchattacks point, selected on the evaluated images."""
    best = {}
    for point in sorted(points, key=attrgetter("seed_count", "success_percent")):
        if isinstance(point.implementation, TorchattacksAttack):
            best[attrgetter(*group_by)(point.implementation)] = point
    return [best[key] for key in sorted(best)]


def _format_comparisons(points):
    frontier = find_pareto_frontier(points)
    references = select_best_torchattacks(points, ("method", "per_step", "steps"))
    rows = []
    for reference in references if frontier else []:
        seconds = interpolate_seconds(reference.success_percent, frontier)
        time_ratio = "not reached" if seconds is None else f"{seconds / reference.seconds:.2f}"
        row = [reference.name, time_ratio]
        if faster_points := [point for point in frontier if point.seconds <= reference.seconds]:
            best = faster_points[-1]
            gain = estimate_difference(best.success_by_image - reference.success_by_image)
            robust_accuracies = (
                f"{100 - point.success_percent:.1f}%" for point in (best, reference)
            )
            row += [best.name, _format_estimate(gain, "+"), " against ".join(robust_accuracies)]
        rows.append(row)
    header = [
        "torchattacks",
        "Time ratio at equal success",
        "Best sea-eval attack in equal time",
        "Difference in success",
        "Robust accuracy",
    ]
    return _format_markdown_table(header, rows)


def _format_results(points):
    targets = list(points[0].label_changes)
    rows = [
        [
            point.name,
            str(point.seed_count),
            *(f"{time:.2f}" if time else "" for time in (point.seconds, point.float32_seconds)),
            _format_estimate(estimate_success_rate(point.success_by_image)),
            *(f"{100 * point.label_changes[name].mean():.0f}" for name in targets),
            f"{point.ssim:.2f}",
            f"{point.peak_memory_mb:.0f}" if point.peak_memory_mb else "",
        ]
        for point in points
    ]
    header = ["Attack", "Seeds", "s/image", "In float32", "Success", *targets, "SSIM", "MB"]
    return _format_markdown_table(header, rows)


def _format_estimate(estimate, sign=""):
    low, high = estimate.interval
    return f"{estimate.value:{sign}.1f} ({low:.0f} to {high:.0f})"


def _format_markdown_table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _plot_frontier(points_by_epsilon):
    figure = Figure(figsize=(5 * len(points_by_epsilon), 3.8), layout="constrained")
    panels = figure.subplots(1, len(points_by_epsilon), squeeze=False)[0]
    for axes, (epsilon, points) in zip(panels, points_by_epsilon.items(), strict=True):
        frontier = find_pareto_frontier(points)
        annotated_names = {point.name for point in frontier + select_best_torchattacks(points)}
        rates = [point.success_percent for point in frontier]
        axes.plot([point.seconds for point in frontier], rates, color="C0")
        for point in points:
            if isinstance(point.implementation, NoiseControl):
                continue
            colour = "C0" if isinstance(point.implementation, SeaEvalAttack) else "C1"
            position = (point.seconds, point.success_percent)
            interval = estimate_success_rate(point.success_by_image).interval
            axes.vlines(point.seconds, *interval, color=colour, alpha=0.4)
            axes.plot(*position, "o", color=colour)
            if point.name in annotated_names:
                axes.annotate(point.name, position, (5, -3), textcoords="offset points", fontsize=7)
        axes.set(title=f"ε = {epsilon}", xlabel="Seconds per image", ylabel="Success rate, %")
        axes.set_xlim(0, 1.45 * max(point.seconds for point in points))
    figure.suptitle("sea-eval (blue) and torchattacks (orange)")
    return figure
