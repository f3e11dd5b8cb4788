import threading
from dataclasses import replace

import pytest
import torch
from torch import nn

from sea_eval.attackers.prepare import prepare_model
from sea_eval.attackers.runtime import devices
from sea_eval.attackers.runtime.backward_rules import BackwardRules
from sea_eval.attackers.runtime.static_graph import trace_model
from sea_eval.zoo.models import load_model
from sea_eval.zoo.pools import POOLS
from tests.attackers.helpers import (
    ResidualBlock,
    build_attack,
    build_classifier,
    compute_logits_and_gradient,
    create_batch,
    create_inputs,
)

RULES = {"branch_factor": 0.5, "relu_sharpness": 4.0}


def build_relu_network(*layers):
    return build_classifier(nn.Conv2d(3, 4, 3), nn.ReLU(), *layers, ResidualBlock(4), nn.ReLU())


@pytest.fixture
def fusion_on_cpu(monkeypatch):
    monkeypatch.setattr(devices, "FUSION_DEVICE_TYPES", ("cpu",))


@pytest.mark.parametrize("name", POOLS["small"])
def test_fused_graph_of_default_surrogate_matches_eager_gradient(name):
    inputs = create_inputs(2, 224, 224).float()
    plain = prepare_model(load_model(name), inputs, use_half=False).reduce_resolution(0.4, inputs)
    gradients = []
    for model in (plain, plain.add_backward_rules(**RULES)):
        fused = replace(model, execution="fused", graphs={})
        logits, gradient = compute_logits_and_gradient(fused, inputs)
        expected_logits, expected = compute_logits_and_gradient(model, inputs)
        assert [graph is not None for graph in fused.graphs.values()] == [True]
        torch.testing.assert_close(logits, expected_logits, rtol=0, atol=1e-3)
        assert (gradient - expected).norm() < 0.01 * expected.norm()
        gradients.append(gradient)
    assert (gradients[1] - gradients[0]).norm() > 0.2 * gradients[0].norm()


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_acts_in_graph_as_in_eager_execution(rule):
    inputs = create_inputs()
    plain = prepare_model(build_relu_network(), inputs, use_half=False)
    graph = trace_model(plain.module, inputs[:1], BackwardRules(**{rule: RULES[rule]})).module
    gradient = compute_logits_and_gradient(graph, inputs)[1]
    eager = plain.add_backward_rules(**{rule: RULES[rule]})
    torch.testing.assert_close(gradient, compute_logits_and_gradient(eager, inputs)[1])
    assert not torch.allclose(gradient, compute_logits_and_gradient(plain, inputs)[1])


class DataDependent(nn.Module):
    def forward(self, features):
        return features if features.sum() > 0 else -features


class DiscardedReLU(nn.Module):
    """Relies on the in-place effect, which a graph of pure functions loses."""

    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU(inplace=True)

    def forward(self, features):
        features = features - 0.2
        self.relu(features)
        return features


def build_hooked_layer():
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, inputs, output: None)
    return layer


class NoGradBlock(nn.Module):
    def forward(self, features):
        with torch.no_grad():
            offset = 0.01 * features
        return features + offset


class CustomBackward(nn.Module):
    class Function(torch.autograd.Function):
        forward = staticmethod(lambda ctx, features: features * 1)
        backward = staticmethod(lambda ctx, gradient: gradient * 1.01)

    def forward(self, features):
        return self.Function.apply(features)


def build_backward_hooked_layer():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda module, gradients, _: (gradients[0] * 1.01,))
    return layer


@pytest.mark.parametrize(
    ("build_layer", "has_graph"),
    [
        (nn.Tanh, True),
        (DataDependent, False),
        (DiscardedReLU, False),
        (build_hooked_layer, False),
        # These change the gradient by less than the tolerance of the comparison.
        (NoGradBlock, False),
        (CustomBackward, False),
        (build_backward_hooked_layer, False),
    ],
)
def test_attack_gives_eager_pixels_with_or_without_graph(monkeypatch, build_layer, has_graph):
    pool, (images, labels) = [build_relu_network(build_layer())], create_batch()
    settings = {"techniques": ["sgm", "soft-relu", "view"], "steps": 3}
    expected = build_attack(pool, **settings)(images, labels)
    monkeypatch.setattr(devices, "FUSION_DEVICE_TYPES", ("cpu",))
    assert torch.equal(build_attack(pool, **settings)(images, labels), expected)
    graphs = prepare_model(pool[0], create_inputs(), use_half=False).graphs
    assert [graph is not None for graph in graphs.values()] == [has_graph]


@pytest.mark.usefixtures("fusion_on_cpu")
@pytest.mark.parametrize(
    ("technique", "expected"),
    [
        ("sgm", "fused"),
        ("ghost", "eager"),
        ("python:sea_eval.attackers.techniques.backward:SkipGradient", "eager"),
    ],
)
def test_components_that_may_access_layers_run_eagerly(technique, expected):
    executions = []
    attack = build_attack([build_relu_network()], techniques=[technique], steps=1)
    attack(*create_batch(), observer=lambda run: executions.append(run.models[0].execution))
    assert executions == [expected]


def test_tracing_leaves_models_in_other_threads_running():
    inputs, other_model, outputs = create_inputs(), build_relu_network(), []

    class ThreadStarter(nn.Module):
        def forward(self, features):
            thread = threading.Thread(target=lambda: outputs.append(other_model(inputs)))
            thread.start()
            thread.join()
            return features

    trace_model(build_relu_network(ThreadStarter()), inputs[:1], BackwardRules())
    torch.testing.assert_close(outputs, [other_model(inputs)])
