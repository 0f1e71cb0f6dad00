"""What keeps finite differences from judging a derivative."""

import torch

from extautograd.tools.checking.comparison import Comparison, noise, sizes
from extautograd.tools.checking.ladder import WIDEST
from extautograd.tools.checking.subject import Subject
from extautograd.tools.independence import round_off

# Stairs narrower than this share of x are round-off, which the error bars allow for.
STAIR = 1e-4
QUANTISED = (
    "The output is quantised, or flat, here: small steps leave it unchanged, so they cannot "
    "measure a slope. Check the function before it rounds, or at another point."
)


def before_comparing(subject: Subject) -> str | None:
    if not len(subject.y):
        return "The function returns no floating values, and integers have no derivative."
    for values, name in ((subject.x, subject.input_name), (subject.y, subject.output_name)):
        if not values.isfinite().all():
            i = int(values.isfinite().int().argmin())
            what = "NaN" if values[i].isnan() else "infinite"
            return f"{name(i)} is {what}. Check at another point."
    allowed = round_off(subject.eps) * subject.y.abs().max()
    for _ in range(3):  # A small dropout layer can draw the same mask twice.
        again = subject.value(subject.x)
        if again.shape != subject.y.shape or not ((again - subject.y).abs() <= allowed).all():
            return (
                "The output is random: two calls on the same input differ. Seed the function on "
                "every call, or put the module in eval mode."
            )
    return None


def quantised(subject: Subject, comparison: Comparison) -> bool:
    """Whether no output answers a small step, or many answer only a large one, on both sides."""
    direction = noise(len(subject.x), seed=3) * sizes(subject)

    def moved(step: float) -> torch.Tensor:
        try:
            return subject.value(subject.x + step * direction) != subject.y
        except Exception:
            return torch.ones_like(subject.y, dtype=torch.bool)

    small = max(STAIR, 16 * subject.eps)
    near = moved(small) | moved(-small)
    stairs = ~near & moved(WIDEST) & moved(-WIDEST)
    if not near.any():  # Unless x is tiny, and a wider step has borne the claim out.
        return not any((each.confirmed & (each.claim != 0)).any() for each in comparison.ladders)
    return bool(stairs.sum() > near.sum())


def only_for_symmetric(subject: Subject) -> str | None:
    """Cholesky and its kin read one triangle, and define their gradient for symmetric changes."""
    inputs = subject.inputs
    square = [x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1 for x in inputs]
    symmetric = [s and torch.allclose(x, x.mH, atol=0) for s, x in zip(square, inputs, strict=True)]
    if not any(symmetric):
        return None

    def symmetrised(*tensors: torch.Tensor) -> list[torch.Tensor]:
        pairs = zip(symmetric, tensors, strict=True)
        return subject.call(*((x + x.mH) / 2 if s else x for s, x in pairs))

    if Comparison(Subject(symmetrised, inputs, range(len(inputs)))).doubted:
        return None
    return (
        f"{subject.names[symmetric.index(True)]} is symmetric, and the gradient holds only for "
        "changes that keep it so. If that is meant, check a function that first takes "
        "(a + a.mH) / 2. If not, check on a general matrix."
    )


def after_comparing(comparison: Comparison) -> str:
    ladder = comparison.doubted[0]
    doubted, subject = ~ladder.confirmed, comparison.subject
    one = ladder.direction.count_nonzero() == 1
    where = subject.input_name(int(ladder.direction.abs().argmax())) if one else "the input"
    if (ladder.best.kink & doubted).any():
        return (
            f"There is a kink at {where}: the slopes on its two sides differ, so there is no one "
            "derivative. Check at a point beside it."
        )
    if (ladder.stepped & doubted).any():
        return (
            f"Part of the output is quantised: along {where}, backward agrees with large steps and "
            "not with small ones. Check the function before it rounds."
        )
    if not ladder.best.error[doubted].isfinite().all():
        return f"The function fails on one side of {where}. Check at a point inside its domain."
    return (
        f"No step along {where} gives a steady slope: the output is noisy or quantised, or it has "
        "a jump or a kink nearby. Check in float64, or at another point."
    )
