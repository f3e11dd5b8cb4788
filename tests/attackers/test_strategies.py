import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.attackers.helpers import POOL
from tests.attackers.reference import (
    EPSILON,
    PER_STEP,
    STEP_SIZE,
    assert_matches_reference,
    compute_gradient,
    normalize_gradient,
)


def compute_mean_loss_direction(state):
    gradients = [state.compute_model_gradient(index, state.image) for index in state.subset]
    return state.smooth_gradient(sum(gradients) / PER_STEP)


def compute_mean_probability_direction(state):
    def compute_loss(inputs):
        probabilities = sum(POOL[index](inputs).softmax(1) for index in state.subset) / PER_STEP
        return -probabilities[0, state.label].log()

    return state.smooth_gradient(compute_gradient(compute_loss, state.image))


def compute_svre_direction(state):
    fused_gradient = state.compute_fused_gradient(state.image)
    inputs, momentum = state.image, 0
    for index in state.rng.choice(state.subset, 4 * PER_STEP):
        current = state.compute_model_gradient(index, inputs)
        initial = state.compute_model_gradient(index, state.image)
        momentum += normalize_gradient(state.smooth_gradient(current - initial + fused_gradient))
        inputs = state.project_inputs(inputs + STEP_SIZE * momentum.sign())
    return state.smooth_gradient(momentum)


def compute_adaea_direction(state):
    if state.step == 0:
        state.image = state.clean + 0.001 * state.draws.normal("adaea", state.clean)
    subset = state.subset
    gradients = {i: state.compute_model_gradient(i, state.image) for i in subset}
    stepped = {
        i: state.project_inputs(state.image + STEP_SIZE * gradients[i].sign()) for i in subset
    }
    losses = {(i, j): state.compute_loss(POOL[i](stepped[j])) for i in subset for j in subset}
    scores = [10 * sum(losses[i, j] / losses[i, i] for i in subset if i != j) for j in subset]
    weights = dict(zip(subset, torch.stack(scores).softmax(0).detach(), strict=True))
    pairs = list(itertools.combinations(gradients.values(), 2))
    mean_cosine = sum(F.cosine_similarity(*pair, dim=1, eps=0) for pair in pairs) / len(pairs)
    gradient = compute_gradient(
        lambda x: state.compute_loss(sum(weights[i] * POOL[i](x) for i in subset)), state.image
    )
    return state.smooth_gradient((mean_cosine >= -0.3) * gradient)


def compute_smer_direction(state):
    inputs, momentum, weights = state.image, 0, state.model_weights
    for index in np.concatenate([state.rng.permutation(state.subset) for _ in range(4)]):
        gradient = compute_gradient(
            lambda x, i=index: state.compute_loss(weights[i] * POOL[i](x)), inputs
        )
        logits = {i: POOL[i](inputs).detach() for i in state.subset}
        mean_logits = sum(weights[i] * logits[i] for i in state.subset) / PER_STEP
        loss = state.compute_loss(mean_logits)
        logit_gradient = mean_logits.softmax(1) - F.one_hot(state.label, mean_logits.shape[1])
        for i in state.subset:
            weight_gradient = float((logit_gradient * logits[i]).sum() / (PER_STEP * loss))
            weights[i] += 0.02 * (weight_gradient - 0.002 * weights[i])
        momentum += normalize_gradient(state.smooth_gradient(gradient))
        inputs = state.project_inputs(inputs + STEP_SIZE * momentum.sign())
    return state.smooth_gradient(momentum)


def compute_cwa_direction(state):
    ascent = state.smooth_gradient(state.compute_fused_gradient(state.image)).sign()
    inputs = state.project_inputs(state.image - EPSILON / 15 * ascent)
    for index in state.subset:
        gradient = state.smooth_gradient(state.compute_model_gradient(index, inputs))
        state.inner_momentum += gradient / gradient.norm()
        inputs = state.project_inputs(inputs + 250 * state.inner_momentum)
    return inputs - state.image


@pytest.mark.parametrize("use_blur", [False, True])
@pytest.mark.parametrize(
    ("strategy", "compute_direction"),
    [
        ("loss", compute_mean_loss_direction),
        ("probability", compute_mean_probability_direction),
        ("svre", compute_svre_direction),
        ("adaea", compute_adaea_direction),
        ("smer", compute_smer_direction),
        ("cwa", compute_cwa_direction),
    ],
)
def test_strategy_matches_reference(strategy, compute_direction, use_blur):
    settings = {"strategy": strategy, "techniques": ["ti"] * use_blur}
    step_size = EPSILON / 5 if strategy == "cwa" else STEP_SIZE
    assert_matches_reference(settings, compute_direction, use_blur, step_size=step_size)
