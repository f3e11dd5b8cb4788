from functools import partial

import pytest

from tests.attackers.reference import (
    EPSILON,
    STEP_SIZE,
    assert_matches_reference,
    blur_gradient,
    compute_mi_direction,
    normalize_gradient,
)


def compute_ni_direction(state):
    return state.compute_fused_gradient(state.image + STEP_SIZE * state.momentum)


def compute_vt_direction(state):
    gradient = state.compute_fused_gradient(state.image)
    direction = gradient + state.variance
    neighbors = [
        state.image + 1.5 * EPSILON * state.draws.uniform("vt", state.clean) for _ in range(20)
    ]
    state.variance = sum(map(state.compute_fused_gradient, neighbors)) / 20 - gradient
    return direction


def compute_pgn_direction(state, balance=0.5):
    total = 0
    for _ in range(20):
        neighbor = state.image + 3 * EPSILON * state.draws.uniform("pgn", state.clean)
        first = state.compute_fused_gradient(neighbor)
        second = state.compute_fused_gradient(neighbor - STEP_SIZE * normalize_gradient(first))
        total = total + (1 - balance) * first + balance * second
    return total / 20


def compute_midway_direction(state, look_ahead=0):
    perturbation = EPSILON * (normalize_gradient(state.momentum) / 2).clamp(-1, 1)
    return state.compute_fused_gradient(state.clean + look_ahead + perturbation)


@pytest.mark.parametrize(
    ("technique", "compute_direction"),
    [
        ("mi", compute_mi_direction),
        ("ni", compute_ni_direction),
        ("vt", compute_vt_direction),
        ("pgn", compute_pgn_direction),
        ({"name": "pgn", "balance": 0.2}, partial(compute_pgn_direction, balance=0.2)),
        ("ti", lambda state: blur_gradient(compute_mi_direction(state))),
        ({"name": "ti", "size": 15}, lambda state: blur_gradient(compute_mi_direction(state), 15)),
    ],
)
def test_gradient_technique_matches_reference(technique, compute_direction):
    assert_matches_reference({"techniques": [technique]}, compute_direction)


def test_midway_returns_sign_of_momentum():
    # A step of 2 * epsilon reaches either bound from any point.
    assert_matches_reference(
        {"techniques": ["midway"]}, compute_midway_direction, step_size=2 * EPSILON
    )
    assert_matches_reference(
        {"techniques": ["ni", "midway"]},
        lambda state: compute_midway_direction(state, STEP_SIZE * state.momentum),
        step_size=2 * EPSILON,
    )


def test_fgsm_and_iterative_fgsm_disable_momentum():
    assert_matches_reference({"techniques": ["i-fgsm"]}, compute_mi_direction, decay=0)
    assert_matches_reference(
        {"techniques": ["fgsm"], "steps": 1},
        compute_mi_direction,
        decay=0,
        steps=1,
        step_size=EPSILON,
    )
