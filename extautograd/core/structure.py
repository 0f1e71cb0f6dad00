"""Dicts, lists, tuples and dataclasses as flat lists, since autograd sees only bare tensors.

A wrapper takes the tensors out of a call's arguments, and hands them to its Function side by side.
The user's code gets the containers back, with arrays in the tensors' places. Results go the other
way. torch's pytree functions open the containers, so a class that is registered for `torch.func`
works here too. Dataclasses need no registering.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from extautograd.core.torch_private import pytree

Path = tuple[Any, ...]  # The keys that lead to a leaf. `pytree.keystr` prints them.
Test = Callable[[Any], bool]
_NUMBERS = Tensor, np.ndarray, np.generic, float, int  # The usual leaves, which are quick to tell.


def contents(value: object, within: tuple[int, ...] = ()) -> Iterator[Any]:
    """All that containers hold, however deep, or else `value` itself."""
    for leaf in pytree.tree_iter(value, _is_numbers):
        if _is_numbers(leaf):
            yield from leaf
        elif not _is_dataclass(leaf):
            yield leaf
        elif id(leaf) not in within:  # A child may refer back to its parent.
            yield from contents(list(attributes(leaf).values()), (*within, id(leaf)))


def holds_tensor(value: object) -> bool:
    return isinstance(value, Tensor) or any(isinstance(item, Tensor) for item in contents(value))


def attributes(value: Any) -> dict[str, Any]:
    """An object's attributes, with those in slots and those that `__post_init__` added."""
    names = [field.name for field in fields(value)] if is_dataclass(value) else []
    names += [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    return {n: getattr(value, n) for n in names if not n.startswith("__") and hasattr(value, n)}


def map_leaves(
    f: Callable[[Path, Any], Any],
    value: Any,
    opens: Test = lambda value: True,
    path: Path = (),
    within: tuple[int, ...] = (),
) -> Any:
    """A copy of the containers that `opens` admits, with `f(path, leaf)` for all else."""

    def visit(keys: Path, leaf: Any) -> Any:
        if not (_is_dataclass(leaf) and opens(leaf)) or id(leaf) in within:
            return f((*path, *keys), leaf)
        twin = copy.copy(leaf)  # Not the constructor, whose checks may expect tensors.
        for name, field in attributes(leaf).items():
            below = *path, *keys, pytree.GetAttrKey(name)
            object.__setattr__(twin, name, map_leaves(f, field, opens, below, (*within, id(leaf))))
        return twin

    return pytree.tree_map_with_path(visit, value, is_leaf=lambda item: not opens(item))


def map_tensors(f: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda _, x: f(x) if isinstance(x, Tensor) else x, value, holds_tensor)


def snapshot(value: Any) -> Any:
    """A copy of plain containers and of the arrays in them, which their owner may go on to change.

    Other objects are shared, and so are arrays that cannot be written to.
    """

    def copied(_: Path, leaf: Any) -> Any:
        is_array = isinstance(leaf, np.ndarray) and leaf.flags.writeable
        return copy.copy(leaf) if is_array or type(leaf) in (list, set) else leaf

    return map_leaves(copied, value, lambda item: not _is_numbers(item))


class Form(NamedTuple):
    """A value without its leaves."""

    template: Any  # The value, with each leaf's index in its place.
    paths: list[Path]

    def fill(self, leaves: Sequence[Any]) -> Any:
        if type(self.template) is int:  # The two usual cases are spared the walk.
            return leaves[0]
        if type(self.template) is tuple and all(type(i) is int for i in self.template):
            return tuple(leaves[i] for i in self.template)
        return map_leaves(lambda _, i: leaves[i] if type(i) is int else i, self.template)

    def pick(self, value: Any, index: int) -> Any:
        """What `value` has in the place of a leaf, or None. A dict may stand for a dataclass."""
        like = self.template
        for key in self.paths[index]:
            try:
                if isinstance(key, pytree.GetAttrKey) and isinstance(value, Mapping):
                    value = value[key.name]
                elif isinstance(key, pytree.GetAttrKey) and type(value) in (tuple, list):
                    value = value[like._fields.index(key.name)]
                else:
                    value = key.get(value)
            except (LookupError, AttributeError, TypeError):
                return None
            like = key.get(like)
        return value

    def name(self, index: int) -> str:
        """What a message calls a result: `output 1`, or `output['energy']`."""
        path = self.paths[index]
        plain = len(path) < 2 and type(self.template) in (int, tuple)
        return f"output {index}" if plain else f"output{pytree.keystr(path)}"


BARE = Form(0, [()])


def flatten(value: Any, opens: Test) -> tuple[list[Any], Form]:
    """The leaves of `value`, in order, and what puts them back."""
    found: list[tuple[Path, Any]] = []

    def take(path: Path, leaf: Any) -> int:
        found.append((path, leaf))
        return len(found) - 1

    template = map_leaves(take, value, opens)
    return [leaf for _, leaf in found], Form(template, [path for path, _ in found])


def flatten_result(result: Any) -> tuple[list[Any], Form]:
    """The same for what a function returned, where a list of numbers is one array."""
    if not (isinstance(result, tuple) or _has_names(result)):
        return [result], BARE
    if type(result) is tuple and not any(map(_has_names, result)):  # Spared the walk too.
        indices = tuple(range(len(result)))
        return list(result), Form(indices, [(pytree.SequenceKey(i),) for i in indices])
    if pytree.tree_is_leaf(result) and not _is_dataclass(result):  # As SciPy's result classes.
        result = tuple(result) if isinstance(result, tuple) else dict(result)
    found: dict[str, tuple[Path, Any]] = {}

    def opens(value: Any) -> bool:
        return value is result or _has_names(value)

    def is_label(path: Path, leaf: Any) -> bool:
        """A name or a message beside the numbers, which stays in the template."""
        return isinstance(leaf, str | None) and not isinstance(path[-1], pytree.SequenceKey)

    map_leaves(lambda *pair: found.setdefault(pytree.keystr(pair[0]), pair), result, opens)
    names = [name for name, pair in found.items() if not is_label(*pair)]
    if any(isinstance(key, pytree.MappingKey) for path, _ in found.values() for key in path):
        names.sort()  # Two calls may fill a dict in different orders.
    index = {name: i for i, name in enumerate(names)}
    template = map_leaves(lambda path, leaf: index.get(pytree.keystr(path), leaf), result, opens)
    return [found[name][1] for name in names], Form(template, [found[name][0] for name in names])


def _has_names(value: Any) -> bool:
    """Whether `value` is a dict, a named tuple or a dataclass, or a list of those."""
    if isinstance(value, _NUMBERS):
        return False
    if type(value) in (list, tuple):
        return bool(value) and _has_names(value[0])
    return isinstance(value, Mapping) or _is_dataclass(value) or pytree.is_namedtuple(value)


def _is_numbers(value: Any) -> bool:
    """Whether `value` is a list of numbers, which may be too long to walk item by item."""
    return type(value) is list and set(map(type, value)) <= {int, float}


def _is_dataclass(value: object) -> bool:
    return is_dataclass(value) and not isinstance(value, type)
