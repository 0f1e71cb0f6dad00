"""Gradients through code that torch cannot see.

A derivative from this library is right, or says that it is an estimate, or is refused with the
cause and the way out. The names in `__all__` and in `cpp` are public; the rest may change.
"""

from extautograd import cpp
from extautograd.compiled.c import compile_c
from extautograd.compiled.pointers import row_pointers
from extautograd.functions.eig import Eig, Eigh, eig, eigh
from extautograd.functions.external import external
from extautograd.functions.finite_difference import FiniteDifference, finite_difference
from extautograd.functions.mul_constant import MulConstant, mul_constant
from extautograd.functions.polynomial import Polynomial, polynomial

__all__ = [
    "Eig",
    "Eigh",
    "FiniteDifference",
    "MulConstant",
    "Polynomial",
    "compile_c",
    "cpp",
    "eig",
    "eigh",
    "external",
    "finite_difference",
    "mul_constant",
    "polynomial",
    "row_pointers",
]
