import numpy as np
import pytest
import torch
from pydantic import ValidationError
from scipy.stats import binom, binomtest

from sea_eval.evaluators.answers import Status
from sea_eval.evaluators.local.smoothing import Smoothing
from sea_eval.pipeline.studies.paper_targets import PAPER_TARGETS
from tests.evaluators.local.targets import (
    CORNER_MODEL,
    NAN_FOR_RED_MODEL,
    connect_target,
    create_settings,
    encode_image,
    list_predictions,
)


class RecordingModel:
    """A model that votes for the brightest channel of one pixel, and records its inputs."""

    def __init__(self):
        self.inputs = []

    def __call__(self, images):
        self.inputs += images
        return images[:, :, 0, 0]


def create_pixel(*channels):
    return torch.tensor(channels).view(-1, 1, 1)


@pytest.mark.parametrize("red", [0.0, 0.05, 0.1, 0.15, 0.2, 0.3, 1.0])
def test_smoothing_without_early_stopping_matches_predict_algorithm(red):
    model, image = RecordingModel(), create_pixel(red, 0, 0)
    prediction = Smoothing(name="smoothing", early_stop=False).predict_class(model, image)
    inputs = torch.stack(model.inputs)
    assert len(inputs) == 1000
    assert float((inputs - image).std()) == pytest.approx(0.5, abs=0.03)  # the noise is not clipped
    votes = np.bincount(inputs.flatten(1).argmax(1), minlength=3)
    runner_up_count, top_count = np.sort(votes)[-2:]
    is_significant = binomtest(top_count, top_count + runner_up_count).pvalue <= 0.001
    assert prediction == ((votes.argmax(), top_count / 1000) if is_significant else None)


@pytest.mark.parametrize(
    ("samples", "alpha"), [(1000, 0.001), (100, 0.001), (21, 0.05), (11, 0.001)]
)
def test_early_stopping_keeps_error_bound(samples, alpha):
    """Computed exactly for the worst case: two tied classes, where any prediction is an error."""
    analyses = Smoothing(name="smoothing", samples=samples, alpha=alpha).plan_analyses()
    assert analyses[-1][0] == samples
    assert sum(level for _, level in analyses) == pytest.approx(alpha)
    undecided, previous_count = np.ones(1), 0
    for count, level in analyses:
        undecided = np.convolve(
            undecided, binom.pmf(range(count - previous_count + 1), count - previous_count, 0.5)
        )
        votes, previous_count = np.arange(count + 1), count
        undecided[2 * binom.cdf(np.minimum(votes, count - votes), count, 0.5) <= level] = 0
    assert 0 < 1 - undecided.sum() <= alpha


def test_smoothing_predicts_on_tie_with_probability_at_most_alpha():
    responses = [
        Smoothing(name="smoothing", samples=160, alpha=0.1, seed=seed).predict_class(
            RecordingModel(), create_pixel(0.0, 0.0)
        )
        for seed in range(400)
    ]
    assert 10 <= sum(response is not None for response in responses) <= 50


def test_unanimous_vote_stops_after_20_samples():
    model = RecordingModel()
    assert Smoothing(name="smoothing", sigma=0.1).predict_class(
        model, create_pixel(0.0, 1.0, 0.0)
    ) == (
        1,
        1.0,
    )
    assert len(model.inputs) == 20


def test_smoothed_target_predicts_abstains_or_fails():
    target = connect_target(CORNER_MODEL, defences=["jpeg", {"name": "smoothing", "sigma": 0.25}])
    assert list_predictions(target.ask([encode_image("blue"), encode_image("grey")], None)) == [
        "2",
        Status.ABSTAINED,
    ]
    nan_target = connect_target(NAN_FOR_RED_MODEL, defences="smoothing")
    assert list_predictions(nan_target.ask([encode_image("red")], None)) == [Status.FAILED]


def test_noise_is_added_at_model_input_size():
    target, inputs = connect_target(CORNER_MODEL, size=8, defences=["smoothing"]), []
    with target._model.network.register_forward_pre_hook(lambda _, args: inputs.extend(args)):
        target.ask([encode_image("grey", (64, 64))], None)
    assert float(torch.cat(inputs).std()) == pytest.approx(0.5, abs=0.02)


def test_smoothing_depends_on_seed_and_not_on_image_order():
    images = [encode_image((100 + 8 * step, 100, 100)) for step in range(1, 6)]
    overrides = {"model": CORNER_MODEL, "defences": [{"name": "smoothing", "sigma": 0.1}]}
    responses = connect_target(**overrides).ask(images, None)
    assert connect_target(**overrides).ask(images[::-1], None) == responses[::-1]
    overrides["defences"][0]["seed"] = 1
    assert connect_target(**overrides).ask(images, None) != responses


def test_sigma_must_match_checkpoint_training_noise():
    assert create_settings(**PAPER_TARGETS["RS"], weights=__file__).smoothing.sigma == 0.5
    with pytest.raises(ValidationError, match=r"sigma = 0\.25"):
        create_settings("folder:resnet50_noise_0.25", weights=__file__, defences=["smoothing"])
