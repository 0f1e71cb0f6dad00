"""The keywords that the estimating wrappers share, and their checks."""

import inspect
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from extautograd.core.arrays import FLOAT64, as_numbers, working_dtype

Public = TypeVar("Public", bound=Callable[..., Any])


@dataclass(frozen=True)
class Settings:
    """What the user has said about calling `fn`."""

    bounds: Any = None
    batch_dims: int = 0
    vectorized: bool = True
    dtype: np.dtype = FLOAT64
    executor: Executor | None = None
    in_flight: int = 64
    max_calls: int = 100_000
    progress: bool = True
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, least in {"batch_dims": 0, "in_flight": 1, "max_calls": 1, "seed": 0}.items():
            if name != "seed" or self.seed is not None:
                require_count(getattr(self, name), name, least)
        if self.executor is not None and not isinstance(self.executor, Executor):
            raise TypeError(
                f"executor must be a concurrent.futures.Executor, not {self.executor!r}. "
                "For a Dask client, pass client.get_executor()."
            )
        for bounds in each(self.bounds):
            limits(bounds)

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Settings":
        names = [field.name for field in fields(cls)]
        for name in keywords.keys() - names:
            raise TypeError(f"There is no keyword {name}=. The shared ones are {', '.join(names)}.")
        return cls(**{**keywords, "dtype": working_dtype(keywords.get("dtype", FLOAT64))})


def lists_shared_keywords(function: Public) -> Public:
    """Make `help` and an editor show the keywords that `**settings` stands for."""
    signature, kind = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
    *own, rest = signature.parameters.values()
    shared = [inspect.Parameter(f.name, kind, default=f.default) for f in fields(Settings)]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *shared, rest])
    return function


def each(setting: Any) -> list[Any]:
    """The values of a setting that may be a dict by position."""
    return list(setting.values()) if isinstance(setting, Mapping) else [setting]


def require_count(value: Any, name: str, least: int = 1) -> None:
    if not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be an integer from {least} up, not {value!r}.")


def lengths(value: Any, name: str) -> np.ndarray:
    """A step or a width that a user gave, with NaN for None."""
    array = _real(math.nan if value is None else value, name)
    if value is not None and not np.all((array > 0) & np.isfinite(array)):
        raise ValueError(f"{name} must be positive and finite, or None to choose one: {value!r}.")
    return array


def limits(bounds: Any) -> tuple[np.ndarray, np.ndarray]:
    """The `(low, high)` that a user gave, with infinity for None."""
    pair = (None, None) if bounds is None else bounds
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"bounds must be (low, high) or a dict of those, not {bounds!r}.")
    low = _real(-math.inf if pair[0] is None else pair[0], "A bound")
    high = _real(math.inf if pair[1] is None else pair[1], "A bound")
    if not np.all(low <= high):
        raise ValueError(f"bounds must be (low, high) with low <= high, not {bounds!r}.")
    return low, high


def _real(value: Any, name: str) -> np.ndarray:
    try:
        return as_numbers(value, name).astype(float, casting="same_kind")
    except TypeError:
        raise TypeError(f"{name} must be a real number or an array, not {value!r}.") from None
