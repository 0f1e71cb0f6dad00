"""The one Function behind `external` and the estimating wrappers.

A wrapper makes an `OutsideCall`, which knows how to run the outside code and how to get its
derivatives. The Function here joins that object to autograd, forward mode and `torch.func`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd import Function

from extautograd.core.arrays import is_variable
from extautograd.core.derivative import Derivative, Vector
from extautograd.core.replay import Replay
from extautograd.core.structure import Form
from extautograd.core.torch_private import transforms_active, uncompiled
from extautograd.core.transforms import map_samples
from extautograd.core.wrapping import save, saved


class OutsideCall:
    """One call of a wrapper, on flat arguments. Under vmap, all the samples share it.

    The `point` of a derivative is the call's arguments, followed by what `keep` kept of each
    output.
    """

    label: str  # What a message calls the function.
    replay: Replay
    form: Form  # How it arranged its outputs. `evaluate` sets this.
    constant: Sequence[int] = ()  # The outputs that carry no gradient.
    stacks = False  # Whether its derivatives take gradients or tangents with extra leading axes.
    has_hvp = False

    def evaluate(self, args: Sequence[Any]) -> tuple[Tensor, ...]:
        """The outputs, as tensors."""
        raise NotImplementedError

    def keep(self, output: Tensor) -> Any:
        """What the derivatives need of an output."""
        return output

    def pull_back(
        self, needed: Sequence[bool], grads: Sequence[Any], point: Sequence[Any]
    ) -> tuple[Tensor | None, ...]:
        """The gradient of each argument that needs one."""
        raise NotImplementedError

    def release(self, point: Sequence[Any]) -> None:
        """After a backward, free what no other will need, as torch frees saved tensors."""

    def push_forward(self, tangents: Vector, point: Sequence[Any]) -> tuple[Tensor | None, ...]:
        """The tangent of each output. An argument that does not move may have None."""
        raise NotImplementedError

    def transposed_pull_back(self, tangents: Vector, point: Sequence[Any]) -> tuple[Any, ...]:
        """The same product, for a loss on a gradient. It must work without a user's jvp."""
        return self.push_forward(tangents, point)

    def hvp(self, needed: Sequence[bool], vectors: Vector, point: Sequence[Any]) -> tuple[Any, ...]:
        """The change of `pull_back`. `vectors` are the arguments' tangents, then the gradients."""
        raise NotImplementedError


class _OutsideFunction(Function):
    @staticmethod
    @uncompiled
    def forward(call: OutsideCall, *args: Any) -> Any:
        return call.evaluate(args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call, *args = inputs
        if ctx.call.constant:
            ctx.mark_non_differentiable(*[output[i] for i in ctx.call.constant])
        save(ctx, [*args, *map(ctx.call.keep, output)])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        wanted = [None if i in ctx.call.constant else grad for i, grad in enumerate(grads)]
        results = Derivative(ctx.call, True, ctx.needs_input_grad[1:])(wanted, point := saved(ctx))
        ctx.call.release(point)
        return None, *results

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        point = saved(ctx)
        moving = list(map(is_variable, point[: len(tangents)]))
        wanted = [
            tangent if moves else None for tangent, moves in zip(tangents, moving, strict=True)
        ]
        return Derivative(ctx.call, False, moving)(wanted, point)

    @classmethod
    def vmap(cls, info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> Any:
        return map_samples(cls.apply, info, in_dims, inputs)


class _QuickOutsideFunction(Function):
    """The same, with `ctx` in `forward`. `torch.func` refuses this form, but it is much quicker."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = _OutsideFunction.forward(*inputs)
        _OutsideFunction.setup_context(ctx, inputs, output)
        return output

    backward = staticmethod(_OutsideFunction.backward)
    jvp = staticmethod(_OutsideFunction.jvp)


def function_named(name: str) -> Callable[..., Any]:
    """`apply(call, *args)`, whose node in the graph is called `name` + "Backward"."""
    general: Any = type(name, (_OutsideFunction,), {})
    quick: Any = type(name, (_QuickOutsideFunction,), {})

    def apply(call: OutsideCall, *args: Any) -> Any:
        outputs = (general if transforms_active() else quick).apply(call, *args)
        call.replay.end_forward()
        return call.form.fill(outputs)

    return apply
