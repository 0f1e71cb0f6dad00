"""Gradients through code that torch cannot see.

A derivative from this library is right, or says that it is an estimate, or is refused with the
cause and the way out. docs/api.md says which names are public; the rest may change.
"""

from extautograd import cpp
from extautograd.compiled.c import compile_c
from extautograd.compiled.differentiate import differentiate_c
from extautograd.compiled.extension import compile_cpp
from extautograd.compiled.pointers import row_pointers
from extautograd.core import released as _released
from extautograd.core import stored as _stored
from extautograd.core.external import external
from extautograd.core.warning import EstimateWarning
from extautograd.eigen.eigsh import eigsh
from extautograd.eigen.matrix_function import matrix_function
from extautograd.estimate.diagnose import diagnose
from extautograd.estimate.finite_difference import finite_difference
from extautograd.estimate.smoothed import smoothed
from extautograd.estimate.surrogate import surrogate
from extautograd.reference.eig import Eig, Eigh, eig, eigh
from extautograd.reference.finite_difference import FiniteDifference
from extautograd.reference.implicit import Implicit, implicit
from extautograd.reference.mul_constant import MulConstant, mul_constant
from extautograd.reference.odeint import odeint
from extautograd.reference.polynomial import Polynomial, polynomial
from extautograd.tools.batch_jacobian import batch_jacobian
from extautograd.tools.check import check
from extautograd.tools.draw_graph import draw_graph
from extautograd.tools.find_breaks import find_breaks

__all__ = [
    "Eig",
    "Eigh",
    "EstimateWarning",
    "FiniteDifference",
    "Implicit",
    "MulConstant",
    "Polynomial",
    "batch_jacobian",
    "check",
    "compile_c",
    "compile_cpp",
    "cpp",
    "diagnose",
    "differentiate_c",
    "draw_graph",
    "eig",
    "eigh",
    "eigsh",
    "external",
    "find_breaks",
    "finite_difference",
    "implicit",
    "matrix_function",
    "mul_constant",
    "odeint",
    "polynomial",
    "row_pointers",
    "smoothed",
    "surrogate",
]

_released.register_modules(globals(), _stored.KINDS, _stored.restore)
