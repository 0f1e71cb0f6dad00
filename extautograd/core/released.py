"""Reading pickles of the formats that earlier releases wrote.

Format 1 names classes and functions by modules that have since moved, and `register_modules` makes
those names importable. A class that users held stands for its successor, whose `__setstate__`
converts the old attributes. A class that was only a part of one stands for a holder of its fields.
"""

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

# The public names of each old module.
_PUBLIC = {
    "functions.eig": "Eig Eigh eig eigh",
    "functions.eigsh": "eigsh",
    "functions.external": "external",
    "functions.finite_difference": "FiniteDifference finite_difference",
    "functions.matrix_function": "matrix_function",
    "functions.mul_constant": "MulConstant mul_constant",
    "functions.polynomial": "Polynomial polynomial",
    "functions.probing.estimator": "EstimateWarning",
    "blackbox.diagnose": "diagnose",
    "blackbox.smoothed": "smoothed",
    "blackbox.surrogate": "surrogate",
}
# The kind that each old class is now stored as.
_KINDS = {
    "functions.external.ExternalWrapper": "external",
    "functions.finite_difference.Differenced": "finite_difference",
    "functions.probing.estimate.Estimate": "estimate",
    "blackbox.diagnose.Diagnosis": "diagnosis",
    "blackbox.fitting.Fitted": "fitted surrogate",
    "blackbox.smoothed.Smoothed": "smoothed",
    "blackbox.surrogate.Modelled": "modelled surrogate",
}
# The fields of each old named tuple.
_TUPLES = {
    "functions.probing.columns.Memory": "form records age",
    "blackbox.fitting.Memory": "draws width probes model miss",
    "blackbox.smoothed.Memory": "draws width chosen_at",
    "blackbox.widths.Width": "form scale width",
    "numerics.stand_in.Probes": "middle offset change context",
    "numerics.stand_in.StandIn": "weights centres radius",
}
_DATACLASSES = "functions.probing.settings.BlackBox", "functions.routine.Routine"
# The attributes of a wrapper that are now arguments of its constructor.
_ARGUMENTS = {"_step": "step", "_width": "width", "_count": "directions", "_model": "model"}


class _Holder:
    """An old dataclass, or with `fields` an old named tuple."""

    fields = ""

    def __new__(cls, *values: Any) -> Any:
        if cls.fields:
            return dict(zip(cls.fields.split(), values, strict=True))
        return super().__new__(cls)


def register_modules(
    public: Mapping[str, Any], kinds: Mapping[str, Any], restore: Callable[..., Any]
) -> None:
    """Put the old modules where pickle looks for them."""
    names = {f"{m}.{name}": public[name] for m, own in _PUBLIC.items() for name in own.split()}
    names |= {path: kinds[kind] for path, kind in _KINDS.items()}
    names |= {path: type("Old", (_Holder,), {"fields": own}) for path, own in _TUPLES.items()}
    names |= dict.fromkeys(_DATACLASSES, _Holder)
    names["functions.wrapping._blank"] = lambda cls, *place: restore(cls._kind, *place)
    for path, value in names.items():
        *parts, name = path.split(".")
        for depth in range(1, len(parts) + 1):
            module = ".".join(["extautograd", *parts[:depth]])
            sys.modules.setdefault(module, ModuleType(module))
        setattr(sys.modules[module], name, value)


def from_format_1(kind: str, old: dict[str, Any]) -> dict[str, Any]:
    """The attributes that format 1 stored, as the dict of format 2."""
    if "_fn" not in old:  # A report, whose attributes have not changed.
        return old
    fields = {name: old[attribute] for attribute, name in _ARGUMENTS.items() if attribute in old}
    fields["fn"] = old["_fn"]
    fields["attributes"] = {k: v for k, v in old.items() if not k.startswith("_")}
    if kind == "external":
        fields |= {name: getattr(old["_routine"], name) for name in ("vjp", "jvp", "dtype")}
    if "_box" in old:
        settings = {name: value for name, value in vars(old["_box"]).items() if name != "fn"}
        fields |= {"settings": settings, "entropy": old["_seed"], "memory": old["_memory"]}
    return fields


def from_format_2(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Format 2 stored a wrapper's whole memory. Its steps and widths are a cache, and go."""
    if "memory" not in fields:
        return fields
    memory = fields.pop("memory") or {}
    fields["draws"] = memory.get("draws", 0)
    if kind == "fitted surrogate":
        fields["fit"] = memory and (
            (*memory["width"]["form"], memory["probes"]["context"].shape[1]),
            memory.get("unit", memory["width"]["width"]),  # Format 1 had one for both.
            tuple(memory["probes"].values()),
            tuple(memory["model"].values()),
            memory["miss"],
            memory.get("miss_by_sample", 0.0),
        )
    return fields
