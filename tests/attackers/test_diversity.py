import itertools
import subprocess
import sys

import numpy as np
import pytest

from sea_eval.attackers.diversity import measure_diversity
from tests.attackers.helpers import build_attack
from tests.attackers.reference import (
    IMAGES,
    LABELS,
    PER_STEP,
    SEED,
    STEPS,
    ReferenceAttack,
    compute_di_direction,
)


def compute_cosine(first, second):
    return float((first * second).sum() / first.norm() / second.norm())


def test_measure_diversity_matches_reference():
    within_pairs, across_pairs, used_indices = [], [], set()

    def record_gradients(state):
        gradients = [state.compute_model_gradient(index, state.image) for index in state.subset]
        within_pairs.extend(itertools.combinations(gradients, 2))
        if state.step:
            across_pairs.append((state.previous_mean, sum(gradients) / PER_STEP))
        state.previous_mean = sum(gradients) / PER_STEP
        used_indices.update(state.subset)
        return compute_di_direction(state)

    for index in range(len(IMAGES)):
        ReferenceAttack(index).craft_image(record_gradients)
    attack = build_attack(per_step=PER_STEP, steps=STEPS, seed=SEED, techniques=["di"])
    diversity = measure_diversity(attack, IMAGES, LABELS)
    for pairs, cosine, sign_cosine in [
        (within_pairs, diversity.within, diversity.within_signs),
        (across_pairs, diversity.across, diversity.across_signs),
    ]:
        sign_pairs = [(first.sign(), second.sign()) for first, second in pairs]
        assert cosine == pytest.approx(np.mean([compute_cosine(*pair) for pair in pairs]))
        assert sign_cosine == pytest.approx(np.mean([compute_cosine(*pair) for pair in sign_pairs]))
    assert diversity.realised_models == len(used_indices)
    assert diversity.expected_models == pytest.approx(5 * (1 - 0.4**STEPS))


def test_measure_diversity_returns_none_without_gradient_pairs():
    attack = build_attack(per_step=1, steps=1, selection="fixed")
    diversity = measure_diversity(attack, IMAGES, LABELS)
    assert (diversity.within, diversity.across, diversity.realised_models) == (None, None, 1)


def test_import_loads_no_heavy_dependencies():
    code = "import sys, sea_eval.attackers.diversity; print(*sys.modules)"  # imports all layers
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert not {b"timm", b"transformers", b"pydantic", b"scipy"} & set(modules.split())
