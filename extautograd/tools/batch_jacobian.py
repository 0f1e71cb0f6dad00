"""One Jacobian a sample.

If samples are independent, one direction sent to all of them at once gives a column (forward
mode) or a row (reverse mode) of every sample's Jacobian. So the cost follows the size of a sample,
and not of the batch. If they interact, that adds up what they do to each other, and the result
then fails to predict a probe that differs from sample to sample.
"""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from extautograd.core.arrays import require_tensor
from extautograd.tools.graph import vjp
from extautograd.tools.state import undisturbed

TensorFunction = Callable[[Tensor], Tensor]
# Directions are sent in blocks. A block and its results hold at most this many numbers, which is
# enough for full speed and leaves room for what fn computes on the way.
BLOCK = 2**23
ROUNDINGS = 32  # Two routes to one number may differ by this many before it is worth a look.
_INTERACT = (
    "The samples interact: {}. Put BatchNorm in eval mode, and take no mean over the batch. If "
    "samples interact along a later axis only, lower batch_dims."
)


def batch_jacobian(
    fn: TensorFunction,
    x: Tensor,
    *,
    batch_dims: int = 1,
    chunk_size: int | None = None,
    create_graph: bool = False,
) -> Tensor:
    """The Jacobian of each sample, of shape `(*batch, *out, *in)`.

    `fn` maps real `(*batch, *in)` to real `(*batch, *out)`, where `batch` is the first `batch_dims`
    axes. It takes forward mode if a sample has fewer inputs than outputs and reverse mode if not,
    and falls back on plain calls. Samples that interact, and randomness, raise.

    `chunk_size` gives `fn` that many entries of the first axis at a time, which bounds the memory.
    With `create_graph=True` the result can itself be differentiated.

    >>> batch_jacobian(torch.square, torch.tensor([[1.0, 2.0], [3.0, 4.0]]))[1]
    tensor([[6., 0.],
            [0., 8.]])
    """
    _validate(x, batch_dims, chunk_size)
    chunk = partial(_Chunk, fn, batch_dims, create_graph)
    with undisturbed(fn):
        x = x if create_graph and x.requires_grad else x.detach().clone().requires_grad_()
        if chunk_size is None or chunk_size >= len(x):
            return chunk(x).jacobian()
        # No test within a chunk sees what passes between chunks, so try one with its neighbours.
        inner, wider = chunk(x[1 : chunk_size + 1]), chunk(x[: chunk_size + 2])
        result = _allocate((len(x), *wider.shape[1:]), wider.y)
        wider.jacobian()
        if not _same(wider.y[1 : chunk_size + 1], inner.y):
            raise RuntimeError(_INTERACT.format("fn's output depends on the slice of x"))
        del inner, wider  # Their graphs are as large as a chunk's.
        for start in range(0, len(x), chunk_size):
            result[start : start + chunk_size] = chunk(x[start : start + chunk_size]).jacobian()
        return result


class _Chunk:
    """`fn` at some samples. Inside, directions and Jacobians have one axis for all the samples."""

    def __init__(self, fn: TensorFunction, batch_dims: int, create_graph: bool, x: Tensor) -> None:
        self.fn, self.x, self.create_graph, self.batch = fn, x, create_graph, x.shape[:batch_dims]
        self.y = fn(x.clone())  # fn may work in place.
        _require_real(self.y, "fn's output")
        if self.y.shape[:batch_dims] != self.batch:
            raise ValueError(
                f"batch_dims={batch_dims} says that fn keeps the axes {tuple(self.batch)}, but it "
                f"returned shape {tuple(self.y.shape)}. Return one result a sample."
            )
        self.shape, self.samples = (*self.y.shape, *x.shape[batch_dims:]), self.batch.numel()
        self.inputs, self.outputs = x.shape[batch_dims:].numel(), self.y.shape[batch_dims:].numel()

    def jacobian(self) -> Tensor:
        if not (result := _allocate(self.shape, self.y)).numel():
            return result
        if not _same(self.y, self.fn(self.x.clone())):
            raise RuntimeError(
                "fn is random: two calls on the same x differ, so it has no one Jacobian. Put "
                "dropout in eval mode, or draw the random numbers once, outside fn."
            )
        try:
            self._probe(forward=False)
        except NotImplementedError as refusal:  # No backward, but there may be a jvp.
            try:
                self._probe(forward=True)
            except RuntimeError:
                raise refusal from None
        # vmap is quick, but fn may refuse it, and a custom op's forward mode is silently zero.
        with suppress(RuntimeError, TypeError):
            forward = self.forward or self.inputs < self.outputs
            if self._predicts(self._fill(result, forward, torch.vmap)):
                return result
        # The probe's own method, so it differs only by round-off, unless samples interact.
        self._predicts(self._fill(result := result.detach(), self.forward, _in_turn))
        return result

    def _send(self, forward: bool, direction: Tensor) -> Tensor:
        """Each sample's direction times its Jacobian, by forward or by reverse mode."""
        if forward:
            point, tangent = (self.x.contiguous(),), (direction.reshape(self.x.shape),)
            found = torch.func.jvp(lambda x: self.fn(x.clone()), point, tangent)[1]
        else:
            (found,) = vjp([self.y], [self.x], [direction.reshape(self.y.shape)], self.create_graph)
        if found is None:
            raise RuntimeError(
                "No gradient leads from fn's output back to x, so the Jacobian would be zero. "
                "find_breaks(fn, x) shows where the graph is cut."
            )
        return found.reshape(self.samples, -1)

    def _fill(self, result: Tensor, forward: bool, mapped: Callable[..., Any]) -> Tensor:
        """Send every sample each unit vector. Returns `result` as `(samples, outputs, inputs)`."""
        size, like = (self.inputs, self.x) if forward else (self.outputs, self.y)
        matrices = result.view(self.samples, self.outputs, self.inputs)
        index = torch.arange(size, device=like.device)
        count = max(1, BLOCK // (self.samples * (self.inputs + self.outputs)))
        for start in range(0, size, count):
            units = (index[start : start + count, None, None] == index).to(like.dtype)
            with torch.set_grad_enabled(self.create_graph):
                found = mapped(partial(self._send, forward))(units.expand(-1, self.samples, -1))
            matrices.movedim(2 if forward else 1, 0)[start : start + count] = found
        return matrices

    def _probe(self, forward: bool) -> None:
        """Send one random direction, at a strength of its own for each sample."""
        size, like = (self.inputs, self.x) if forward else (self.outputs, self.y)
        generator, self.forward = torch.Generator().manual_seed(0), forward
        strengths, shared = (torch.randn(n, generator=generator) for n in (self.samples, size))
        self.direction = (strengths + strengths.sign()).to(like).outer(shared.to(like))
        self.probed = self._send(forward, self.direction.clone()).detach()
        self.sizes = self.probed.abs().amax(1)
        if not (finite := self.sizes.isfinite()).all():
            raise RuntimeError(
                f"The Jacobian of sample {self._first(~finite)} holds NaN or infinity. Keep x "
                "where fn has a derivative; torch.autograd.detect_anomaly() names the operation."
            )

    def _predicts(self, jacobians: Tensor) -> bool:
        """Raise if samples interact. Otherwise, say whether `jacobians` predict the probe."""
        matrices = jacobians.detach().mT if self.forward else jacobians.detach()
        with torch.autocast(matrices.device.type, enabled=False):
            predicted = (self.direction[:, None].to(matrices) @ matrices)[:, 0]
        misses = (predicted - self.probed).abs_().amax(1)
        eps = max(torch.finfo(t.dtype).eps for t in (self.x, self.y))
        typical = self.sizes.clamp(min=self.sizes.median())  # One entry can be small by chance.
        if (misses <= min(ROUNDINGS * eps, eps**0.5) * typical).all():
            return True
        # The exact test: samples that were sent nothing must get exactly nothing. Any two samples
        # differ in some bit of their index, so these splits separate every pair.
        index = torch.arange(self.samples, device=self.direction.device)
        for bit, value in product(range((self.samples - 1).bit_length()), (0, 1)):
            sent = index >> bit & 1 == value
            leaks = self._send(self.forward, self.direction * sent[:, None]).ne(0).any(1) & ~sent
            if leaks.any():
                raise RuntimeError(
                    _INTERACT.format(f"sample {self._first(leaks)} is tied to others")
                )
        return bool((misses <= eps**0.5 * typical).all())

    def _first(self, samples: Tensor) -> list[int]:
        return samples.view(self.batch).nonzero()[0].tolist()


def _in_turn(send: TensorFunction) -> TensorFunction:
    """What `torch.vmap` does, by plain calls."""
    return lambda block: torch.stack([send(direction.contiguous()) for direction in block])


def _same(a: Tensor, b: Tensor) -> bool:
    """Equal but for round-off, which a GPU or another batch size need not repeat."""
    if a.shape != b.shape or torch.equal(a, b):
        return a.shape == b.shape
    allowed = a.detach().nan_to_num(0, 0, 0).abs().max().item() * torch.finfo(a.dtype).eps ** 0.5
    return torch.allclose(a, b, rtol=0, atol=allowed, equal_nan=True)


def _allocate(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Room for a result, so that one which cannot fit is refused before time is spent on it."""
    needed = math.prod(shape) * like.element_size()
    overcommits = like.is_cpu and hasattr(os, "sysconf")  # Unix grants more than it has.
    if not overcommits or needed < os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        with suppress(RuntimeError):
            return like.new_empty(shape)
    raise RuntimeError(
        f"Jacobians of shape {shape} take {needed / 1e9:,.1f} GB, more than this device has. Pass "
        "fewer samples a call, or have fn return only the outputs that you need. If fn treats each "
        "element alone, set batch_dims=x.ndim. For products with a Jacobian, use torch.func.jvp "
        "or vjp."
    )


def _validate(x: Tensor, batch_dims: int, chunk_size: int | None) -> None:
    _require_real(x, "x")
    if not isinstance(batch_dims, int) or not 0 <= batch_dims <= x.ndim:
        raise ValueError(f"batch_dims must count axes of x, 0 to {x.ndim}, not {batch_dims!r}.")
    if chunk_size is not None and not (isinstance(chunk_size, int) and chunk_size > 0):
        raise ValueError(f"chunk_size must be a positive integer or None, not {chunk_size!r}.")
    if chunk_size is not None and batch_dims == 0:
        raise ValueError("chunk_size slices the first batch axis, and batch_dims=0 leaves none.")


def _require_real(tensor: Tensor, name: str) -> None:
    require_tensor(tensor, name)
    if not tensor.is_floating_point():
        remedy = "Use torch.view_as_real." if tensor.is_complex() else "Use .float()."
        raise TypeError(f"{name} must be real and floating, not {tensor.dtype}. {remedy}")
