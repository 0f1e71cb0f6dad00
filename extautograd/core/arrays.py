"""Tensors to arrays and back.

Both directions copy. Outside code may write into what it is given and may reuse what it returns,
and autograd notices neither, so shared memory would corrupt gradients silently.
"""

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Complex, Integral, Real
from typing import Any, TypeGuard

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from extautograd.core.torch_private import CANNOT_RECORD, is_recording, is_symbolic_zero

FLOAT64 = np.dtype(np.float64)
_CPU = torch.device("cpu")
_IN_NUMPY: dict[torch.dtype, type[np.inexact]] = {
    torch.float16: np.float16,
    torch.float32: np.float32,
    torch.float64: np.float64,
    torch.complex64: np.complex64,
    torch.complex128: np.complex128,
}


@dataclass(frozen=True)
class Layout:
    """What is remembered of a tensor whose values are not needed."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: "Tensor | Layout") -> "Layout":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device)


def is_variable(value: object) -> TypeGuard[Tensor]:
    """Whether `value` is of a kind that can have a derivative: a real or complex tensor."""
    return isinstance(value, Tensor) and (value.dtype.is_floating_point or value.dtype.is_complex)


def require_tensor(value: object, name: str) -> None:
    """Refuse anything but a tensor."""
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a tensor, not {type(value).__name__}. Convert it with torch.as_tensor."
        )


def plain_number(constant: object) -> complex:
    """`constant` as Python's own int, float or complex, whichever holds it."""
    kinds: Any = (float, float), (Integral, int), (Real, float), (Complex, complex)
    for kind, plain in kinds:
        if isinstance(constant, kind):
            return plain(constant)
    raise TypeError(
        f"constant must be a real or complex number, not {type(constant).__name__}: it gets no "
        "gradient. To multiply two tensors, write x * y."
    )


def working_dtype(dtype: DTypeLike) -> np.dtype:
    """Validate a user's `dtype=`."""
    advice = "dtype must be a real or complex NumPy floating type, such as np.float32"
    try:
        resolved = np.dtype(dtype)
    except TypeError:
        raise TypeError(f"{advice}, not {dtype!r}.") from None
    if resolved.kind not in "fc":
        raise TypeError(f"{advice}, not {resolved}. If fn needs integers, round inside fn.")
    return resolved


def to_array(tensor: Tensor, dtype: np.dtype = FLOAT64) -> np.ndarray:
    """A C-contiguous copy in `dtype`, or in its complex partner. Integers keep their type."""
    if is_recording():  # The result of outside code would be replayed as a constant.
        raise NotImplementedError(CANNOT_RECORD)
    if tensor.dtype not in _IN_NUMPY and is_variable(tensor):  # NumPy has no bfloat16 or complex32.
        tensor = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
    if is_symbolic_zero(tensor):
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=_CPU)
    try:
        view = tensor.numpy(force=True)  # Detaches, moves to the CPU and resolves a conjugate.
    except (RuntimeError, TypeError) as error:
        if torch.compiler.is_exporting():  # Its tensors hold no values.
            raise NotImplementedError(CANNOT_RECORD) from None
        if tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested):
            raise NotImplementedError(
                "Outside code cannot read this tensor. is_grads_batched=True and vectorize=True "
                "make such tensors. Leave them off, or use torch.func.jacrev, jacfwd or vmap."
            ) from error
        raise TypeError(
            f"Outside code needs a dense tensor that holds values, and got layout {tensor.layout} "
            f"on device {tensor.device}. If it is sparse, pass its entries, A.coalesce().values(), "
            "and their indices, and build the SciPy matrix inside. If it is small, use .to_dense()."
        ) from None
    if view.dtype.kind == "c":
        dtype = np.promote_types(dtype, np.complex64)
    return view.astype(dtype if view.dtype.kind in "fc" else view.dtype, order="C")


def as_numbers(value: object, what: str) -> np.ndarray:
    """`value` as a numeric array, not copied. `what` names it in the error."""
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return value
    if isinstance(value, Tensor):
        return to_array(value)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise TypeError(f"{what} has masked entries, which a tensor cannot hold. Use .filled().")
    try:
        array = np.asarray(value)
    except ValueError:  # A ragged list.
        array = np.asarray(None)
    if array.dtype.kind not in "biufc":
        raise TypeError(
            f"{what} is not numeric: got {type(value).__name__} {reprlib.repr(value)}. "
            "Return a number or an array of numbers, or a tuple of those for several."
        )
    return array


def widened(array: np.ndarray) -> np.ndarray:
    """A C-contiguous copy in float64, or in complex128 if `array` is complex."""
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, order="C")


def roundoff(arrays: Iterable[np.ndarray]) -> float:
    """The eps of the coarsest floating array, or of float64 if none is coarser."""
    dtypes = {FLOAT64, *(array.dtype for array in arrays if array.dtype.kind in "fc")}
    return float(max(np.finfo(dtype).eps for dtype in dtypes))


def placement(values: Iterable[object]) -> tuple[torch.dtype, torch.device]:
    """The precision (as a real dtype) and the device of results computed from `values`."""
    precision, device = None, None
    for value in values:
        if not isinstance(value, Tensor):
            continue
        if is_variable(value):
            real = value.dtype.to_real()
            precision = real if precision is None else torch.promote_types(precision, real)
        if value.ndim == 0 and value.is_cpu:  # As in torch, a CPU scalar goes with any device.
            continue
        if device is not None and value.device != device:
            raise ValueError(
                f"The inputs are on two devices, {device} and {value.device}, so the result has "
                "no one place to go. Move them to one device with .to()."
            )
        device = value.device
    return precision or torch.get_default_dtype(), device or _CPU


def wide_placement(values: Iterable[object]) -> tuple[torch.dtype, torch.device]:
    """The same in at least float32, for work that torch itself does not do in half precision."""
    precision, device = placement(values)
    return torch.promote_types(precision, torch.float32), device


def to_tensor(array: np.ndarray, precision: torch.dtype, device: torch.device) -> Tensor:
    """A copy of `array` in the given precision, real or complex as `array` is."""
    dtype = precision
    # bfloat16 has no complex partner, and few operations take float16's.
    if array.dtype.kind == "c":
        dtype = torch.complex128 if precision == torch.float64 else torch.complex64
    if precision in (torch.float32, torch.float64):
        tensor = torch.from_numpy(array.astype(_IN_NUMPY[dtype], order="C"))
    else:
        tensor = torch.from_numpy(widened(array)).to(dtype)
    return tensor if device == _CPU else tensor.to(device)


def to_own_dtype(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy of `array` that keeps its type, as an index must."""
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C")).to(device)


def to_derivative(array: np.ndarray, like: Tensor | Layout) -> Tensor:
    """`array` as a gradient or tangent of `like`. That of a real tensor is the real part."""
    if not like.dtype.is_complex:
        return to_tensor(array.real, like.dtype, like.device)
    return to_tensor(array, like.dtype.to_real(), like.device).to(like.dtype)


def to_mask(array: np.ndarray, like: Tensor) -> Tensor:
    """A copy of a boolean array, with the shape and device of `like`."""
    return torch.from_numpy(np.broadcast_to(array, like.shape).copy()).to(like.device)
