"""Traversal of autograd graphs."""

from collections.abc import Iterator
from typing import Any


def iter_nodes_topologically(root: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Iterate over an autograd graph without recursion, since it may be very deep.

    Args:
        root: The `grad_fn` of the graph's output, or None.

    Yields:
        Each node with the list of its input nodes. A node follows all of its inputs.
    """
    input_nodes: dict[Any, list[Any]] = {}
    stack = [(root, False)] if root else []
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            yield node, input_nodes[node]
        elif node not in input_nodes:
            input_nodes[node] = [source for source, _ in node.next_functions if source]
            stack.append((node, True))
            stack += [(source, False) for source in input_nodes[node] if source not in input_nodes]
