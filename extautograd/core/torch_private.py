"""The private names of torch that several folders need. Look here first after an upgrade."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree

pytree = _pytree  # What torch.func itself opens containers with.

P = ParamSpec("P")
R = TypeVar("R")

CANNOT_EXPORT = (
    "torch.export records torch operations only, and cannot hold a call of outside code. "
    "Export the parts of the model around it, or register that code as a "
    "torch.library.custom_op, as lesson 11 does."
)


def transforms_active() -> bool:
    """Whether this code runs inside one of `torch.func`'s transforms."""
    return torch._C._are_functorch_transforms_active()


def may_be_differentiated() -> bool:
    """Whether reverse mode, forward mode or a transform may record what a rule computes now."""
    return torch.is_grad_enabled() or forward_ad._current_level >= 0 or transforms_active()


def is_differentiated(tensor: Tensor) -> bool:
    """Whether reverse mode, forward mode or a transform is following `tensor`."""
    if tensor.requires_grad or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return True
    with enable_forward_mode():
        return forward_ad.unpack_dual(tensor).tangent is not None


def keeps_graph() -> bool:
    """Whether the backward that is running leaves the graph for another one."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def inside_backward() -> bool:
    """Whether a backward has called this code, as when a checkpoint repeats a forward."""
    return torch._C._current_graph_task_id() != -1


def inside_function() -> bool:
    """Whether this code runs in a Function's `forward`, where torch turns forward mode off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def enable_forward_mode() -> AbstractContextManager[Any]:
    """What `torch.enable_grad` is to reverse mode."""
    return forward_ad._set_fwd_grad_enabled(True)


def is_tracing() -> bool:
    """Whether `make_fx` or `torch.func.linearize` is recording torch's operations."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def is_legacy_batched(tensor: Tensor) -> bool:
    """Whether `tensor` is batched by `is_grads_batched=True` or `vectorize=True`."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def is_symbolic_zero(tensor: Tensor) -> bool:
    """Whether `tensor` is zeros that have no memory, as some of torch's own rules send."""
    return tensor._is_zerotensor()


def uncompiled(fn: Callable[P, R]) -> Callable[P, R]:
    """Keep `torch.compile` out of `fn`, which then runs as written, behind a graph break.

    It would otherwise rewrite NumPy calls as torch's, and drop a Function's `jvp`.
    """
    guarded = torch._disable_dynamo(fn)

    @wraps(fn)
    def run(*args: P.args, **keywords: P.kwargs) -> R:
        if torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting():
            torch._dynamo.graph_break(msg=CANNOT_EXPORT)  # A strict export raises with this.
        # The guard imports the compiler, which takes a second. Unimported, it cannot be running.
        return (guarded if "torch._dynamo" in sys.modules else fn)(*args, **keywords)

    return run
