"""Passing a 2-D array to C as a table of row pointers."""

import ctypes
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike


def row_pointers(dtype: DTypeLike) -> type:
    """A ctypes argument type for `double **` and the like, which takes a 2-D array of `dtype`.

    C sees packed rows whatever the array's strides, and what it writes lands in the array.
    Another dtype is refused, as `numpy.ctypeslib.ndpointer` refuses it.

    >>> from extautograd import compile_c
    >>> corner = compile_c("double corner(double **rows) { return rows[1][0]; }").corner
    >>> corner.argtypes, corner.restype = [row_pointers(np.float64)], ctypes.c_double
    >>> table = np.array([[1.0, 2.0], [3.0, 4.0]])
    >>> corner(table), corner(table.T)
    (3.0, 2.0)
    """
    element = np.dtype(dtype)
    if element.kind not in "biufc" or not element.isnative:
        raise TypeError(f"row_pointers needs a numeric dtype in native byte order, not {element}.")

    class RowPointers:
        @classmethod
        def from_param(cls, array: Any) -> ctypes.Array[ctypes.c_void_p]:
            _validate(array, element)
            return _table(array)

    return RowPointers


def _validate(array: Any, element: np.dtype) -> None:
    if not isinstance(array, np.ndarray):
        raise TypeError(
            f"row pointers need a NumPy array, not {type(array).__name__}. "
            "To call C on tensors, wrap the call with extautograd.external."
        )
    if array.ndim != 2:
        raise TypeError(f"row pointers need a 2-D array, not shape {array.shape}. Reshape it.")
    if array.dtype != element:
        raise TypeError(
            f"C would read these {array.dtype} bytes as {element}. Use .astype(np.{element})."
        )


def _table(array: np.ndarray) -> ctypes.Array[ctypes.c_void_p]:
    packed = np.require(array, requirements=["C_CONTIGUOUS", "ALIGNED", "WRITEABLE"])
    rows, columns = packed.shape
    addresses = packed.ctypes.data + np.arange(rows, dtype=np.uintp) * (columns * packed.itemsize)
    table = (ctypes.c_void_p * rows).from_buffer(addresses)
    table.rows = packed  # Addresses alone keep no memory alive.
    if packed is not array and array.flags.writeable:
        # ctypes drops the table as the call returns, and that is when this runs.
        weakref.finalize(table, _write_back, array, packed, packed.copy())
    return table


def _write_back(array: np.ndarray, packed: np.ndarray, before: np.ndarray) -> None:
    """Only what C changed, or it would undo C's writes through another argument that overlaps."""
    raw = f"V{packed.itemsize}"  # Compared as bytes, since NaN differs from itself.
    np.copyto(array, packed, where=packed.view(raw) != before.view(raw))
