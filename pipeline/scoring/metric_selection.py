"""Select the metrics that are computed for a stored run, and the one that judges each arm."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from sea_eval.evaluators.answers import Answer, Status
from sea_eval.pipeline.config.scoring import ScoringConfig
from sea_eval.pipeline.scoring.metrics import (
    METRICS,
    Metric,
    list_metrics,
    select_default_metric,
    select_judged_metric,
)
from sea_eval.pipeline.scoring.predictions import TargetPrompt
from sea_eval.pipeline.storage.run_directory import StoredRun

MAX_SAMPLED_RESPONSES = 200
SAMPLING_SHARD_IMAGES = 32


def create_metrics(
    run: StoredRun, target_prompt: TargetPrompt, config: ScoringConfig
) -> dict[str, Metric]:
    """Create the metrics of `target_prompt` by name, except those that no attack could satisfy."""
    metrics = {name: METRICS[name](target_prompt, config) for name in list_metrics(target_prompt)}
    return {
        name: metric
        for name, metric in metrics.items()
        if metric.can_succeed(islice(_iter_responses(run, target_prompt), MAX_SAMPLED_RESPONSES))
    }


def select_arm_metrics(run: StoredRun, target_prompt: TargetPrompt) -> dict[str, str]:
    """Return the name of the judged metric of each queried arm except the clean arm.

    Without a configured `metric`, a targeted attack is judged by "hit" if the target has its
    target classes. Controls have no target class, so they use the default metric instead of "hit".

    Raises:
        InputError: The target's `metric` is not registered.
    """
    target, metric = target_prompt.target, select_judged_metric(target_prompt)
    is_targeted_metric = METRICS[metric].reference == "target_class"
    control_metric = select_default_metric(target_prompt) if is_targeted_metric else metric
    return dict.fromkeys(run.manifest.get_queried_arms(target)[1:], control_metric) | {
        arm.name: "hit"
        if arm.targeted and not target.metric and _has_target_classes(run, target_prompt, arm.name)
        else metric
        for arm in run.manifest.attacks
    }


def _iter_responses(run: StoredRun, target_prompt: TargetPrompt) -> Iterator[Answer]:
    """Yield the usable responses of all arms. Image IDs are shuffled, so a prefix is a sample."""
    for shard in run.database.iter_shards(SAMPLING_SHARD_IMAGES):
        responses = run.database.get_responses(target_prompt.target.name, shard)
        for (_, prompt_name, _), response in responses.items():
            if prompt_name == target_prompt.prompt_name and response.status is Status.OK:
                yield response


def _has_target_classes(run: StoredRun, target_prompt: TargetPrompt, arm_name: str) -> bool:
    """Return whether the target can predict the target class of at least half the arm's images."""
    classes = target_prompt.classes
    if not classes or target_prompt.response_format == "description":
        return False
    known_counts = Counter(
        classes.find_index(variant.target_class) is not None
        for variant in run.database.get_arm_variants(arm_name)
        if variant.target_class is not None
    )
    return known_counts[True] >= known_counts[False]
