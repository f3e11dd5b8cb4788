"""Randomized smoothing: PREDICT of Cohen, Rosenfeld and Kolter (2019), with early stopping."""

from collections.abc import Callable
from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from sea_eval.evaluators.preprocessors import RandomDefence

_FIRST_ANALYSIS_SAMPLES = 20  # each later interim analysis doubles the sample count
_INTERIM_ALPHA_FRACTION = 0.1  # the fraction of alpha spent on all interim analyses together
_NOISE_BATCH_SIZE = 20


class NonFiniteOutputError(ArithmeticError):
    """The model's output contains NaN or infinity."""


class Smoothing(RandomDefence):
    """Randomized smoothing: vote over noisy copies, and abstain if the lead is not significant."""

    sigma: float = Field(0.5, gt=0, le=4)
    samples: int = Field(1000, ge=1)
    alpha: float = Field(0.001, gt=0, lt=1)  # bounds the probability of predicting a non-mode class
    early_stop: bool = True

    @model_validator(mode="after")
    def _validate_sample_count(self) -> Self:
        if 0.5 ** (self.samples - 1) > self.plan_analyses()[-1][1]:
            raise ValueError(
                f"samples = {self.samples} would always abstain at alpha = {self.alpha:g}; "
                "increase samples"
            )
        return self

    def plan_analyses(self) -> list[tuple[int, float]]:
        """Return the sample count and significance level of each interim and the final analysis.

        The levels sum to `alpha`, so by the union bound early stopping keeps PREDICT's guarantee.
        """
        counts = (_FIRST_ANALYSIS_SAMPLES << power for power in range(self.samples.bit_length()))
        interim_counts = [count for count in counts if self.early_stop and count < self.samples]
        interim_alpha = self.alpha * _INTERIM_ALPHA_FRACTION if interim_counts else 0.0
        return [
            *((count, interim_alpha / len(interim_counts)) for count in interim_counts),
            (self.samples, self.alpha - interim_alpha),
        ]

    def predict_class(
        self, model: Callable[[Tensor], Tensor], image: Tensor
    ) -> tuple[int, float] | None:
        """Classify `image` by a vote over copies with Gaussian noise.

        Args:
            model: Maps images of shape (batch, 3, height, width) to logits (batch, classes).
            image: A CPU tensor of shape (3, height, width), with values in [0, 1].

        Returns:
            The top class's index and its fraction of the votes, or None to abstain.

        Raises:
            NonFiniteOutputError: `model` returned NaN or infinity.
        """
        from scipy.special import bdtr

        generator = self.create_generator(image)
        votes: list[int] = []
        for sample_count, significance_level in self.plan_analyses():
            while batch_size := min(_NOISE_BATCH_SIZE, sample_count - len(votes)):
                noise = torch.randn(batch_size, *image.shape, generator=generator)
                logits = model(image + self.sigma * noise)
                if not logits.isfinite().all():
                    raise NonFiniteOutputError
                votes += logits.argmax(1).tolist()
            vote_counts, classes = torch.tensor(votes).bincount(minlength=2).topk(2)
            top_count, runner_up_count = vote_counts.tolist()
            if 2 * bdtr(runner_up_count, top_count + runner_up_count, 0.5) <= significance_level:
                return int(classes[0]), top_count / sample_count
        return None
