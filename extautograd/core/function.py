"""The one Function behind `external` and the estimating wrappers.

A wrapper makes an `OutsideCall`, which knows how to run the outside code and how to get its
derivatives. The Function here joins that object to autograd, forward mode and `torch.func`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd import Function

from extautograd.core.derivative import Derivative, OutsideCall
from extautograd.core.torch_private import transforms_active
from extautograd.core.transforms import map_samples


class _Outside(Function):
    @staticmethod
    def forward(call: OutsideCall, *x: Tensor) -> Any:
        return call.evaluate(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call, *point = inputs
        if ctx.call.constant:
            ctx.mark_non_differentiable(*[output[i] for i in ctx.call.constant])
        point += output if ctx.call.keeps_outputs else ()
        ctx.save_for_backward(*point)
        ctx.save_for_forward(*point)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        wanted = [None if i in ctx.call.constant else grad for i, grad in enumerate(grads)]
        results = Derivative(ctx.call, ctx.needs_input_grad[1:])(point := ctx.saved_tensors, wanted)
        ctx.call.release(point)
        return None, *results

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        return tuple(Derivative(ctx.call, None)(ctx.saved_tensors, tangents))

    @classmethod
    def vmap(cls, info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> Any:
        return map_samples(cls.apply, info, in_dims, inputs, join=inputs[0].batch_dims > 0)


class _QuickOutside(Function):
    """The same, with `ctx` in `forward`. `torch.func` refuses this form, but it is much quicker."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        _Outside.setup_context(ctx, inputs, output := inputs[0].evaluate(inputs[1:]))
        return output

    backward = staticmethod(_Outside.backward)
    jvp = staticmethod(_Outside.jvp)


def function_named(name: str) -> Callable[[Any, Sequence[Tensor]], Any]:
    """`apply(call, x)`, whose node in the graph is called `name` + "Backward"."""
    general: Any = type(name, (_Outside,), {})
    quick: Any = type(name, (_QuickOutside,), {})

    def apply(call: OutsideCall, x: Sequence[Tensor]) -> Any:
        call.batch(x)  # Before vmap joins its own axis, which would confuse the message.
        outputs = (general if transforms_active() else quick).apply(call, *x)
        call.end_forward()
        return call.results.fill(outputs)

    return apply
