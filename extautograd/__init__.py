"""Gradients through code that torch cannot see.

A derivative from this library is right, or says that it is an estimate, or is refused with the
cause and the way out. The names in `__all__` and in `cpp` are public; the rest may change.
"""

from extautograd import cpp
from extautograd.blackbox.diagnose import diagnose
from extautograd.blackbox.smoothed import smoothed
from extautograd.blackbox.surrogate import surrogate
from extautograd.compiled.c import compile_c
from extautograd.compiled.extension import compile_cpp
from extautograd.compiled.pointers import row_pointers
from extautograd.functions.eig import Eig, Eigh, eig, eigh
from extautograd.functions.eigsh import eigsh
from extautograd.functions.external import external
from extautograd.functions.finite_difference import FiniteDifference, finite_difference
from extautograd.functions.matrix_function import matrix_function
from extautograd.functions.mul_constant import MulConstant, mul_constant
from extautograd.functions.polynomial import Polynomial, polynomial
from extautograd.functions.probing.estimator import EstimateWarning
from extautograd.tools.batch_jacobian import batch_jacobian
from extautograd.tools.check import check
from extautograd.tools.draw_graph import draw_graph
from extautograd.tools.find_breaks import find_breaks

__all__ = [
    "Eig",
    "Eigh",
    "EstimateWarning",
    "FiniteDifference",
    "MulConstant",
    "Polynomial",
    "batch_jacobian",
    "check",
    "compile_c",
    "compile_cpp",
    "cpp",
    "diagnose",
    "draw_graph",
    "eig",
    "eigh",
    "eigsh",
    "external",
    "find_breaks",
    "finite_difference",
    "matrix_function",
    "mul_constant",
    "polynomial",
    "row_pointers",
    "smoothed",
    "surrogate",
]
