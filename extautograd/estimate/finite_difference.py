"""A NumPy function whose derivative is estimated by central differences."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from extautograd.core.arrays import placement, to_tensor
from extautograd.core.function import function_named
from extautograd.core.stored import Stored
from extautograd.core.wrapping import ArrayFunction
from extautograd.estimate.columns import Columns, whole_jacobian
from extautograd.estimate.estimator import Estimator, problem_at
from extautograd.estimate.problem import Problem
from extautograd.estimate.product import Product
from extautograd.estimate.settings import lists_shared_keywords


@lists_shared_keywords
def finite_difference(fn: ArrayFunction | None = None, *, step: Any = None, **settings: Any) -> Any:
    """Make `fn`, a smooth function on NumPy arrays, a function on tensors with estimated gradients.

    Column `j` of the Jacobian is estimated as `(fn(x + h e_j) - fn(x - h e_j)) / 2h`, so a
    backward calls `fn` twice for each input element.

    - `step` is `h`, absolute. None measures the noise in `fn` and chooses `h` for each element,
      at 32 calls an element or more. The steps are remembered, and two more calls test them.
    - `bounds=(low, high)`: `fn` is never called outside them, and an input outside raises.
    - `batch_dims=k` says that the first `k` axes of every tensor and output hold independent
      samples, which are then probed together. With `vectorized=False`, `fn` gets one at a time.
    - `executor` runs the probes, at most `in_flight` at once. A derivative that would take more
      than `max_calls` is refused, and a slow one shows a bar unless `progress=False`.
    - `dtype` is that of the arrays that `fn` gets, and `seed` fixes the directions of the tests.

    `step` and the bounds are numbers or arrays; for each argument its own, pass a dict by
    position. A kink, a slope that depends on the width, or an error bar above 12% gives an
    `EstimateWarning`. Supports reverse mode, forward mode and vmap; a second derivative raises.
    Without `fn`, this is a decorator.

    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> finite_difference(lambda x: np.sum(x**3))(x).backward()
    >>> x.grad
    tensor([ 3., 12.])
    """
    if fn is None:
        return partial(finite_difference, step=step, **settings)
    return FiniteDifferenceWrapper(fn, settings, step=step)


@dataclass(frozen=True)
class Estimate(Stored, kind="estimate"):
    """`jacobian` and `error` are `(*batch, *out, *in)`, and `step` is shaped as the input.

    With several floating inputs each is a tuple, and with several outputs the first two are
    tuples of those. A complex number counts as two reals, along a last axis of its own.
    If tensors came in containers or keywords, the inputs' tuples are dicts by path.
    """

    jacobian: Any
    error: Any
    step: Any
    calls: int


class FiniteDifferenceWrapper(Estimator, kind="finite_difference"):
    """What `finite_difference` returns."""

    _method, _apply = "finite_difference", function_named("FiniteDifference")
    _repeats_from_result = False  # A search gives better slopes than the steps that it leaves.
    _default_seed = 0  # The audit decides when to search, so its draws reach the last digits.

    def _multiply(self, problem: Problem, product: Product, memory: Any, again: bool) -> Any:
        return Columns(problem, product).fill(problem.given_lengths(), memory)

    def estimate(self, /, *args: Any, **keywords: Any) -> Estimate:
        """The `.jacobian` at these arguments, its `.error`, the `.step`, and the `.calls` spent.

        It always searches, and neither reads nor changes the remembered steps. A given step is
        used, and the search tells its error.
        """
        problem = problem_at(self, args, keywords, all_tensors=True)
        with problem.bar, np.errstate(all="ignore"):
            slopes, errors, steps = whole_jacobian(problem)
        where, arguments = placement(problem.arguments.args), problem.arguments
        errors += np.abs(slopes) * torch.finfo(where[0]).eps / 2  # The tensor's own rounding.

        def by_input(table: np.ndarray, shape: tuple[int, ...] = ()) -> Any:
            parts = zip(problem.inputs.columns, problem.inputs.real_shapes, strict=True)
            arrays = (table[..., at].reshape(arguments.batch + shape + own) for at, own in parts)
            tensors = tuple(to_tensor(array, *where) for array in arrays)
            if any(len(path) > 1 for path in arguments.call.arguments.paths):
                return dict(zip(map(arguments.label, problem.positions), tensors, strict=True))
            return tensors if len(tensors) > 1 else tensors[0]

        def by_output(table: np.ndarray) -> Any:
            parts = zip(problem.outputs.columns, problem.outputs.real_shapes, strict=True)
            blocks = [by_input(np.moveaxis(table[..., own], 0, -1), shape) for own, shape in parts]
            return problem.result.form.fill(blocks)

        calls = arguments.cost + problem.calls
        return Estimate(by_output(slopes), by_output(errors), by_input(steps), calls)
