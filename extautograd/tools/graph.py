"""Walking the graph that autograd recorded."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.distributions import Distribution


def nodes(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Each node behind `tensors` once, nearest first. A loop, so no depth overflows the stack."""
    seen = dict.fromkeys(node for tensor in tensors for node in _own_node(tensor))
    queue = deque(seen)
    while queue:
        yield (node := queue.popleft())
        for parent in parents(node):
            if parent not in seen:
                seen[parent] = None
                queue.append(parent)


def _own_node(tensor: Tensor) -> list[Any]:
    """The node that a gradient for `tensor` goes to, if there is one."""
    if tensor.grad_fn is not None or not tensor.requires_grad:
        return [tensor.grad_fn] if tensor.grad_fn else []
    with torch.enable_grad():  # A leaf shows its node only once it is used.
        return parents(tensor.clone().grad_fn)


def parents(node: Any) -> list[Any]:
    """The nodes that made this one's inputs."""
    return [parent for parent, _ in node.next_functions if parent is not None]


def leaf_of(node: Any) -> Tensor | None:
    """The tensor whose `.grad` this node fills, if it is such a node."""
    return node.variable if node.name().endswith("::AccumulateGrad") else None


def is_custom(node: Any) -> bool:
    """Whether its backward comes from a Function, in Python or C++, and not from torch."""
    return isinstance(node, BackwardCFunction) or "CppNode<" in node.name()


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in `value`, however deep in containers, dataclasses and distributions."""
    if isinstance(value, Tensor):
        return [value]
    if hasattr(type(value), "__dataclass_fields__"):
        value = [getattr(value, name) for name in type(value).__dataclass_fields__]
    if isinstance(value, Distribution):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []
