"""The stored format: what a pickle of a wrapper or of a report holds.

A pickle names `restore` and no other code of this library, and holds a dict of plain values and
arrays with the format's version. So classes can move and gain fields. To change what a dict holds,
raise `VERSION` and have `_current` convert the older dicts.
"""

import pkgutil
from collections.abc import Mapping
from contextlib import suppress
from pickle import UnpicklingError
from typing import Any, ClassVar

from extautograd.core import released

VERSION = 3
# Each class that can be stored, by the name that it is stored under.
KINDS: dict[str, type["Stored"]] = {}
_NEWER = "was stored by a newer version of extautograd. Upgrade extautograd to open it."


class Stored:
    """A class that pickles in the stored format: `class Row(Stored, kind="row")`.

    By default the dict is its attributes. A field that is added later needs a default.
    """

    _kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__()
        if kind is not None:
            cls._kind, KINDS[kind] = kind, cls

    def _to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def _from_dict(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)

    def __reduce__(self) -> tuple[Any, ...]:
        # pickle fills the object in a second step, so that its fields may refer back to it.
        return restore, (self._kind,), {"version": VERSION, **self._to_dict()}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._from_dict(_current(self._kind, dict(state)))


def restore(kind: str, module: str = "", name: str = "") -> Any:
    """An empty object for pickle to fill. Users' files name this function, so it must not move.

    `module` and `name` say where the function of a wrapper is. If it was decorated, pickle asks
    the wrapper for that function before it has filled the wrapper.
    """
    if kind not in KINDS:
        raise UnpicklingError(f"This {kind} {_NEWER}")
    empty: Any = KINDS[kind].__new__(KINDS[kind])
    if name:
        empty.__wrapped__ = find(module, name)
    return empty


def find(module: str, name: str) -> Any:
    """The object with this qualified name, or None."""
    with suppress(ImportError, AttributeError, ValueError):
        return pkgutil.resolve_name(f"{module}:{name}")


def _current(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    version = fields.pop("version", 1)
    if version > VERSION:
        raise UnpicklingError(f"This {kind}, in format {version}, {_NEWER}")
    fields = released.from_format_1(kind, fields) if version == 1 else fields
    return released.from_format_2(kind, fields) if version <= 2 else fields
