from collections import Counter

import pytest
import torch
from torch import nn

from sea_eval.attackers.prepare import prepare_model
from sea_eval.attackers.runtime.backward_rules import BackwardRules
from sea_eval.attackers.runtime.graph_fusion import fuse_operations
from sea_eval.attackers.runtime.static_graph import trace_model
from tests.attackers.helpers import build_classifier, compute_logits_and_gradient, create_inputs


class Block(nn.Module):
    """Three convolutions, a norm and a ReLU, connected by `connect(self, features)`."""

    def __init__(self, connect):
        super().__init__()
        self.connect, self.relu, self.norm = connect, nn.ReLU(), nn.BatchNorm2d(4)
        self.pointwise, self.spatial = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 3, padding=1)
        self.grouped = nn.Conv2d(4, 4, 3, padding=1, groups=2, bias=False)

    def forward(self, features):
        return self.connect(self, features)


def connect_densely(block, features):
    parts = [features, block.spatial(features)]
    parts.append(block.pointwise(torch.cat(parts, 1)[:, 2:6]))
    return torch.cat(parts, 1)[:, 1::3]


def connect_nested_residuals(block, features):
    return block.relu(block.pointwise(block.spatial(features)) + features) + features


# Each connection, and the number of ReLU and addition nodes that must remain.
CONNECTIONS = {
    "pointwise": (lambda block, x: block.relu(block.pointwise(x)), 0),
    "residual": (lambda block, x: block.relu(block.spatial(x) + x), 0),
    "late residual": (lambda block, x: block.relu(block.spatial(x) + block.pointwise(x)), 0),
    "nested residuals": (connect_nested_residuals, 1),
    "broadcast residual": (lambda block, x: block.relu(block.spatial(x) + x[:, :1]), 2),
    "constant residual": (lambda block, x: block.relu(block.spatial(x) + 0.1), 2),
    "ReLU before addition": (lambda block, x: block.relu(block.relu(block.spatial(x)) + x), 2),
    "shared output": (lambda block, x: block.relu(output := block.spatial(x)) * output, 1),
    "preactivation": (lambda block, x: block.spatial(block.relu(block.norm(x))) + x, 1),
    "grouped preactivation": (lambda block, x: block.grouped(block.relu(block.norm(x))) + x, 1),
    "shared preactivation": (lambda block, x: block.spatial(y := block.relu(block.norm(x))) * y, 0),
    "reused branch": (lambda block, x: (y := block.spatial(x)) + x + block.pointwise(y), 2),
    "dense": (connect_densely, 0),
}


def build_graphs(connection, rules):
    """Return the unfused and the fused graph of a classifier around one `Block`."""
    model = build_classifier(nn.Conv2d(3, 4, 3, 2), nn.Tanh(), Block(CONNECTIONS[connection][0]))
    module = prepare_model(model, create_inputs(), use_half=False).module
    unfused, fused = (trace_model(module, create_inputs(1), rules) for _ in range(2))
    fuse_operations(fused)
    return unfused.module, fused.module


@pytest.mark.parametrize("rules", [BackwardRules(), BackwardRules(0.5), BackwardRules(0.5, 4.0)])
@pytest.mark.parametrize("connection", CONNECTIONS)
def test_fusion_preserves_logits_and_gradient(connection, rules):
    torch.testing.assert_close(
        *(
            compute_logits_and_gradient(graph, create_inputs())
            for graph in build_graphs(connection, rules)
        )
    )


@pytest.mark.parametrize("connection", CONNECTIONS)
def test_fusion_removes_exclusive_relus_and_additions(connection):
    nodes = build_graphs(connection, BackwardRules())[1].graph.nodes
    counts = Counter(node.target.__name__ for node in nodes if node.op == "call_function")
    assert counts["apply_relu"] + counts["add"] == CONNECTIONS[connection][1]
    assert counts["conv2d"] == 0


def test_dense_concatenation_reuses_its_prefix():
    graph = build_graphs("dense", BackwardRules())[1].graph
    first, second = graph.find_nodes(op="call_function", target=torch.cat)
    assert second.args[0][:-1] == [first]
