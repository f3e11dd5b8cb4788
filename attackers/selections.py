"""Selections: which m of the pool's s surrogates each step uses."""

import math
from dataclasses import dataclass

import numpy as np

from sea_eval.attackers.run import Schedule


@dataclass
class Selection:
    """Base class of selections. Subclasses override `schedule`."""

    def schedule(self, pool: int, per_step: int, rng: np.random.Generator, group: int) -> Schedule:
        """Generate the surrogates of each step.

        Args:
            pool: The number of surrogates in the pool.
            per_step: The number of surrogates to select in each step.
            rng: A generator that has the same initial state for every batch.
            group: The index of this batch's schedule, less than `count_groups`.

        Yields:
            `per_step` distinct pool indices. The `yield` expression evaluates to that step's
            loss, a tensor of shape (N,).
        """
        raise NotImplementedError

    def count_groups(self, pool: int, per_step: int) -> int:
        """Return the number of schedules. Each image is assigned to one by its content hash."""
        return 1

    def compute_expected_model_count(self, pool: int, per_step: int, steps: int) -> float | None:
        """Return the expected number of distinct surrogates per image; None without a formula."""
        return None


class Random(Selection):
    """A new random subset in every step (Algorithm 1)."""

    def schedule(self, pool: int, per_step: int, rng: np.random.Generator, group: int) -> Schedule:
        while True:
            yield rng.permutation(pool)[:per_step].tolist()

    def compute_expected_model_count(self, pool: int, per_step: int, steps: int) -> float:
        return pool * (1 - (1 - per_step / pool) ** steps)


class Shuffle(Selection):
    """Sampling without replacement: every surrogate is used once before any is reused."""

    def schedule(self, pool: int, per_step: int, rng: np.random.Generator, group: int) -> Schedule:
        queue: list[int] = []
        while True:
            selected, queue = queue[:per_step], queue[per_step:]
            if missing_count := per_step - len(selected):
                permutation = rng.permutation(pool).tolist()
                added = [index for index in permutation if index not in selected][:missing_count]
                queue = [index for index in permutation if index not in added]
                selected += added
            yield selected

    def compute_expected_model_count(self, pool: int, per_step: int, steps: int) -> float:
        return min(pool, per_step * steps)


class Fixed(Selection):
    """The Ens baseline: each image uses one of up to ten subsets in all its steps."""

    def schedule(self, pool: int, per_step: int, rng: np.random.Generator, group: int) -> Schedule:
        subsets: list[list[int]] = []
        # Sampled without replacement, so that the subsets use all surrogates about equally.
        for subset in map(sorted, Shuffle().schedule(pool, per_step, rng, 0)):
            if subset not in subsets:
                subsets.append(subset)
            while len(subsets) > group:
                yield subsets[group]

    def count_groups(self, pool: int, per_step: int) -> int:
        return min(10, math.comb(pool, per_step))

    def compute_expected_model_count(self, pool: int, per_step: int, steps: int) -> float:
        return per_step


class Learned(Selection):
    """Learns, within each batch, to prefer surrogates with a high loss (Table 9)."""

    learning_rate = 0.01

    def schedule(self, pool: int, per_step: int, rng: np.random.Generator, group: int) -> Schedule:
        scores = np.zeros(pool)
        while True:
            # Gumbel top-k: samples from softmax(scores) without replacement.
            selected = np.argsort(-scores - rng.gumbel(size=pool))[:per_step]
            losses = yield selected.tolist()
            probabilities = np.exp(scores - np.logaddexp.reduce(scores))
            gradient = np.isin(np.arange(pool), selected) - per_step * probabilities
            scale = self.learning_rate * float(losses.mean()) * probabilities[selected].prod()
            scores += scale * gradient


SELECTIONS: dict[str, type[Selection]] = {
    "random": Random,
    "shuffle": Shuffle,
    "learned": Learned,
    "fixed": Fixed,
}
