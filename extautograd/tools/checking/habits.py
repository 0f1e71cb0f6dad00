"""Mistakes in how a Function treats memory. Its formula may be right, and gradcheck may pass it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from extautograd.tools.checking.comparison import noise
from extautograd.tools.checking.subject import Run, Subject, element, flat, packed
from extautograd.tools.graph import is_custom, nodes, tensors_in


def mistakes(subject: Subject) -> Iterator[str]:
    grad = noise(len(subject.y), seed=4)
    run = subject.record()
    yield from _changed_inputs(subject, run, "forward")
    usual = run.backward(grad)
    yield from _changed_inputs(subject, run, "backward")
    for name, old, new in run.overwrote:
        i = int((old != new).int().argmax())
        yield (
            f"{name} writes into the incoming gradient in place, which other nodes may share: its "
            f"element {i} should stay {old[i]:.4g}, and is {new[i]:.4g}. Make a new tensor."
        )
    for layout in (_spaced, _transposed):
        try:
            got = subject.record().backward(grad, layout)
        except RuntimeError as error:
            if "view" not in str(error) and "contiguous" not in str(error):
                raise
            yield f"backward assumes a contiguous incoming gradient, and raises on others: {error}"
            continue
        if found := _difference(subject, usual, got):
            yield (
                "backward assumes a contiguous incoming gradient, but sum and cat send other "
                f"strides. With those, {found} Call .contiguous() on it."
            )
    yield from _strided_inputs(subject)
    yield from _shared_between_calls(subject, grad, usual)


def leak(subject: Subject) -> str:
    """A remark if a Function keeps its own output as an attribute."""
    for node in filter(is_custom, nodes(subject.record().outputs)):
        for name, value in getattr(node, "__dict__", {}).items():
            if any(tensor.grad_fn is node for tensor in tensors_in(value)):
                return (
                    f"But ctx.{name} keeps the output alive until gc runs. Use save_for_backward."
                )
    return ""


def _changed_inputs(subject: Subject, run: Run, when: str) -> Iterator[str]:
    for name, old, fed, history in zip(
        subject.names, subject.inputs, run.fed, run.histories, strict=True
    ):
        before, after = flat([old]), flat([fed])
        if fed.grad_fn is history and not torch.equal(before, after):  # Else autograd was told.
            i = int((before != after).int().argmax())
            yield (
                f"{when} writes into its input in place: {element(i, [old], [name])} should stay "
                f"{before[i]:.4g}, and is {after[i]:.4g}. Work on a copy."
            )


def _strided_inputs(subject: Subject) -> Iterator[str]:
    try:
        got = flat(subject.record(layout=_spaced).outputs)
    except Exception:  # Refusing such an input is no silent fault.
        return
    if (i := _worst(subject, subject.y, got)) is not None:
        yield (
            f"forward assumes a contiguous input. With other strides, {subject.output_name(i)} "
            f"should be {subject.y[i]:.4g}, and is {got[i]:.4g}. Call .contiguous() on it."
        )


def _shared_between_calls(subject: Subject, grad: Tensor, usual: Tensor) -> Iterator[str]:
    run = subject.record()
    try:
        subject.record(subject.x * 0.9)
    except Exception:
        return
    if (i := _worst(subject, subject.y, now := flat(run.outputs))) is not None:
        yield (
            f"forward reuses its output buffer: after a second call, the first's "
            f"{subject.output_name(i)} should stay {subject.y[i]:.4g}, and is {now[i]:.4g}. "
            "Return a copy."
        )
    elif found := _difference(subject, usual, run.backward(grad)):
        yield f"backward reads state that a later forward overwrites: {found} Keep it in ctx."


def _difference(subject: Subject, want: Tensor, got: Tensor) -> str | None:
    if (i := _worst(subject, want, got)) is None:
        return None
    return f"the gradient of {subject.input_name(i)} should be {want[i]:.4g}, and is {got[i]:.4g}."


def _worst(subject: Subject, want: Tensor, got: Tensor) -> int | None:
    """The entry that differs most, if by more than another order of summing would explain."""
    if not want.isfinite().all():
        return None
    misses = (got - want).abs().nan_to_num(torch.inf)
    allowed = max(1e-4, subject.eps**0.5) * want.abs().max().item()
    # A result that is round-off altogether, such as a softmax's sum's gradient, proves nothing.
    return int(misses.argmax()) if misses.max() > max(allowed, _dust(subject, want)) else None


def _dust(subject: Subject, want: Tensor) -> float:
    scale = subject.y.abs().max() / (1 if want is subject.y else subject.x.abs().max().clamp(min=1))
    return 100 * subject.eps * scale.item()


def _spaced(tensor: Tensor) -> Tensor:
    """Every other element of a larger block, so that code which ignores strides stays inside it."""
    return torch.stack([tensor, torch.full_like(tensor, 7)], -1)[..., 0]


def _transposed(tensor: Tensor) -> Tensor:
    order = tuple(reversed(range(tensor.ndim)))
    return packed(tensor.permute(order)).permute(order)
