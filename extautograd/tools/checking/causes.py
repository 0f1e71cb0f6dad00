"""Naming the likely cause of a refuted backward, by trying what would mend it."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from extautograd.tools.checking.comparison import Comparison
from extautograd.tools.checking.subject import Subject, flat, size_of, unflat
from extautograd.tools.find_breaks import find_breaks


def likely_cause(comparison: Comparison) -> str:
    subject, grad = comparison.subject, comparison.weights[-1]
    which = _input_moved(subject, comparison.refuted[0].direction)
    name, run = subject.names[which], subject.record()
    run.backward(grad)
    if not run.reached[which] and run.gave_none:
        return f"{run.gave_none[0]} returned None where {name} needs a gradient. That counts as 0."
    if unflat(subject.gradient(0 * grad), subject.inputs)[which].nan_to_num().any():
        return "backward ignores the incoming gradient, at least in one term. Multiply by it."
    if run.reached[which] and (pattern := _pattern(comparison, which)):
        return pattern
    if cut := _cut(subject):
        return cut
    if run.gave_none:
        return f"{run.gave_none[0]} returned None for an input that needs a gradient."
    if not run.reached[which]:
        return f"The graph is cut: the output changes with {name}, and has no record of it."
    if not torch.allclose(subject.gradient(-2 * grad), -2 * comparison.gradients[-1], rtol=1e-2):
        return "backward is not proportional to the incoming gradient, as the chain rule makes it."
    return f"The formula for the gradient of {name} is off."


def not_finite(comparison: Comparison) -> str | None:
    """A NaN or infinity from backward, though the inputs and outputs are finite."""
    gradient = comparison.gradients[-1]
    if gradient.isfinite().all():
        return None
    j = int(gradient.isfinite().int().argmin())
    ladder = comparison.along(j)
    want = (ladder.best.slope[-1] / ladder.direction[j]).item()
    expected = (
        f"{want + 0:.4g} for a random incoming gradient" if ladder.best.clean[-1] else "finite"
    )
    return (
        f"backward returns {'NaN' if gradient[j].isnan() else 'infinity'} as the gradient of "
        f"{comparison.subject.input_name(j)}, which should be {expected}. Look for 0 / 0, 0 * inf, "
        "or a branch of torch.where that is not finite."
    )


def _input_moved(subject: Subject, direction: Tensor) -> int:
    """Which input a direction belongs to."""
    parts = direction.split([size_of(x) for x in subject.inputs])
    return next(i for i, part in enumerate(parts) if part.any())


def _pattern(comparison: Comparison, which: int) -> str | None:
    """A simple slip that explains an input's slopes, for the random incoming gradient."""
    subject = comparison.subject
    own = [each for each in comparison.ladders if _input_moved(subject, each.direction) == which]
    ladders = [each for each in own if each.best.clean[-1]]
    if not ladders:
        return None
    want = torch.stack([each.best.slope[-1] for each in ladders])
    got = torch.stack([each.claim[-1] for each in ladders])
    tolerance = torch.stack([each.tolerance[-1] for each in ladders])

    def fits(claim: Tensor) -> bool:
        return bool(((claim - want).abs() <= tolerance).all())

    if fits(got):
        return None
    if fits(-got):
        return "The sign is wrong."
    directions = torch.stack([each.direction for each in ladders])
    for cause, mended in _guesses(subject, comparison.weights[-1], directions, which):
        if fits(mended):
            return cause
    factor = (got @ want / (want @ want)).item()
    # One number is always some factor times another, so there the factor must be round.
    telling = (want.abs() > tolerance).sum() > 1 or _is_round(factor)
    if fits(got / factor) and telling and not _cut(subject):
        name = subject.names[which]
        return f"For {name} it is off by a constant factor: {factor:.4g} times the truth."
    return None


def _is_round(factor: float) -> bool:
    larger = max(abs(factor), 1 / abs(factor)) if 0 < abs(factor) < 1e6 else 0.5
    return abs(larger - round(larger)) < 1e-3


def _cut(subject: Subject) -> str | None:
    found = find_breaks(subject.call, *subject.inputs)
    if not found:
        return None
    line = f"line {found[0].lineno}, `{found[0].source}`"
    return f"The graph is cut by {found[0].operation} at {line}. {found[0].remedy}"


def _guesses(
    subject: Subject, grad: Tensor, directions: Tensor, which: int
) -> Iterator[tuple[str, Tensor]]:
    """Causes, each with the slopes that backward would claim if that were put right."""

    def through(change: Callable[[Tensor], Tensor], vector: Tensor, likes: list[Tensor]) -> Tensor:
        return flat([change(tensor) for tensor in unflat(vector, likes)])

    def transposed(tensor: Tensor) -> Tensor:
        return tensor.mT if tensor.ndim > 1 and tensor.shape[-1] == tensor.shape[-2] else tensor

    def mended(change: Callable[[Tensor], Tensor], before: bool, after: bool) -> Tensor:
        result = subject.gradient(through(change, grad, subject.outputs) if before else grad)
        return directions @ (through(change, result, subject.inputs) if after else result)

    yield (
        "A conjugate is missing: multiply the gradient by the slope's conjugate.",
        mended(torch.conj, True, True),
    )
    for before in (True, False):
        cause = (
            "A conjugate is misplaced: conjugate the slope alone, and not the incoming gradient."
        )
        yield cause, mended(torch.conj, before, not before)
    inputs, own = subject.inputs, subject.inputs[which]
    if size_of(own) == len(subject.y):
        tangents = [flat([unflat(direction, inputs)[which]]) for direction in directions]
        pushed = torch.stack([flat([unflat(subject.gradient(t), inputs)[which]]) for t in tangents])
        yield (
            "A transpose is missing: backward applies the Jacobian, and not its transpose.",
            pushed @ grad,
        )
    for before, after in ((False, True), (True, False), (True, True)):
        yield "A matrix in backward is transposed, or should be.", mended(transposed, before, after)
    for i, other in enumerate(inputs):
        if i != which and (other.shape, other.dtype) == (own.shape, own.dtype):
            parts = unflat(subject.gradient(grad), inputs)
            parts[which] = parts[i]
            cause = f"The gradients of {subject.names[which]} and {subject.names[i]} are swapped."
            yield cause, directions @ flat(parts)
