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

import numpy as np
import torch
from torch import Tensor

from extautograd.core.arrays import require_tensor
from extautograd.tools.graph import vjp
from extautograd.tools.state import round_off, same, undisturbed

TensorFunction = Callable[[Tensor], Tensor]
# Directions are sent in blocks. A block and its results hold at most this many numbers, which is
# enough for full speed and leaves room for what fn computes on the way.
BLOCK = 2**23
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
    chunk = partial(_Chunk, partial(_evaluate, fn, batch_dims), batch_dims, create_graph)
    with undisturbed(fn):
        x = x if create_graph and x.requires_grad else x.detach().clone().requires_grad_()
        if chunk_size is None or chunk_size >= len(x):
            return chunk(x).jacobian()
        # No test within a chunk sees what passes between chunks, so try one with its neighbours.
        inner, wider = chunk(x[1 : chunk_size + 1]), chunk(x[: chunk_size + 2])
        result = _allocate((len(x), *wider.shape[1:]), wider.y)
        wider.jacobian()
        eps = torch.finfo(inner.y.dtype).eps  # Another batch size may take another kernel.
        if not same(wider.y[1 : chunk_size + 1], inner.y, share=eps**0.5):
            raise RuntimeError(_INTERACT.format("fn's output depends on the slice of x"))
        del inner, wider  # Their graphs are as large as a chunk's.
        for start in range(0, len(x), chunk_size):
            result[start : start + chunk_size] = chunk(x[start : start + chunk_size]).jacobian()
        return result


class _Chunk:
    """`fn` at some samples. Inside, directions and Jacobians have one axis for all the samples."""

    def __init__(self, fn: TensorFunction, batch_dims: int, create_graph: bool, x: Tensor) -> None:
        self.fn, self.x, self.y, self.create_graph = fn, x, fn(x), create_graph
        self.batch, self.shape = x.shape[:batch_dims], (*self.y.shape, *x.shape[batch_dims:])
        self.samples = math.prod(self.batch)
        self.inputs, self.outputs = (math.prod(t.shape[batch_dims:]) for t in (x, self.y))

    def jacobian(self) -> Tensor:
        result = _allocate(self.shape, self.y)
        if not result.numel():
            return result
        if not same(self.y, self.fn(self.x)):
            raise RuntimeError(
                "fn is random: two calls on the same x differ, so it has no one Jacobian. Put "
                "dropout in eval mode, or draw the random numbers once, outside fn."
            )
        try:
            probe, reverse = _Probe(self.pull_back, self.batch, self.outputs, self.y), True
        except NotImplementedError as refusal:  # No backward, but there may be a jvp.
            try:
                probe, reverse = _Probe(self.push_forward, self.batch, self.inputs, self.x), False
            except RuntimeError:
                raise refusal from None
        forward = self.inputs < self.outputs or not reverse
        # vmap is quick, but fn may refuse it, and a custom op's forward mode is silently zero.
        with suppress(RuntimeError, TypeError):
            quick = torch.vmap(self.push_forward if forward else self.pull_back)
            if probe.predicted_by(self._fill(result, quick, forward), reverse):
                return result

        def plain(block: Tensor) -> Tensor:
            return torch.stack([probe.send(direction.contiguous()) for direction in block])

        # The probe's own method, so it differs only by round-off, unless samples interact.
        probe.predicted_by(self._fill(result := result.detach(), plain, not reverse), reverse)
        return result

    def _fill(self, result: Tensor, send: TensorFunction, forward: bool) -> Tensor:
        """Send every sample each unit vector. Returns `result` as `(samples, outputs, inputs)`."""
        size, like = (self.inputs, self.x) if forward else (self.outputs, self.y)
        matrices = result.view(self.samples, self.outputs, self.inputs)
        index = torch.arange(size, device=like.device)
        count = max(1, BLOCK // (self.samples * (self.inputs + self.outputs)))
        for start in range(0, size, count):
            units = (index[start : start + count, None, None] == index).to(like.dtype)
            with torch.set_grad_enabled(self.create_graph):
                found = send(units.expand(-1, self.samples, -1))
            matrices.movedim(2 if forward else 1, 0)[start : start + count] = found
        return matrices

    def pull_back(self, grad: Tensor) -> Tensor:
        (found,) = vjp([self.y], [self.x], [grad.reshape(self.y.shape)], self.create_graph)
        if found is None:
            raise RuntimeError(
                "No gradient leads from fn's output back to x, so the Jacobian would be zero. "
                "find_breaks(fn, x) shows where the graph is cut."
            )
        return found.reshape(self.samples, self.inputs)

    def push_forward(self, tangent: Tensor) -> Tensor:
        x, tangent = self.x.contiguous(), tangent.reshape(self.x.shape)
        return torch.func.jvp(self.fn, (x,), (tangent,))[1].reshape(self.samples, self.outputs)


class _Probe:
    """One random direction, different for every sample, sent through the true derivative."""

    def __init__(self, send: TensorFunction, batch: torch.Size, size: int, like: Tensor) -> None:
        self.send, self.batch, generator = send, batch, torch.Generator().manual_seed(0)
        # One direction, at a strength of its own for each sample, tells as much as a draw for each.
        strengths, shared = (torch.randn(n, generator=generator) for n in (math.prod(batch), size))
        self.direction = (strengths + strengths.sign()).to(like).outer(shared.to(like))
        self.result = send(self.direction.clone()).detach()
        self.sizes = self.result.abs().amax(1)
        if not self.sizes.isfinite().all():
            raise RuntimeError(
                f"The Jacobian of sample {self._first(~self.sizes.isfinite())} holds NaN or "
                "infinity. Keep x where fn has a derivative; torch.autograd.detect_anomaly() "
                "names the operation."
            )

    def predicted_by(self, jacobians: Tensor, reverse: bool) -> bool:
        """Raise if samples interact. Otherwise, say whether `jacobians` predict the result."""
        matrices = jacobians.detach() if reverse else jacobians.detach().mT
        with torch.autocast(matrices.device.type, enabled=False):
            predicted = (self.direction[:, None].to(matrices) @ matrices)[:, 0]
        misses = (predicted - self.result).abs_().amax(1)
        eps = max(torch.finfo(t.dtype).eps for t in (self.direction, self.result))
        typical = self.sizes.clamp(min=self.sizes.median())  # One entry can be small by chance.
        if (misses <= round_off(eps) * typical).all():
            return True
        # The exact test: samples that were sent nothing must get exactly nothing. Any two samples
        # differ in some bit of their index, so these splits separate every pair.
        index = torch.arange(len(self.direction), device=self.direction.device)
        for bit in range((len(index) - 1).bit_length()):
            for sent in (index >> bit & 1 == 0, index >> bit & 1 == 1):
                if (leaks := self.send(self.direction * sent[:, None]).ne(0).any(1) & ~sent).any():
                    tied = f"sample {self._first(leaks)} is tied to others"
                    raise RuntimeError(_INTERACT.format(tied))
        return bool((misses <= eps**0.5 * typical).all())

    def _first(self, samples: Tensor) -> list[int]:
        return [int(i) for i in np.unravel_index(int(samples.int().argmax()), self.batch)]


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


def _evaluate(fn: TensorFunction, batch_dims: int, x: Tensor) -> Tensor:
    y = fn(x.clone())  # fn may work in place.
    _require_real(y, "fn's output")
    if y.shape[:batch_dims] != x.shape[:batch_dims]:
        raise ValueError(
            f"batch_dims={batch_dims} says that fn keeps the axes {tuple(x.shape[:batch_dims])}, "
            f"but it returned shape {tuple(y.shape)}. Return one result a sample."
        )
    return y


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
