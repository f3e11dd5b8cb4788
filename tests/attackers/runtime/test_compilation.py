from dataclasses import replace
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from sea_eval.attackers.prepare import prepare_model
from sea_eval.attackers.settings import AttackSettings
from sea_eval.errors import InputError
from sea_eval.zoo.models import load_model
from sea_eval.zoo.pools import POOLS
from tests.attackers.helpers import (
    build_attack,
    compute_logits_and_gradient,
    create_batch,
    create_inputs,
)
from tests.attackers.runtime.test_static_graph import RULES, build_relu_network


@pytest.mark.slow
@pytest.mark.parametrize("name", POOLS["small"])
def test_default_surrogate_compiles_as_one_graph_with_eager_gradient(monkeypatch, name):
    # This backend traces forward and backward as the default one does, but generates no code.
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    inputs = create_inputs(3, 224, 224).float()
    eager = prepare_model(load_model(name), inputs, use_half=False).add_backward_rules(**RULES)
    compiled = replace(eager, execution="compiled", graphs={})
    for batch in (inputs, inputs[1:]):
        gradient, expected = (
            compute_logits_and_gradient(model, batch)[1] for model in (compiled, eager)
        )
        assert (gradient - expected).norm() < 0.01 * expected.norm()
    assert counter.frame_count == 1


@pytest.mark.slow
def test_compiled_attack_gives_eager_pixels_and_caches_on_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    pool, settings = [build_relu_network()], {"techniques": ["sgm", "soft-relu"], "steps": 3}
    attacked = build_attack(pool, compile=True, **settings)(*create_batch())
    assert torch.equal(attacked, build_attack(pool, **settings)(*create_batch()))
    assert any((tmp_path / "fxgraph").rglob("*"))


def test_compiler_failure_names_setting_and_fix(monkeypatch):
    def fail_to_compile(graph, example_inputs):
        raise OSError("no compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=fail_to_compile))
    with pytest.raises(
        InputError, match=r"(?s)compile = true failed.*compile = false.*no compiler"
    ):
        build_attack([build_relu_network()], compile=True)(*create_batch())


@pytest.mark.parametrize(
    ("name", "settings"), [("ghost", {"techniques": ["ghost"]}), ("adaea", {"strategy": "adaea"})]
)
def test_compile_rejects_incompatible_component(name, settings):
    with pytest.raises(InputError, match=f"compile = true excludes '{name}'"):
        AttackSettings(compile=True, **settings)
