import pytest

from tests.attackers.helpers import POOL, build_attack, wrap_with_pass_counter
from tests.attackers.reference import (
    IMAGES,
    LABELS,
    assert_matches_reference,
    compute_di_direction,
    compute_gradient,
    compute_mi_direction,
)
from tests.attackers.reference import PER_STEP as M


def test_loop_without_techniques_matches_reference():
    assert_matches_reference({"techniques": []}, compute_mi_direction)


def test_loop_with_custom_step_size_and_momentum_matches_reference():
    settings = {"step_size": 4, "momentum": 0.5}
    assert_matches_reference(settings, compute_mi_direction, decay=0.5, step_size=4 / 255)


def test_targeted_loop_matches_reference():
    settings = {"targeted": True, "techniques": ["di", "ti"]}
    assert_matches_reference(
        settings, lambda state: -compute_di_direction(state), use_blur=True, targets=LABELS
    )


def test_targeted_loop_with_logit_loss_matches_reference():
    def compute_direction(state):
        return compute_gradient(lambda x: state.compute_mean_logits(x)[0, state.label], state.image)

    assert_matches_reference({"targeted": True, "loss": "logit"}, compute_direction, targets=LABELS)


@pytest.mark.parametrize(
    ("settings", "forward_count", "backward_count"),
    [
        ({}, M, M),
        ({"selection": "learned"}, M, M),
        *[({"techniques": [name]}, M, M) for name in ("i-fgsm", "ni", "di", "ti", "ghost")],
        ({"techniques": ["midway", "sgm", "soft-relu", "view"]}, M, M),
        ({"techniques": ["vt"]}, (21 + 1) * M / 2, (21 + 1) * M / 2),  # the last step skips 20
        ({"techniques": ["pgn"]}, 40 * M, 40 * M),
        ({"techniques": ["si"]}, 5 * M, 5 * M),
        ({"techniques": ["ssa"]}, 20 * M, 20 * M),
        ({"techniques": ["si", {"name": "ssa", "copies": 2}]}, 10 * M, 10 * M),
        ({"strategy": "loss"}, M, M),
        ({"strategy": "probability"}, M, M),
        ({"strategy": "svre"}, 6 * M, 6 * M),
        ({"strategy": "svre", "techniques": ["di"]}, 9 * M, 9 * M),
        ({"strategy": "adaea"}, M + M**2, 2 * M),
        ({"strategy": "smer", "selection": "learned"}, 4 * M + 4 * M**2, 4 * M),
        ({"strategy": "cwa"}, 2 * M, 2 * M),
    ],
)
def test_loop_pass_count_per_image_and_step(settings, forward_count, backward_count):
    pool, pass_counts = wrap_with_pass_counter(POOL)
    attack = build_attack(pool, per_step=M, steps=2, **settings)
    attack(IMAGES, LABELS)  # preparation runs additional passes
    pass_counts.clear()
    attack(IMAGES, LABELS)
    assert pass_counts == {"forward": 4 * forward_count, "backward": 4 * backward_count}
