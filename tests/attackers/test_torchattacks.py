"""Compares the attack with torchattacks, for the methods that both define identically."""

import numpy as np
import pytest
import torch

from sea_eval.attackers.rng import PerImageRng
from tests.attackers.helpers import POOL, build_attack, create_batch

torchattacks = pytest.importorskip("torchattacks")
lgv = pytest.importorskip("torchattacks.wrappers.lgv")

IMAGES, LABELS = create_batch(3, 20, 20)
INPUTS = IMAGES.double() / 255
OPTIONS = {"eps": 16 / 255, "alpha": 1.6 / 255, "steps": 10, "decay": 1.0}


def build_ensemble(per_step=-1):
    return lgv.LightEnsemble(list(POOL), order="random", n_grad=per_step).eval()


def convert_to_uint8(images):
    return (images * 255).round().to(torch.uint8)


def build_tifgsm(model):
    attack = torchattacks.TIFGSM(model, **OPTIONS, len_kernel=7, diversity_prob=0)
    # Replaces the default float32 kernel with a float64 one.
    attack.stacked_kernel = torch.from_numpy(attack.gkern(7)).expand(3, 1, 7, 7)
    return attack


@pytest.mark.parametrize(
    ("technique", "build_reference"),
    [
        ("mi", lambda model: torchattacks.MIFGSM(model, **OPTIONS)),
        ("ni", lambda model: torchattacks.NIFGSM(model, **OPTIONS)),
        ("ti", build_tifgsm),
        ("i-fgsm", lambda model: torchattacks.BIM(model, 16 / 255, 1.6 / 255, 10)),
        ("fgsm", lambda model: torchattacks.FGSM(model, 16 / 255)),
    ],
)
def test_technique_matches_torchattacks(technique, build_reference):
    crafted = build_attack(per_step=5, techniques=[technique])(IMAGES, LABELS)
    assert torch.equal(crafted, convert_to_uint8(build_reference(build_ensemble())(INPUTS, LABELS)))


def test_targeted_attack_matches_torchattacks():
    reference = torchattacks.MIFGSM(build_ensemble(), **OPTIONS)
    reference.set_mode_targeted_by_label(quiet=True)
    crafted = build_attack(per_step=5, targeted=True)(IMAGES, targets=LABELS)
    assert torch.equal(crafted, convert_to_uint8(reference(INPUTS, LABELS)))


def test_algorithm_1_matches_light_ensemble_in_every_step(monkeypatch):
    steps, reference_inputs = [], []
    crafted = build_attack(per_step=2)(
        IMAGES, LABELS, observer=lambda run: steps.append((run.images, run.models))
    )
    schedule = iter(steps)
    monkeypatch.setattr(lgv, "sample", lambda *_: list(next(schedule)[1]))
    model = build_ensemble(per_step=2)
    model.register_forward_pre_hook(lambda _, inputs: reference_inputs.append(inputs[0].detach()))
    reference = torchattacks.MIFGSM(model, **OPTIONS)
    assert torch.equal(crafted, convert_to_uint8(reference(INPUTS, LABELS)))
    for (images, _), expected in zip(steps, reference_inputs, strict=True):
        torch.testing.assert_close(images, expected, rtol=0, atol=1e-12)


def test_vt_matches_torchattacks_with_same_noise(monkeypatch):
    def sample_from_global_rng(self, stream_name, like):
        return torch.randn_like(like).uniform_(-1, 1)

    torch.manual_seed(0)
    expected = torchattacks.VMIFGSM(build_ensemble(), **OPTIONS, N=4)(INPUTS, LABELS)
    monkeypatch.setattr(PerImageRng, "uniform", sample_from_global_rng)
    torch.manual_seed(0)
    crafted = build_attack(per_step=5, techniques=[{"name": "vt", "copies": 4}])(IMAGES, LABELS)
    assert torch.equal(crafted, convert_to_uint8(expected))


class ResizingModel(torch.nn.Module):
    """Resizes its input, as a surrogate does: torchattacks leaves the padded image enlarged."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return self.model(torch.nn.functional.interpolate(images, (20, 20), mode="bilinear"))


@pytest.mark.slow
def test_di_matches_torchattacks_within_sampling_error():
    model, image, label, run_count = ResizingModel(POOL[0]).eval(), IMAGES[:1], LABELS[:1], 120
    reference = torchattacks.DIFGSM(model, **OPTIONS, resize_rate=1.5)
    torch.manual_seed(0)
    samples = [convert_to_uint8(reference(INPUTS[:1], label)) for _ in range(run_count)]
    expected = torch.cat(samples).double()

    def compute_mean_squared_z_score(**di_settings):
        """Average over the pixels; the result is 1 for equal distributions."""
        techniques = [{"name": "di", "ratio": 1.5, **di_settings}]
        attacks = (
            build_attack([model], techniques=techniques, seed=seed) for seed in range(run_count)
        )
        actual = torch.cat([attack(image, label) for attack in attacks]).double()
        variance = (actual.var(0) + expected.var(0) + 1e-9) / run_count
        return float(np.mean(((actual.mean(0) - expected.mean(0)) ** 2 / variance).numpy()))

    assert compute_mean_squared_z_score() < 2 < compute_mean_squared_z_score(probability=0.8)
