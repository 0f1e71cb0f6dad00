"""Walking the graph that autograd recorded, breadth first along each node's `next_functions`."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.distributions import Distribution

from extautograd.core.structure import contents


def nodes(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Each node behind `tensors` once, nearest first. A loop, so no depth overflows the stack."""
    seen = dict.fromkeys(node for tensor in tensors if (node := node_of(tensor)))
    queue = deque(seen)
    while queue:
        yield (node := queue.popleft())
        # torch frees nodes that Python has seen by recursion, which crashes on a deep graph.
        # Python frees nested lists with no such limit, so let a list be each parent's last owner.
        node.metadata["extautograd.parents"] = parents(node)
        for parent in parents(node):
            if parent not in seen:
                seen[parent] = None
                queue.append(parent)


def node_of(tensor: Tensor) -> Any:
    """The node that a gradient for `tensor` goes to, or None."""
    if tensor.grad_fn or not tensor.requires_grad:
        return tensor.grad_fn
    with torch.enable_grad():  # A view that was made under no_grad leads nowhere.
        return next(iter(parents(tensor.clone().grad_fn)), None)


def parents(node: Any) -> list[Any]:
    """The nodes that made this one's inputs."""
    return [parent for parent, _ in node.next_functions if parent is not None]


def is_custom(node: Any) -> bool:
    """Whether its backward comes from a Function, in Python or C++, and not from torch."""
    return isinstance(node, BackwardCFunction) or "CppNode<" in node.name()


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors among the `contents` of `value`, with a distribution's and any mapping's."""
    found = []
    for item in contents(value):
        if isinstance(item, Distribution | Mapping):
            found += tensors_in(dict(item) if isinstance(item, Mapping) else vars(item))
        elif isinstance(item, Tensor):
            found.append(item)
    return found


def vjp(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], grads: Sequence[Tensor], create_graph: bool
) -> Sequence[Tensor | None]:
    """Gradients, with None for an input that no output reaches. Leaves every `.grad` alone."""
    pairs = [(y, grad) for y, grad in zip(outputs, grads, strict=True) if y.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    ys, sent = zip(*pairs, strict=True)
    # Retained, since fn may use a tensor whose graph belongs to the caller.
    return torch.autograd.grad(
        ys, inputs, sent, retain_graph=True, create_graph=create_graph, allow_unused=True
    )
