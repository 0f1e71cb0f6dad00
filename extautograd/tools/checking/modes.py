"""The rows for second derivatives, forward mode and vmap."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.autograd import forward_ad

from extautograd.tools.checking.comparison import Comparison, noise, sizes
from extautograd.tools.checking.obstacles import after_comparing
from extautograd.tools.checking.report import RIGHT, UNJUDGED, WRONG, Row
from extautograd.tools.checking.subject import Subject, filled, flat, pull_back, unflat


def second_derivatives(subject: Subject) -> Row:
    """Backward is a function too, of the inputs and the incoming gradients, so check that."""
    n = len(subject.inputs)

    def backward(*tensors: Tensor) -> list[Tensor]:
        inputs, grads = tensors[:n], tensors[n:]
        outputs = subject.call(*(x.clone() for x in inputs))
        return filled(pull_back(outputs, inputs, grads, create_graph=True), inputs)

    grads = unflat(noise(len(subject.y), seed=5), subject.outputs)
    names = [*subject.names, *["the incoming gradient"] * len(grads)]
    twice = Subject(backward, [*subject.inputs, *grads], range(len(names)), names)
    twice.output_names = [f"the gradient of {name}" for name in subject.names]
    usual = subject.y.abs().max() / subject.x.abs().max().clamp(min=1)
    twice.cancelled = max(usual.item(), twice.y.abs().max().item())
    comparison = Comparison(twice)
    if not comparison.gradients.isfinite().all():
        return Row(WRONG, "Differentiating backward gives NaN or infinity.")
    if comparison.refuted:
        return Row(
            WRONG,
            f"Part of backward is hidden from autograd, and counts as a constant. "
            f"{comparison.example()} Compute the slope in backward, with torch operations, from "
            "saved inputs or the very tensor that forward returns, with no once_differentiable.",
        )
    return _undisputed(comparison)


def forward_mode(subject: Subject) -> Row:
    def push(direction: Tensor) -> Tensor:
        with forward_ad.dual_level():
            pairs = zip(*(unflat(v, subject.inputs) for v in (subject.x, direction)), strict=True)
            outputs = subject.call(*(forward_ad.make_dual(*pair) for pair in pairs))
            return flat(filled([forward_ad.unpack_dual(y).tangent for y in outputs], outputs))

    comparison = Comparison(subject, push, thorough=False)
    if comparison.refuted:
        ladder = comparison.refuted[0]
        row = int(ladder.refuted.int().argmax())
        return Row(
            WRONG,
            f"Along a random tangent, a weighted sum of the outputs should change at the rate "
            f"{ladder.best.slope[row]:.4g}, and forward mode says {ladder.claim[row] + 0:.4g}.",
        )
    if not comparison.doubted and _nesting_fails(subject):
        remark = (
            "But jacfwd of jacfwd silently loses terms. To mend that, call a Function from jvp."
        )
        return Row(RIGHT, remark)
    return _undisputed(comparison)


def vmap(subject: Subject) -> Row:
    """Values and gradients of a mapped call, beside those of a loop."""
    try:
        subject.value(second := subject.x * 0.9)
    except Exception:
        second = subject.x
    samples, grad = (subject.x, second), noise(len(subject.y), seed=6)
    want = torch.stack([subject.value(x) for x in samples])
    for axis in (0, -1):  # A rule that ignores in_dims passes the first.
        columns = zip(*(unflat(x, subject.inputs) for x in samples), strict=True)
        leaves = [torch.stack(column, axis).requires_grad_() for column in columns]
        outputs = torch.vmap(subject.call, in_dims=axis)(*(leaf.clone() for leaf in leaves))
        shapes = [y.shape[1:] for y in outputs] == [y.shape for y in subject.outputs]
        if not (shapes and _close(subject, [flat([y[i] for y in outputs]) for i in (0, 1)], want)):
            return Row(WRONG, f"Mapped over axis {axis}, the output differs from a loop's.")
        try:
            looped = torch.stack([subject.record(x).backward(grad) for x in samples])
        except Exception:  # There is no backward, which the first row says.
            continue
        grads = [g.expand(2, *g.shape).clone() for g in unflat(grad, subject.outputs)]
        found = filled(pull_back(outputs, leaves, grads, create_graph=False), leaves)
        if not _close(subject, [flat([g.select(axis, i) for g in found]) for i in (0, 1)], looped):
            return Row(WRONG, f"Mapped over axis {axis}, the gradient differs from a loop's.")
    return Row(RIGHT)


def _nesting_fails(subject: Subject) -> bool:
    along = noise(len(subject.x), seed=7) * sizes(subject)

    def jvp(f: Callable[..., list[Tensor]], direction: Tensor, *inputs: Tensor) -> list[Tensor]:
        return torch.func.jvp(f, inputs, tuple(unflat(direction, subject.inputs)))[1]

    once = partial(jvp, subject.call, along)
    try:
        inner = Subject(once, subject.inputs, range(len(subject.inputs)))
        twice = Comparison(
            inner, lambda d: flat(jvp(once, d, *unflat(subject.x, subject.inputs))), thorough=False
        )
    except Exception:  # A refusal is not silent.
        return False
    return bool(twice.refuted)


def _undisputed(comparison: Comparison) -> Row:
    return Row(UNJUDGED, after_comparing(comparison)) if comparison.doubted else Row(RIGHT)


def _close(subject: Subject, got: list[Tensor], want: Tensor) -> bool:
    scale = want.nan_to_num(0, 0, 0).abs().max().item()
    allowed = max(1e-4, subject.eps**0.5) * scale + 100 * subject.eps * subject.y.abs().max().item()
    return torch.allclose(torch.stack(got), want, rtol=0, atol=allowed, equal_nan=True)
