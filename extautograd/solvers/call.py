"""A call whose equations are torch code, which every derivative runs again.

Modules among them get their weights as further inputs, so that autograd sees those.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from extautograd.core.arrays import is_variable
from extautograd.core.call import Call, bind, flatten_call
from extautograd.core.structure import contents
from extautograd.core.torch_private import may_be_differentiated, pytree
from extautograd.core.wrapping import Wrapper
from extautograd.solvers.residual_checks import Equations, attempt, flat


class _Modules(nn.ModuleList):
    def forward(self, fn: Callable[..., Any], *args: Any) -> Any:
        return fn(*args)


class TorchCall(Call):
    def __init__(self, wrapper: Wrapper, equations: object, args: Any, keywords: Any) -> None:
        x, form = flatten_call(args, keywords)
        owners = [getattr(equations, "__self__", equations), *contents(form.constants)]
        self.modules = _Modules(owner for owner in owners if isinstance(owner, nn.Module))
        weights = dict([*self.modules.named_parameters(), *self.modules.named_buffers()])
        self.weights, self._inputs = list(weights), [*x, *weights.values()]
        # The weights pose as keywords, so that a message can name them. `fill` drops them.
        last = pytree.SequenceKey(len(args))
        paths = [(last, pytree.MappingKey(name.partition(".")[2])) for name in weights]
        super().__init__(wrapper, form._replace(paths=form.paths + paths))
        self.recorded: dict[bytes, np.ndarray] | None = {} if may_be_differentiated() else None

    def take_inputs(self) -> list[Tensor]:
        """The call's tensors, once. The graph keeps this object, and must be able to free them."""
        return vars(self).pop("_inputs")

    def name_in_point(self, index: int) -> str:
        """What a message calls one of `(u, *x)`."""
        return self.name_of(index - 1) if index else "u"

    def with_weights(self, x: Sequence[Tensor], fn: Callable[..., Any], *args: Any) -> Any:
        """`fn(*args)`, while the modules hold the weights with which `x` ends."""
        if not self.weights:
            return fn(*args)
        weights = dict(zip(self.weights, x[-len(self.weights) :], strict=True))
        return torch.func.functional_call(self.modules, weights, (fn, *args))

    def run(self, fn: Any, front: Sequence[Any], x: Sequence[Tensor], convert: Any) -> Any:
        """`fn` on `front` and the call's arguments, whose tensors are `x` after `convert`."""
        return self.with_weights(x, bind(fn, self.arguments), *front, *map(convert, x))

    def record(self, equations: Equations, point: Sequence[Tensor]) -> None:
        """Note what the equations give now, for `require_unchanged`."""
        if self.recorded is not None:
            self.recorded[digest(point)] = _values_nearby(equations, point)

    def require_unchanged(self, equations: Equations, point: Sequence[Tensor], noise: Any) -> None:
        def differs(old: np.ndarray) -> bool:
            return bool((abs(_values_nearby(equations, point) - old) > noise).any())

        if (old := (self.recorded or {}).get(digest(point))) is None or not differs(old):
            return
        if differs(_values_nearby(equations, point)):
            raise RuntimeError(
                f"The equations of {self.name} are random: two runs at one point differ. Turn "
                "dropout off with .eval(), or draw the noise first and pass it as an argument."
            )
        raise RuntimeError(
            f"The equations of {self.name} have changed since the call, so their derivative is "
            "not that of its result. They may read a loop's variable or an attribute that was set "
            "again. Pass that as an argument."
        )


def digest(tensors: Sequence[Tensor]) -> bytes:
    """Of their values, since nothing else tells the samples of a vmap apart."""
    return hashlib.blake2b(b"".join(flat(tensor).tobytes() for tensor in tensors)).digest()


def _values_nearby(equations: Equations, point: Sequence[Tensor]) -> np.ndarray:
    """Not at the point itself, where a factor of zero can hide a change in another factor."""

    def moved(x: Tensor) -> Tensor:
        return x + torch.finfo(x.dtype).eps ** 0.3 * x.where(x != 0, 1)

    return attempt(equations, [moved(x) if is_variable(x) else x for x in point])
