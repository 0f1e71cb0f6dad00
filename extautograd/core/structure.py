"""The one walker of containers: dicts, lists, tuples and dataclasses, to flat lists and back.

autograd sees only bare tensors. So a wrapper takes them out of a call's arguments, and the user's
code gets the containers back with arrays in their places. Results go the other way. A class that
is registered as a pytree for `torch.func` is a container here too.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from extautograd.core.torch_private import pytree, pytree_node

Path = tuple[Any, ...]  # The keys that lead to a leaf. `pytree.keystr` prints them.
Test = Callable[[Any], bool]


def map_leaves(
    f: Callable[[Path, Any], Any],
    value: Any,
    opens: Test = lambda value: True,
    path: Path = (),
    within: tuple[int, ...] = (),
) -> Any:
    """A copy of the containers that `opens` admits, with `f(path, leaf)` for all else."""
    # A child may refer back to its parent, which is then `within`.
    if not is_container(value) or id(value) in within or not opens(value):
        return f(path, value)
    within = *within, id(value)
    if node := pytree_node(value):
        pairs, context = node.flatten_with_keys_fn(value)
        parts = [map_leaves(f, part, opens, (*path, key), within) for key, part in pairs]
        return node.unflatten_fn(parts, context)
    twin = copy.copy(value)  # Not the dataclass's constructor, whose checks may expect tensors.
    for name, part in attributes(value).items():
        below = *path, pytree.GetAttrKey(name)
        object.__setattr__(twin, name, map_leaves(f, part, opens, below, within))
    return twin


def is_container(value: object) -> bool:
    """A list of numbers is not one. It stands for an array, and may be too long to walk."""
    if type(value) is list:
        return not set(map(type, value)) <= {int, float}
    return bool(pytree_node(value)) or hasattr(type(value), "__dataclass_fields__")


def attributes(value: Any) -> dict[str, Any]:
    """An object's attributes, with those in slots and those that `__post_init__` added."""
    names = [field.name for field in fields(value)] if is_dataclass(value) else []
    names += [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    return {n: getattr(value, n) for n in names if not n.startswith("__") and hasattr(value, n)}


def contents(value: object) -> list[Any]:
    """All that containers hold, however deep, or else `value` itself."""
    found: list[Any] = []
    map_leaves(lambda _, leaf: found.append(leaf), value)
    return found


def holds_tensor(value: object) -> bool:
    return any(isinstance(item, Tensor) for item in contents(value))


def map_tensors(f: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda _, x: f(x) if isinstance(x, Tensor) else x, value, holds_tensor)


class Form(NamedTuple):
    """A value from which some leaves were taken. The others are its constants."""

    template: Any  # The containers, with None in the place of each leaf.
    paths: list[Path]  # Of the leaves that were taken.
    constants: Mapping[Path, Any] = {}

    def fill(self, taken: Sequence[Any]) -> Any:
        """The value, with these in the places of the leaves, and with copies of its own arrays."""
        if self.template is None:
            return taken[0]
        leaves = {
            k: c.copy() if isinstance(c, np.ndarray) else c for k, c in self.constants.items()
        }
        leaves.update(zip(self.paths, taken, strict=False))
        return map_leaves(lambda path, _: leaves[path], self.template)

    def pick(self, value: Any, index: int) -> Any:
        """What `value` has in the place of a leaf, or None. A dict may stand for a dataclass."""
        like = self.template
        try:
            for key in self.paths[index]:
                if isinstance(key, pytree.GetAttrKey) and type(value) in (tuple, list):
                    value = dict(zip(like._fields, value, strict=False))
                by_name = isinstance(key, pytree.GetAttrKey) and isinstance(value, Mapping)
                value, like = value[key.name] if by_name else key.get(value), key.get(like)
        except (LookupError, AttributeError, TypeError):
            return None
        return value

    def name(self, index: int) -> str:
        """What a message calls a result: `output 1`, or `output['energy']`."""
        path = self.paths[index]
        plain = not path or (len(path) == 1 and type(self.template) is tuple)
        return f"output {index}" if plain else f"output{pytree.keystr(path)}"


BARE = Form(None, [()])  # One leaf, in no container.


def flatten(value: Any, opens: Test, takes: Test = lambda leaf: True) -> tuple[list[Any], Form]:
    """The leaves of `value` that `takes` admits, and what puts them back."""
    leaves: dict[Path, Any] = {}
    template = map_leaves(leaves.__setitem__, value, opens)
    paths = [path for path, leaf in leaves.items() if takes(leaf)]
    return [leaves.pop(path) for path in paths], Form(template, paths, leaves)


def flatten_result(
    result: Any, takes: Test = lambda leaf: not isinstance(leaf, str | None)
) -> tuple[list[Any], Form]:
    """The same for what a function returned. By default, its names and messages stay behind."""
    if not (isinstance(result, tuple) or _has_names(result)):
        return [result], BARE
    if not is_container(result):  # As SciPy's result classes.
        result = tuple(result) if isinstance(result, tuple) else dict(result)
    leaves, form = flatten(result, lambda value: value is result or _has_names(value), takes)
    if any(isinstance(key, pytree.MappingKey) for path in form.paths for key in path):
        # Two calls may fill a dict in different orders.
        order = sorted(range(len(leaves)), key=lambda i: pytree.keystr(form.paths[i]))
        return [leaves[i] for i in order], form._replace(paths=[form.paths[i] for i in order])
    return leaves, form


def _has_names(value: Any) -> bool:
    """Whether `value` is a dict, a named tuple or a dataclass, or a list of those."""
    if type(value) in (list, tuple):
        return bool(value) and _has_names(value[0])
    return isinstance(value, Mapping) or is_container(value)
