"""A NumPy function with a derivative that its user supplies."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from extautograd.core.arrays import working_dtype
from extautograd.core.call import flatten_call
from extautograd.core.function import function_named
from extautograd.core.rules import ExternalCall, Rules
from extautograd.core.torch_private import uncompiled
from extautograd.core.wrapping import ArrayFunction, Wrapper, require_callable, require_count

_apply = function_named("External")


def external(
    fn: ArrayFunction | None = None,
    *,
    vjp: ArrayFunction | None = None,
    jvp: ArrayFunction | None = None,
    hvp: ArrayFunction | Literal["estimate"] | None = None,
    has_state: bool = False,
    non_differentiable: Sequence[int | str] = (),
    batch_dims: int = 0,
    dtype: DTypeLike = np.float64,
) -> Callable[..., Any]:
    """Make `fn`, a function on NumPy arrays, a differentiable function on tensors.

    With `J` the Jacobian of `fn` at `inputs`:

    - `vjp(grad, output, *inputs)` returns `J^H grad`, one entry for each positional argument.
      None marks an argument with no derivative, and raises if that one needs a gradient.
    - `jvp(tangent, output, *inputs)` takes one tangent for each positional argument (None for
      one that is no floating tensor) and returns `J tangent`, one entry for each output.
    - `hvp(tangent, grad, output, *inputs)` returns the change of `vjp` when the inputs move along
      `tangent` and `grad` is held. `hvp="estimate"` takes finite differences of `vjp`.

    One value stands bare, and several come as a tuple. A dict, list or dataclass has derivatives
    of the same structure. All the functions get their own C-contiguous copies in `dtype`, and any
    keyword arguments of the call.

    With `has_state=True`, `fn` returns `(output, state)`, and each rule gets that call's `state` as
    a keyword. The outputs in `non_differentiable`, by position or name, keep their own dtype.
    `batch_dims` leading axes of every input and output count independent samples. vmap then calls
    `fn` once, and second derivatives take fewer calls.

    `vjp` gives reverse mode, `jvp` forward mode and `hvp` second derivatives; vmap needs none. A
    derivative with no rule raises. Without `fn`, this returns a decorator.

    >>> import torch
    >>> sine = external(np.sin, vjp=lambda grad, output, x: grad * np.cos(x))
    >>> torch.func.grad(sine)(torch.tensor(0.0))
    tensor(1.)
    """
    options = Rules(vjp, jvp, dtype, hvp, has_state, non_differentiable, batch_dims)._asdict()
    return partial(external, **options) if fn is None else ExternalWrapper(fn, **options)


class ExternalWrapper(Wrapper, kind="external"):
    """What `external` returns."""

    def __init__(self, fn: ArrayFunction, dtype: DTypeLike, **options: Any) -> None:
        self._rules = rules = Rules(dtype=working_dtype(dtype), **options)
        for name, rule in (("vjp", rules.vjp), ("jvp", rules.jvp)):
            if rule is not None:
                require_callable(rule, name)
        if not (callable(rules.hvp) or rules.hvp in (None, "estimate")):
            raise ValueError(f'hvp must be a function or "estimate", not {rules.hvp!r}.')
        require_count(rules.batch_dims, "batch_dims")
        if not isinstance(rules.non_differentiable, tuple | list):
            raise TypeError(
                "non_differentiable must be a tuple of the outputs' positions or names, such as "
                f"(1,), not {rules.non_differentiable!r}."
            )
        super().__init__(fn)

    @uncompiled
    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        x, form = flatten_call(args, keywords)
        return _apply(ExternalCall(self, form), x)

    def _to_dict(self) -> dict[str, Any]:
        return self._rules._asdict() | {"dtype": self._rules.dtype.name}
