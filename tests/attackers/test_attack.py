import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sea_eval.attackers.attack import Attack
from sea_eval.attackers.recipes import resolve
from sea_eval.attackers.runtime import devices
from sea_eval.attackers.selections import SELECTIONS
from sea_eval.attackers.strategies import STRATEGIES
from sea_eval.attackers.techniques import TECHNIQUES
from sea_eval.errors import InputError
from tests.attackers.helpers import (
    CLASS_COUNT,
    POOL,
    build_attack,
    build_network,
    compute_linf_distance,
    create_batch,
    create_inputs,
)
from tests.helpers import tiny

FLOAT32_POOL = [build_network(seed, seed % 2, torch.float32) for seed in range(3)]


def limit_copies(technique):
    return (
        {"name": technique, "copies": 2} if technique in ("vt", "pgn", "si", "ssa") else technique
    )


def predict_classes(images):
    return sum(model(images.double() / 255) for model in POOL).argmax(1)


class ScaledLogits(nn.Module):
    def __init__(self, model, factor):
        super().__init__()
        self.model, self.factor = model, factor

    def forward(self, images):
        return self.factor * self.model(images)


class MemoryLimitedModel(nn.Module):
    def __init__(self, max_batch_size):
        super().__init__()
        self.model, self.max_batch_size = POOL[0], max_batch_size

    def forward(self, images):
        if len(images) > self.max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return self.model(images)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("selection", SELECTIONS)
def test_every_component_combination_respects_epsilon_or_is_rejected(selection, strategy):
    images, labels = create_batch(1, 10, 12)
    strategy_spec = {"name": strategy, "rounds": 1} if strategy in ("svre", "smer") else strategy
    for technique in TECHNIQUES:
        overrides = {"selection": selection, "strategy": strategy_spec, "per_step": 2}
        overrides |= {"techniques": [limit_copies(technique)], "epsilon": 5, "step_size": 4}
        if technique == "vt" and strategy in ("svre", "smer", "cwa"):
            with pytest.raises(InputError, match=f"'vt'.*'{strategy}'"):
                resolve("paper", overrides)
            continue
        settings = resolve("paper", overrides | ({} if technique == "fgsm" else {"steps": 2}))
        crafted = Attack(FLOAT32_POOL, settings, device="cpu")(images, labels)
        assert 4 <= compute_linf_distance(crafted, images) <= 5


@given(
    st.integers(0, 255),
    st.integers(1, 4),
    st.floats(1, 300),
    st.tuples(st.integers(1, 12), st.integers(1, 12)),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
)
def test_float_output_is_quantized_and_within_epsilon(epsilon, steps, step_size, shape, dtype):
    images = torch.rand(2, 3, *shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    attack = build_attack(
        FLOAT32_POOL, epsilon=epsilon, steps=steps, step_size=step_size, techniques=["di", "ti"]
    )
    crafted = attack(images)
    quantized = (crafted.double() * 255).round()
    assert (crafted.dtype, crafted.shape) == (dtype, images.shape)
    assert torch.equal(crafted, (quantized / 255).to(dtype))
    assert 0 <= quantized.min() <= quantized.max() <= 255
    assert compute_linf_distance(quantized, (images.double() * 255).round()) <= epsilon


def test_output_is_rounded_not_truncated():
    images = torch.arange(16, 240, dtype=torch.uint8).view(1, 1, 14, 16).expand(1, 3, 14, 16)
    crafted = build_attack(FLOAT32_POOL, techniques=["fgsm"])(images)
    assert set((crafted.int() - images).unique().tolist()) == {-16, 16}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_attack_with_zero_epsilon_is_identity(strategy):
    images, labels = create_batch()
    attack = build_attack(
        FLOAT32_POOL, per_step=2, epsilon=0, steps=2, strategy=strategy, techniques=["di"]
    )
    assert torch.equal(attack(images, labels), images)
    assert torch.equal(attack(images / 255, labels), images / 255)


@given(
    st.sampled_from(["random", "shuffle", "fixed"]),
    st.sampled_from(list(STRATEGIES)),
    st.sampled_from(["di", "ssa", "pgn", "ghost", "ni"]),
    st.integers(1, 3),
    st.booleans(),
)
def test_output_is_independent_of_batch(selection, strategy, technique, batch_size, targeted):
    images, _ = create_batch(4, 10, 12)
    settings = {"selection": selection, "strategy": strategy, "steps": 2, "targeted": targeted}
    settings["techniques"] = [limit_copies(technique)]
    indices = [3, 0, 2]
    expected = build_attack(**settings)(images)[indices]
    assert torch.equal(build_attack(batch_size=batch_size, **settings)(images[indices]), expected)


def test_seed_determines_output_without_using_global_rng():
    images, labels = create_batch()
    pool = [build_network(seed) for seed in range(4)]
    rng_state = torch.get_rng_state()
    first, same_seed, other_seed = (
        build_attack(pool, techniques=["di", "ghost"], seed=seed)(images, labels)
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, same_seed)
    assert not torch.equal(first, other_seed)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_concurrent_attacks_on_shared_models_match_sequential_attacks():
    def craft_images(seed):
        attack = build_attack(techniques=[{"name": "ghost", "dropout": 0.2}], seed=seed)
        return attack(*create_batch())

    with ThreadPoolExecutor(4) as executor:
        concurrent = list(executor.map(craft_images, range(4)))
    sequential = [craft_images(seed) for seed in range(4)]
    assert torch.equal(torch.cat(concurrent), torch.cat(sequential))


@pytest.mark.parametrize("loss", ["ce", "logit"])
@pytest.mark.parametrize("strategy", [name for name in STRATEGIES if name != "probability"])
def test_untargeted_and_targeted_attacks_succeed_on_surrogates(strategy, loss):
    images, _ = create_batch(4)
    settings = {"strategy": strategy, "loss": loss, "epsilon": 48, "selection": "shuffle"}
    labels = predict_classes(images)
    assert (predict_classes(build_attack(**settings)(images)) != labels).all()
    targets = (labels + 1) % CLASS_COUNT
    crafted = build_attack(targeted=True, **settings)(images, targets=targets)
    assert torch.equal(predict_classes(crafted), targets)


def test_missing_labels_default_to_pool_prediction():
    images, labels = create_batch(6)
    attack = build_attack(batch_size=4)
    predicted = attack.predict(images)
    assert torch.equal(predicted, predict_classes(images))
    assert torch.equal(attack(images), attack(images, predicted))
    partial_labels = [-1, *labels[1:].tolist()]
    labels[0] = predicted[0]
    assert torch.equal(attack(images, partial_labels), attack(images, labels))


def test_choose_targets_keeps_explicit_targets_and_samples_missing_ones():
    images, _ = create_batch(40, 4, 4)
    attack = build_attack(targeted=True, steps=2)
    sampled = attack.choose_targets(images, labels=2)
    assert set(sampled.tolist()) == {0, 1, 3, 4}
    assert not torch.equal(sampled, build_attack(seed=1).choose_targets(images, labels=2))
    assert torch.equal(attack(images, 2), attack(images, 2, sampled))
    assert attack.choose_targets(images[:2], 2, [4, -1]).tolist() == [4, sampled[1]]
    assert attack.choose_targets(images[:2], targets=3).tolist() == [3, 3]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_zero_gradient_leaves_images_unchanged(strategy):
    images, labels = create_batch()
    pool = [ScaledLogits(model, 0) for model in FLOAT32_POOL]
    techniques = [limit_copies("pgn")]
    attack = build_attack(pool, per_step=2, steps=2, strategy=strategy, techniques=techniques)
    max_distance = 1 if strategy == "adaea" else 0  # AdaEA starts from noise
    assert compute_linf_distance(attack(images, labels), images) <= max_distance


@pytest.mark.parametrize("factor", [60, 6000])
def test_attack_succeeds_on_saturated_softmax(factor):
    model = ScaledLogits(tiny.a().eval(), factor)
    images = create_batch(1)[0] // 4 + torch.tensor([120, 90, 90], dtype=torch.uint8).view(3, 1, 1)
    top_logits = model(images / 255).topk(2).values[0]
    assert top_logits[0] - top_logits[1] > 110  # the float32 softmax is exactly 1 and 0
    assert model(build_attack([model])(images) / 255).argmax() != 0


def test_non_finite_gradient_raises_input_error():
    with pytest.raises(InputError, match="not finite"):
        build_attack([ScaledLogits(FLOAT32_POOL[0], torch.nan)])(*create_batch())


def test_attack_does_not_modify_surrogates_or_images():
    model = build_network(0, residual=True).train()
    model[0].bias.requires_grad_(False)
    original_state, original_repr = copy.deepcopy(model.state_dict()), repr(model)
    images = create_inputs().requires_grad_()
    crafted = build_attack([model], techniques=["ghost"])(images)
    torch.testing.assert_close(model.state_dict(), original_state, rtol=0, atol=0)
    assert repr(model) == original_repr
    assert model.training
    assert model[0].weight.is_contiguous()
    assert [parameter.requires_grad for parameter in model[0].parameters()] == [True, False]
    assert all(tensor.grad is None for tensor in (images, *model.parameters()))
    assert torch.equal(images, create_inputs())
    assert not crafted.requires_grad


@pytest.mark.parametrize("disable_gradients", [torch.no_grad, torch.inference_mode])
def test_attack_runs_when_caller_disables_gradients(disable_gradients):
    expected = build_attack([build_network(0)])(create_batch()[0])
    with disable_gradients():
        images, labels = create_batch()
        assert torch.equal(build_attack([build_network(0)])(images), expected)
        assert not torch.equal(build_attack([build_network(0)])(images, labels), images)
        assert torch.equal(build_attack().predict(images), predict_classes(images))
        assert build_attack().choose_targets(images, labels, [0, -1, 1]).shape == (3,)


def test_empty_batch_returns_empty_result():
    assert build_attack()(create_batch(0)[0]).shape == (0, 3, 20, 24)
    assert build_attack().predict(create_batch(0)[0]).shape == (0,)


def test_batch_size_depends_on_image_size_if_surrogates_declare_none():
    assert [build_attack().get_batch_size(image_size) for image_size in (32, 4000)] == [64, 1]
    assert build_attack(batch_size=3).get_batch_size(32) == 3


def test_on_step_reports_fractional_progress():
    progress = []
    build_attack(steps=2, batch_size=2)(*create_batch(3), on_step=progress.append)
    assert progress == [1, 2, 2.5, 3]


def test_exception_in_on_step_cancels_attack():
    def cancel_attack(progress):
        raise RuntimeError(f"stopped at {progress}")

    with pytest.raises(RuntimeError, match=r"stopped at 0\.3"):
        build_attack()(*create_batch(3), on_step=cancel_attack)


@pytest.mark.parametrize("has_labels", [True, False])
def test_out_of_memory_halves_batch_size(has_labels):
    images, labels = create_batch(9)
    labels = labels if has_labels else None
    attack, progress = build_attack([MemoryLimitedModel(2)], batch_size=8), []
    crafted = attack(images, labels, on_step=progress.append)
    assert torch.equal(crafted, build_attack(POOL[:1])(images, labels))
    assert (attack.batch_size, progress[-1], sorted(progress)) == (2, 9, progress)


def test_out_of_memory_on_single_image_raises_input_error():
    with pytest.raises(InputError, match="a single image does not fit"):
        build_attack([MemoryLimitedModel(0)])(*create_batch())


def test_attack_does_not_configure_allocator(monkeypatch):
    calls = []
    monkeypatch.setattr(devices, "_load_glibc", lambda: calls.append("load"))
    devices.retain_freed_memory.cache_clear()
    build_attack(steps=1)(*create_batch(1))
    assert not calls
