"""Giving every probe and rule of a call what its forward got, besides the tensors.

Arrays and plain containers are copied, since the caller may change them before backward. Random
generators are copied too: forward advances the caller's own, and the others start from the state
that it had. Otherwise each probe would draw other numbers, and a difference would be mostly noise.
"""

import copy
import pickle
import random
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from extautograd.core.arrays import to_argument
from extautograd.core.hidden import finding_breaks, holds_objects, watched
from extautograd.core.structure import contents, map_leaves, snapshot
from extautograd.core.torch_private import inside_backward, may_be_differentiated
from extautograd.core.wrapping import ArrayFunction, Wrapper, refuse_hidden_tensors

_GENERATORS = np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random
# A hash of the generators' states at each recent forward, for a checkpoint to be compared with.
_RECENT_STATES: deque[int] = deque(maxlen=10_000)


class Replay:
    """The keywords and the random generators of one call, as they were when it began."""

    def __init__(self, wrapper: Wrapper, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        refuse_hidden_tensors(args, keywords)
        self.keywords = {name: to_argument(value) for name, value in keywords.items()}
        # The arguments that hold a generator, by keyword or by position. Positions count from
        # the end, since a rule has arguments of its own in front.
        everything = *enumerate(args, -len(args)), *keywords.items()
        objects = {key: arg for key, arg in everything if holds_objects(arg)}
        found = {key: arg for key, arg in objects.items() if is_random(arg)} if objects else {}
        self.random = _copied(snapshot(found)) if found else found
        if found:
            _require_same_draws(found)
        # Watching slows torch down. A closure is the same at every call, and the arguments are not.
        unknown = bool(objects) or not wrapper._watched
        self.watch = unknown and may_be_differentiated() and not finding_breaks.get()
        self.wrapper, self.forward_runs = wrapper, 0

    def forward(self, fn: ArrayFunction, runs: int = 1) -> ArrayFunction:
        """`fn` for the forward pass, which will call it `runs` times."""
        self.forward_runs += runs
        fn = partial(watched, fn) if self.watch else fn
        return partial(_call, fn, self.keywords, {}) if self.keywords else fn

    def end_forward(self) -> None:
        """Forward got the caller's own containers, which it may write to. Rules get copies."""
        self.keywords = snapshot(self.keywords) if self.keywords else self.keywords
        self.wrapper._watched |= self.watch

    def again(self, fn: ArrayFunction) -> ArrayFunction:
        """`fn`, or a rule of it, for use after the forward pass."""
        if self.random and self.forward_runs > 1:
            raise RuntimeError(
                "Several samples drew from one random generator, under vmap or vectorized=False, "
                "so a derivative cannot repeat the draws of each. Pass a tensor of integer seeds, "
                "one for each sample, and make the generator inside the function."
            )
        return (
            partial(_call, fn, self.keywords, self.random) if self.keywords or self.random else fn
        )


def is_random(value: object) -> bool:
    """Whether `value` is a random generator with a state, or a container that holds one."""
    if isinstance(value, torch.Tensor):
        return False
    return any(
        isinstance(item, (*_GENERATORS, torch.Generator))
        and not isinstance(item, random.SystemRandom)
        for item in contents(value)
    )


def _require_same_draws(generators: Mapping[Any, Any]) -> None:
    """A checkpoint repeats a forward during backward, and by then the generators have moved on."""
    states = [
        item.get_state().tolist() if isinstance(item, torch.Generator) else item
        for item in contents(generators)
        if is_random(item)
    ]
    state = hash(pickle.dumps(states))
    if inside_backward() and state not in _RECENT_STATES:
        raise RuntimeError(
            "A checkpoint repeated a call whose random generator has moved on since the first "
            "time, so it would draw other numbers. Pass the checkpoint a seed, and make the "
            "generator inside it."
        )
    _RECENT_STATES.append(state)


def _copied(generators: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """The containers with copies of their generators. One that was passed twice is still one."""
    found = {id(item): item for item in contents(generators) if is_random(item)}
    # torch's own cannot be deep-copied under torch.func, so their copies are supplied.
    own = {key: g.clone_state() for key, g in found.items() if isinstance(g, torch.Generator)}
    copies = copy.deepcopy(found, own)
    return map_leaves(lambda _, item: copies.get(id(item), item), generators, is_random)


def _call(
    fn: ArrayFunction, keywords: Mapping[str, Any], generators: Mapping[Any, Any], /, *args: Any
) -> Any:
    fresh = _copied(generators) if generators else generators
    positional = [fresh.get(i - len(args), arg) for i, arg in enumerate(args)]
    return fn(*positional, **{k: fresh.get(k, to_argument(v)) for k, v in keywords.items()})
