"""The C++ counterparts of the Functions, compiled against the installed torch on first use.

They support reverse mode to any order. torch gives C++ Functions neither forward mode nor
`torch.func`, and raises if either is tried: use the Python Function of the same name there.
"""

from functools import cache
from types import ModuleType

from torch import Tensor

from extautograd.boundary import plain_number, require_tensor
from extautograd.compiled.extension import load_extension
from extautograd.resources import NATIVE

__all__ = ["mul_constant"]


@cache
def _bindings() -> ModuleType:
    return load_extension(NATIVE / "bindings.cpp", flags=[f"-I{NATIVE / 'include'}"])


def mul_constant(x: Tensor, constant: complex) -> Tensor:
    """`x * constant`, for a real or complex number, as a `torch::autograd::Function`.

    >>> import torch
    >>> x = torch.ones(2, requires_grad=True)
    >>> mul_constant(x, 5.5).sum().backward()
    >>> x.grad
    tensor([5.5000, 5.5000])
    """
    require_tensor(x, "x")
    constant = plain_number(constant)
    return _bindings().mul_constant(x, constant)
