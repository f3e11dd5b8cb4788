import math
from collections import Counter
from itertools import combinations, islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sea_eval.attackers.selections import Fixed, Learned, Random, Shuffle
from tests.attackers.helpers import POOL, build_attack, create_batch

# Pairs of (pool size, per_step).
SIZES = st.integers(1, 12).flatmap(lambda size: st.tuples(st.just(size), st.integers(1, size)))


def sample_schedule(selection, pool_size, per_step, steps, seed=0, group=0):
    rng = np.random.default_rng(seed)
    return list(islice(selection.schedule(pool_size, per_step, rng, group), steps))


def test_random_samples_subsets_uniformly():
    counts = Counter(tuple(sorted(subset)) for subset in sample_schedule(Random(), 5, 2, 5000))
    assert set(counts) == set(combinations(range(5), 2))
    assert all(420 < count < 580 for count in counts.values())


@pytest.mark.parametrize(("pool_size", "per_step", "expected"), [(20, 4, 17.85), (40, 4, 26.05)])
def test_random_expected_model_count_matches_simulation(pool_size, per_step, expected):
    assert Random().compute_expected_model_count(pool_size, per_step, 10) == pytest.approx(
        expected, abs=0.01
    )
    schedules = [sample_schedule(Random(), pool_size, per_step, 10, seed) for seed in range(300)]
    model_counts = [len(np.unique(schedule)) for schedule in schedules]
    assert np.mean(model_counts) == pytest.approx(expected, abs=0.3)


@given(SIZES, st.integers(1, 30), st.integers(0, 99))
def test_shuffle_uses_models_evenly(sizes, steps, seed):
    pool_size, per_step = sizes
    schedule = sample_schedule(Shuffle(), pool_size, per_step, steps, seed)
    assert all(len(set(subset)) == per_step for subset in schedule)
    use_counts = np.bincount(np.ravel(schedule), minlength=pool_size)
    assert use_counts.max() - use_counts.min() <= 1
    assert np.count_nonzero(use_counts) == Shuffle().compute_expected_model_count(
        pool_size, per_step, steps
    )


@given(SIZES, st.integers(0, 99))
def test_fixed_has_up_to_ten_distinct_subsets(sizes, seed):
    groups = range(Fixed().count_groups(*sizes))
    schedules = [sample_schedule(Fixed(), *sizes, 3, seed, group) for group in groups]
    assert all(schedule == schedule[:1] * 3 for schedule in schedules)
    assert len({tuple(schedule[0]) for schedule in schedules}) == min(10, math.comb(*sizes))


def test_fixed_assigns_one_subset_to_each_image():
    subsets_by_image = {}

    def record_subset(run):
        for image_key in run.image_keys:
            subsets_by_image.setdefault(image_key, set()).add(tuple(run.models))

    build_attack(selection="fixed", steps=2)(*create_batch(60, 4, 4), observer=record_subset)
    assert all(len(subsets) == 1 for subsets in subsets_by_image.values())
    assert len(set.union(*subsets_by_image.values())) == 10


def test_learned_matches_reference():
    def compute_loss(subset):
        return 300.0 if 0 in subset else 1.0

    rng, scores, expected = np.random.default_rng(0), np.zeros(5), []
    for _ in range(200):
        probabilities = np.exp(scores) / np.exp(scores).sum()
        subset = np.argsort(-(np.log(probabilities) + rng.gumbel(size=5)))[:2].tolist()
        gradient = np.eye(5)[subset].sum(0) - 2 * probabilities
        scores += 0.01 * compute_loss(subset) * probabilities[subset].prod() * gradient
        expected.append(subset)
    schedule = Learned().schedule(5, 2, np.random.default_rng(0), 0)
    actual = [next(schedule)]
    while len(actual) < 200:
        actual.append(schedule.send(torch.tensor([0, 2 * compute_loss(actual[-1])])))
    assert actual == expected
    assert sum(0 in subset for subset in actual[100:]) > 75  # 40 under uniform sampling


def test_schedule_receives_fused_loss(monkeypatch):
    received_losses = []

    def record_losses(self, pool, per_step, rng, group):
        while True:
            received_losses.append((yield [1, 3]))

    monkeypatch.setattr(Learned, "schedule", record_losses)
    images, labels = create_batch()
    build_attack(selection="learned", steps=2)(images, labels)
    logits = (POOL[1](images.double() / 255) + POOL[3](images.double() / 255)) / 2
    expected = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(received_losses, [expected])
