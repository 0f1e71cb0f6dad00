"""Calling the rates that a user gave `odeint`, for the solver and for a whole mesh at once.

All of it runs on the CPU in float64, as the solver does. The tensors `x` of a call are
`(t, y0, *others)`. A state is packed as one real table, `(samples, n)`.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from extautograd.core.arrays import is_variable, require_tensor, to_array, widened
from extautograd.core.hidden import watched
from extautograd.core.structure import map_tensors
from extautograd.core.wrapping import Wrapper, require_count, used_once
from extautograd.solvers.call import TorchCall
from extautograd.solvers.integrator import Integrator, require_whole_path

MOST_UNKNOWNS = 200  # Of one sample. A step stores 9 n**2 numbers.


class RatesCall(TorchCall):
    residual: Callable[..., Tensor]  # Of `(mesh, stages, *x)`. A subclass gives it.

    def __init__(
        self, rates: Any, y0: Tensor, t: Any, args: Any, batch_dims: int, integrator: Integrator
    ) -> None:
        require_tensor(y0, "y0")
        require_count(batch_dims, "batch_dims")
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple, such as (k,), not {type(args).__name__}.")
        if y0.ndim < batch_dims or not y0.numel():
            raise ValueError(f"y0 of shape {tuple(y0.shape)} has no states, at {batch_dims=}.")
        self.shape, self.is_complex, self.integrator = y0.shape, y0.is_complex(), integrator
        self.samples = math.prod(y0.shape[:batch_dims])
        self.n = y0.numel() // self.samples * (1 + self.is_complex)
        if self.n > MOST_UNKNOWNS:
            raise ValueError(
                f"A sample has {self.n:,} real unknowns, and odeint takes {MOST_UNKNOWNS}. If y0 "
                "is a batch, pass batch_dims. A large neural ODE belongs in torchdiffeq."
            )
        if integrator.atol.shape != y0.shape[y0.ndim - integrator.atol.ndim :]:
            raise ValueError("atol must be a number, or have the shape of y0 or of one sample.")
        atol = torch.tensor(np.broadcast_to(integrator.atol, y0.shape))
        self.atol = self.packed(atol * (1 + 1j) if self.is_complex else atol)
        self.mode: Callable[[], AbstractContextManager[Any]] = nullcontext
        t = t if is_variable(t) else torch.as_tensor(t, dtype=torch.float64, device="cpu")
        arguments = t, y0 if is_variable(y0) else y0 * 1.0, *args
        super().__init__(used_once(Wrapper(rates), rates), rates, arguments, {})
        self.recorded = {}  # Random rates would stall the solver, with or without a gradient.

    def packed(self, y: Tensor) -> Tensor:
        """Any axes before those of a state stay in front, here and in `unpacked`."""
        leading = y.shape[: y.ndim - len(self.shape)]
        real = torch.stack([y.real, y.imag], -1) if self.is_complex else y
        return real.reshape(*leading, self.samples, self.n)

    def unpacked(self, table: Tensor) -> Tensor:
        if self.is_complex:
            table = torch.complex(table[..., ::2], table[..., 1::2])
        return table.reshape(table.shape[:-2] + self.shape)

    def solve(self, x: Sequence[Tensor]) -> tuple[np.ndarray, Callable[[Tensor], Tensor]]:
        """The times of the solver's steps, and the states as a function of time."""
        t, own, kind = to_array(x[0]), self.integrator.solver, x[1].dtype
        ordered = t.ndim == 1 and len({*np.sign(np.diff(t))} - {0}) == 1
        if not (ordered and np.isfinite(t).all()):
            raise ValueError("t must be two or more finite times, which rise or fall from t[0].")
        self._try_rates(x)
        if own:
            path = self.run(lambda t, y0, *args: own(y0, t, *args), (), x, to_array)
            require_whole_path(path, t, x[1].numel())
        else:
            path = self._with_rates(x, partial(self._integrate, t, x[1]))

        def states(times: Tensor) -> Tensor:
            y = torch.from_numpy(widened(np.moveaxis(path(to_array(times).ravel()), -1, 0)))
            y = self.packed(y.to(kind).reshape(-1, *self.shape)) if own else y
            return y.reshape(*times.shape, self.samples, self.n)

        return np.array(path.ts, float), states

    def slopes(self, times: Tensor, states: Tensor, x: Sequence[Tensor]) -> Tensor:
        """The rates at each of these times and packed states."""
        s, y = times.flatten(), self.unpacked(states.flatten(0, -3))

        def at_all(rates: Callable[..., Tensor]) -> Tensor:
            with suppress(Exception):  # vmap takes no `if t < 1`. The loop meets any other error.
                return torch.vmap(rates)(s.clone(), y.clone())
            try:
                return torch.stack([rates(a.clone(), b.clone()) for a, b in zip(s, y, strict=True)])
            except RuntimeError as error:
                error.add_note("odeint differentiates the rates by autograd. Write them in torch.")
                raise

        return self.packed(self._with_rates(x, at_all).to(y.dtype)).reshape(states.shape)

    def require_same_rates(self, x: Sequence[Tensor]) -> None:
        self.require_unchanged(self._sampled, x, self.rounding)

    def _integrate(self, t: np.ndarray, y0: Tensor, rates: Callable[..., Tensor]) -> Any:
        kind, shape = to_array(y0).dtype, tuple(self.shape)

        def on_arrays(s: float, y: np.ndarray) -> np.ndarray:
            state = torch.from_numpy(y.copy().view(kind).reshape(shape))
            found = rates(torch.from_numpy(np.array(s, float)), state)
            return found.numpy(force=True).astype(kind).ravel().view(float)

        start, atol = to_array(self.packed(y0)), to_array(self.atol)
        return self.integrator.integrate(on_arrays, start, t, atol)

    def _with_rates(self, x: Sequence[Tensor], use: Callable[[Any], Any]) -> Any:
        """`use(rates)`, where `rates(t, y)` has its arguments and weights from `x`."""
        _, _, *args, _ = self.arguments.fill(x)

        def rates(t: Tensor, y: Tensor) -> Tensor:
            with self.mode():
                return self.fn(t, y, *args)

        return self.with_weights(x, use, rates)

    def _sampled(self, *x: Tensor) -> Tensor:
        """The rates at `y0`, at the first, middle and last of the times."""
        times = x[0][[0, len(x[0]) // 2, -1]]
        found = self._with_rates(x, lambda rates: [rates(s, x[1].clone()) for s in times])
        if not torch.is_tensor(first := found[0]):
            raise TypeError(
                f"{self.name} returned {type(first).__name__}, and must return one tensor. Write "
                "it in torch, with torch.stack to join the rates of several unknowns."
            )
        if first.shape != self.shape or first.is_complex() > self.is_complex:
            raise ValueError(
                f"{self.name} returned {first.dtype} of shape {tuple(first.shape)}, for a y0 of "
                f"{x[1].dtype} and shape {tuple(self.shape)}. Make them alike."
            )
        return torch.stack(found)

    def _try_rates(self, x: Sequence[Tensor]) -> None:
        """Refuse at once the rates on which a solver would stall, or a gradient would be lost."""
        try:
            self._sampled(*x)
        except RuntimeError:  # Such as a constant matrix in float32. Any other error comes again.
            self.mode = _Widening
        found = watched(self.name, self._sampled, *x) if self.watch else self._sampled(*x)
        if not (found[0].isfinite().all() and x[1].isfinite().all()):
            raise ValueError(f"y0, or {self.name} at y0, is not finite.")
        self.rounding = 1e-12 * float(found[0].abs().max())
        self.record(self._sampled, x)
        self.require_same_rates(x)


def wide(tensor: Tensor) -> Tensor:
    """On the CPU, and in double precision unless it holds integers."""
    dtype = torch.promote_types(tensor.dtype, torch.float64) if is_variable(tensor) else None
    return tensor.to("cpu", dtype)


class _Widening(TorchFunctionMode):
    """Repeats a torch operation that fails with all of its tensors made `wide`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with suppress(RuntimeError):
            return func(*args, **(kwargs or {}))
        return func(*map_tensors(wide, args), **map_tensors(wide, kwargs or {}))
