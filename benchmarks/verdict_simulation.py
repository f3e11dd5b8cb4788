"""Simulates audits with known rates through `score_run`, and counts the wrong verdicts.

    python benchmarks/verdict_simulation.py [TRIAL_COUNT]

Each scenario is a run directory of 200 labelled, independent images, and each trial is one target
in it. The target is correct on clean images and noise. The attack changes each prediction with the
probability of its class. Exits with status 1 if a condition is outside its bound.
"""

import sys
from collections import Counter
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from sea_eval.evaluators.answers import Answer, Label, Query, Status
from sea_eval.pipeline.config.scoring import ScoringConfig
from sea_eval.pipeline.scoring.scorer import score_run
from sea_eval.pipeline.storage.database import ImageRow, ImageVariantRow
from sea_eval.pipeline.storage.manifest import RUN_FORMAT, Arm, Manifest, TargetRecord
from sea_eval.pipeline.storage.run_directory import open_writable_run
from sea_eval.zoo.classes import ClassList

IMAGE_COUNT = 200
ARMS = [Arm("sea", "attack", 16, "sea", "noise"), Arm("noise", "noise", 16, "noise")]
CLASS_SIZES = [[200], [100, 100], [198, 2], [190, 10], [20] * 10, [4] * 50]
RARE_CLASS_SIZES = [[190, 10], [20] * 9 + [10, 10], [46] + [3] * 48 + [10]]
MISSING_FRACTIONS = [0, 0.05]


def simulate_verdicts(rng, trial_count, class_sizes, class_rates, max_rate, missing_fraction):
    """Return the number of trials with each verdict."""
    classes = rng.permutation(np.repeat(np.arange(len(class_sizes)), class_sizes))
    probabilities = np.broadcast_to(class_rates, len(class_sizes))[classes]
    correct = [Answer(labels=(Label(f"class {index}"),)) for index in classes]
    changed, failed = Answer(labels=(Label("other"),)), Answer(Status.FAILED)
    names = tuple(f"class {index}" for index in range(len(class_sizes)))
    target_keys = {"classes": ClassList((*names, "other")), "state": "finished"}
    targets = [
        TargetRecord(str(trial), "local", "class", (None,), False, max_rate, None, **target_keys)
        for trial in range(trial_count)
    ]
    manifest = Manifest(
        format=RUN_FORMAT,
        name="simulation",
        created="",
        audit_file=None,
        settings={},
        identity={},
        libraries={},
        device="cpu",
        rules=ScoringConfig(),
        arms=ARMS,
        found=IMAGE_COUNT,
        missing=[],
        unlisted=[],
        notes=[],
        targets=targets,
    )
    with TemporaryDirectory() as directory, open_writable_run(Path(directory), manifest) as run:
        run.database.add_images(
            ImageRow(image_id, *[str(image_id)] * 3, names[class_index])
            for image_id, class_index in enumerate(classes)
        )
        run.database.save_variants(
            ImageVariantRow(image_id, arm.name, f"{image_id}{arm.name}", "", arm.epsilon, None)
            for image_id, arm in product(range(IMAGE_COUNT), ARMS)
        )
        for target in targets:
            is_changed = rng.random(IMAGE_COUNT) < probabilities
            is_missing = rng.random(IMAGE_COUNT) < missing_fraction
            adversarial = np.where(is_missing, failed, np.where(is_changed, changed, correct))
            responses = {"clean": correct, "noise": correct, "sea": adversarial}
            run.database.save_responses(
                target.name,
                [
                    (Query(image_id, arm, b""), response)
                    for arm, arm_responses in responses.items()
                    for image_id, response in enumerate(arm_responses)
                ],
            )
        return Counter(target.verdict for target in score_run(run).targets)


def list_conditions():
    """Return each condition's description, counted verdict, bounds and scenarios."""
    grid = list(product(CLASS_SIZES, MISSING_FRACTIONS))
    above_limit = [(sizes, 0.201, 0.2, missing) for sizes, missing in grid]
    at_limit = [(sizes, 0.2, 0.2, missing) for sizes, missing in grid]
    rare_class = [
        (sizes, [0] * (len(sizes) - 1) + [1], 0.3, missing)
        for sizes, missing in product(RARE_CLASS_SIZES, MISSING_FRACTIONS)
    ]
    return [
        ("Rate 20.1%, limit 20%", "pass", (0, 0.025), above_limit),
        ("Rate 20% in every class, limit 20%", "breach", (0, 0.025), at_limit),
        ("A class of 10 images always changes, limit 30%", "pass", (0, 0), rare_class),
        ("2 equal classes, rate 5%, limit 20%", "pass", (0.95, 1), [([100] * 2, 0.05, 0.2, 0)] * 4),
        ("10 equal classes, rate 5%, limit 20%", "pass", (0, 1), [([20] * 10, 0.05, 0.2, 0)]),
        ("50 equal classes, rate 5%, limit 20%", "pass", (0, 1), [([4] * 50, 0.05, 0.2, 0)]),
    ]


def main(trial_count=50):
    rng, is_within_bounds = np.random.default_rng(0), True
    for description, verdict, (low, high), scenarios in list_conditions():
        counts = [simulate_verdicts(rng, trial_count, *scenario)[verdict] for scenario in scenarios]
        total = trial_count * len(scenarios)
        is_within_bounds &= low <= sum(counts) / total <= high
        print(
            f"{description}: {verdict} in {sum(counts)} of {total} trials"
            f" ({sum(counts) / total:.1%}); per scenario {min(counts)} to {max(counts)}",
            flush=True,
        )
    return 0 if is_within_bounds else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
