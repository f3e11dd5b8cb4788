"""Modifications of a surrogate's backward pass, and their application in eager execution."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor

from sea_eval.attackers.runtime.autograd_graph import iter_nodes_topologically

_MERGE_NODE_NAMES = ("AddBackward0", "CatBackward0")
# Substrings of the autograd node names of convolutions and linear layers.
_LAYER_NODE_NAMES = ("Convol", "FrozenConv", "MmBackward", "AddmmBackward", "LinearBackward")


@dataclass(frozen=True)
class BackwardRules:
    """The modifications of one pass. None disables a rule.

    Attributes:
        branch_factor: The factor on the gradient of each residual branch (`sgm`).
        relu_sharpness: The sharpness of the ReLUs' smooth derivative (`soft-relu`).
    """

    branch_factor: float | None = None
    relu_sharpness: float | None = None


def find_branches(logits: Tensor) -> set[Any]:
    """Return the autograd nodes that end a branch in the graph of `logits`.

    At an addition or concatenation, the inputs preceded by the fewest layers are the skip
    connection, and the others are branches. This needs no knowledge of the architecture.
    """
    depths: dict[Any, int] = {}
    branches: set[Any] = set()
    for node, input_nodes in iter_nodes_topologically(logits.grad_fn):
        name, input_depths = node.name(), [depths[source] for source in input_nodes]
        depths[node] = max(input_depths, default=0) + _is_layer_node(name)
        if name in _MERGE_NODE_NAMES:
            skip_depth = min(input_depths)
            branches.update(source for source in input_nodes if depths[source] > skip_depth)
    return branches


def scale_branch_gradients(logits: Tensor, factor: float) -> None:
    """Register hooks that scale the gradient of every branch in the graph of `logits`."""
    for branch in find_branches(logits):
        branch.register_prehook(
            lambda gradients: tuple(None if grad is None else grad * factor for grad in gradients)
        )


@cache
def _is_layer_node(node_name: str) -> bool:
    return any(substring in node_name for substring in _LAYER_NODE_NAMES)
