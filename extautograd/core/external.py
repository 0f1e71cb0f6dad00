"""A NumPy function with a derivative that its user supplies."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from extautograd.core.arrays import working_dtype
from extautograd.core.call import function_named
from extautograd.core.rules import ExternalCall, Rules
from extautograd.core.torch_private import uncompiled
from extautograd.core.wrapping import ArrayFunction, Wrapper, flatten_call, require_callable

_apply = function_named("External")


def external(
    fn: ArrayFunction | None = None,
    *,
    vjp: ArrayFunction | None = None,
    jvp: ArrayFunction | None = None,
    hvp: ArrayFunction | Literal["estimate"] | None = None,
    has_state: bool = False,
    non_differentiable: Sequence[int | str] = (),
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

    `vjp` gives reverse mode, `jvp` forward mode and `hvp` second derivatives; vmap needs none. A
    derivative with no rule raises. Without `fn`, this returns a decorator.

    >>> import torch
    >>> sine = external(np.sin, vjp=lambda grad, output, x: grad * np.cos(x))
    >>> torch.func.grad(sine)(torch.tensor(0.0))
    tensor(1.)
    """
    options: dict[str, Any] = {"vjp": vjp, "jvp": jvp, "hvp": hvp, "dtype": dtype}
    options |= {"has_state": has_state, "non_differentiable": non_differentiable}
    return partial(external, **options) if fn is None else ExternalWrapper(fn, **options)


class ExternalWrapper(Wrapper, kind="external"):
    """What `external` returns."""

    def __init__(self, fn: ArrayFunction, dtype: DTypeLike, **options: Any) -> None:
        self._rules = rules = Rules(dtype=working_dtype(dtype), **options)
        for name in ("vjp", "jvp", "hvp"):
            rule = getattr(rules, name)
            if name == "hvp" and isinstance(rule, str) and rule != "estimate":
                raise ValueError(f'hvp must be a function or "estimate", not {rule!r}.')
            if rule is not None and (name, rule) != ("hvp", "estimate"):
                require_callable(rule, name)
        if not isinstance(rules.non_differentiable, tuple | list):
            raise TypeError(
                "non_differentiable must be a tuple of the outputs' positions or names, such as "
                f"(1,), not {rules.non_differentiable!r}."
            )
        super().__init__(fn)

    @uncompiled
    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        fn, leaves, rest = flatten_call(self._fn, args, keywords)
        return _apply(ExternalCall(self, fn, leaves, rest), *leaves)

    def _to_dict(self) -> dict[str, Any]:
        return self._rules._asdict() | {"dtype": self._rules.dtype.name}
