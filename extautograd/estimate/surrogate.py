"""`surrogate`: values from a function, and gradients from a stand-in for it.

With a `model`, a call runs both, and writes the function's values over the model's, whose history
stays. Backward then passes through the model alone. With none, `fitting.py` makes the stand-in.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from extautograd.core.arrays import is_variable
from extautograd.core.function import function_named
from extautograd.core.structure import contents, flatten_result, map_tensors
from extautograd.core.torch_private import uncompiled
from extautograd.core.wrapping import ArrayFunction, as_tuple, name_of
from extautograd.estimate.estimator import Estimator
from extautograd.estimate.fitting import FittedSurrogate
from extautograd.estimate.settings import lists_shared_keywords


@lists_shared_keywords
def surrogate(fn: ArrayFunction | None = None, *, model: Any = None, **settings: Any) -> Any:
    """Make `fn` a function on tensors, with the gradients of a stand-in.

    `model` takes the call's own arguments, as tensors, and returns outputs shaped as `fn`'s. It is
    taken on trust, and a module's parameters get no gradient. `model=lambda x: x` is the
    straight-through estimator.

    With no `model`, the first backward fits one to probes of `fn`: a linear one, unless a curved
    one does better on probes that neither has seen. Each later backward tests it on a few new
    probes, and fits it again if it has fallen behind. If no fit agrees with `fn`, it gives an
    `EstimateWarning`. The other keywords are those of `finite_difference`.

    >>> import numpy as np
    >>> x = torch.tensor([0.3, 1.8], requires_grad=True)
    >>> y = surrogate(np.round, model=lambda x: x)(x)
    >>> y.detach(), torch.autograd.grad(y.sum(), x)[0]
    (tensor([0., 2.]), tensor([1., 1.]))
    """
    if fn is None:
        return partial(surrogate, model=model, **settings)
    if model is None:
        return FittedSurrogate(fn, settings)
    return ModelledSurrogate(fn, settings, model)


class ModelledSurrogate(Estimator, kind="modelled surrogate"):
    """What `surrogate` returns when it is given a model. It never probes."""

    _method, _apply = "surrogate", function_named("Surrogate")

    def __init__(self, fn: ArrayFunction, settings: Mapping[str, Any], model: Any) -> None:
        if not callable(model):
            raise TypeError(f"model must be a function on tensors, not {type(model).__name__}.")
        super().__init__(fn, settings, model=model)
        self._model, self._watched = model, True  # Its gradient is the model's, whatever fn reads.

    @uncompiled
    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        constants, named = map_tensors(Tensor.detach, (args, keywords))
        with torch.no_grad():
            values, form = flatten_result(super().__call__(*constants, **named))
        # The model may work in place, and these tensors are the caller's.
        copies, named = map_tensors(Tensor.clone, (args, keywords))
        if isinstance(self._model, nn.Module):
            frozen = {name: p.detach() for name, p in self._model.named_parameters()}
            result = torch.func.functional_call(self._model, frozen, copies, named)
        else:
            result = self._model(*copies, **named)
        plain = as_tuple(form.template) == (None,) * len(values)
        lenders = as_tuple(result) if plain else [form.pick(result, i) for i in range(len(values))]
        self._require_match(values, lenders, list(contents((args, keywords))))
        outputs = [lender.to(y).clone() for y, lender in zip(values, lenders, strict=True)]
        for output, y in zip(outputs, values, strict=True):
            output.detach().copy_(y)  # `y + (output - output.detach())` is NaN if that is infinite.
        return form.fill(outputs)

    def _require_match(self, values: list[Tensor], lenders: Any, args: Any) -> None:
        def form(y: object) -> str:
            if not is_variable(y):
                return str(y.dtype) if isinstance(y, Tensor) else type(y).__name__
            return f"{'complex ' * y.is_complex()}{tuple(y.shape)}"

        name, got, wanted = name_of(self._fn), list(map(form, lenders)), list(map(form, values))
        if got != wanted:
            raise ValueError(
                f"The model returned {', '.join(got)}, and {name} returned {', '.join(wanted)}. "
                "A stand-in must return floating tensors of the same shapes."
            )
        needed = torch.is_grad_enabled() and any(is_variable(x) and x.requires_grad for x in args)
        if needed and not any(lender.requires_grad for lender in lenders):
            raise RuntimeError(
                f"The model's output has no history, so it has no gradient to lend to {name}. "
                "Write it in torch operations; find_breaks names the line that cuts the graph."
            )
