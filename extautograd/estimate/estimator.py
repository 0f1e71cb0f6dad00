"""What the estimating wrappers share: their memory, and the way from autograd to a `Problem`.

A backward comes to `EstimatedCall.pull_back`, which lays the call out as a `Problem` and the
incoming gradient as a `Product`. The wrapper's `_multiply` then probes `fn` and fills the product.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from extautograd.core.arrays import is_variable, to_array
from extautograd.core.call import flatten_call
from extautograd.core.derivative import OutsideCall
from extautograd.core.joined import Joined
from extautograd.core.structure import Form
from extautograd.core.torch_private import uncompiled
from extautograd.core.wrapping import ArrayFunction, Wrapper, output_tensors
from extautograd.estimate.arguments import Arguments
from extautograd.estimate.problem import OVERFLOW, Problem
from extautograd.estimate.product import Product
from extautograd.estimate.running import Result
from extautograd.estimate.settings import Settings, each, lengths

LIFETIME = 200  # Steps and widths serve this many derivatives, in case `fn` changes unnoticed.
WARY = 10  # The cause of a doubt is taken to last for this many.


class Estimator(Wrapper):
    """A function on tensors whose Jacobian is estimated, by the `_multiply` of a subclass."""

    _method: ClassVar[str]  # The public function that makes it, for messages.
    _apply: ClassVar[Callable[..., Any]]  # From `function_named`, so that its node has a name.
    _repeats_from_result = True
    _default_seed: ClassVar[int | None] = None

    def __init__(self, fn: ArrayFunction, settings: Mapping[str, Any], **own: Any) -> None:
        """`own` are the keywords that the other wrappers lack."""
        super().__init__(fn)
        self._settings, self._own = Settings.of(settings), own
        seed = self._default_seed if self._settings.seed is None else self._settings.seed
        self._entropy = np.random.SeedSequence(seed).entropy
        self._length = "step" if "step" in own else "width"  # What the probes' distance is called.
        for value in each(own.get(self._length)):
            lengths(value, self._length)
        self.reset()

    @uncompiled
    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        x, form = flatten_call(args, keywords)
        return type(self)._apply(EstimatedCall(self, form), x)

    def reset(self) -> None:
        """Forget what earlier calls have shown."""
        self._memory: Any = None  # Replaced whole and never edited, so that a call can keep one.
        self._draws = 0  # The number of derivatives so far, which seeds the next.
        self._scatter = 0.0  # How much `fn` has been seen to vary between calls at one point.

    @property
    def executor(self) -> Executor | None:
        """Where probes run. A deep copy shares it, and a pickle leaves it behind."""
        return self._settings.executor

    @executor.setter
    def executor(self, executor: Executor | None) -> None:
        self._settings = replace(self._settings, executor=executor)

    def _multiply(self, problem: Problem, product: Product, memory: Any, again: bool) -> Any:
        """Add the Jacobian's terms to `product`, starting from `memory`, and return a new memory.

        A second backward of a call has `again` set. It gets the memory that the first began with,
        or the one that it returned if `_repeats_from_result`, and must give the same result.
        """
        raise NotImplementedError

    def _to_dict(self) -> dict[str, Any]:
        """Remembered steps and widths are a cache, and are not stored."""
        settings = vars(self._settings) | {"executor": None, "dtype": self._settings.dtype.name}
        return {"settings": settings, "entropy": self._entropy, "draws": self._draws, **self._own}

    def _from_dict(self, fields: dict[str, Any]) -> None:
        entropy, draws = fields.pop("entropy"), fields.pop("draws")
        super()._from_dict(fields)
        self._entropy, self._draws = entropy, draws

    def __deepcopy__(self, memo: dict[int, Any]) -> "Estimator":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__reduce__()[2], memo))
        twin.executor, twin._memory = self.executor, self._memory
        return twin


class EstimatedCall(OutsideCall):
    """One call of a wrapper. Under vmap it can have many points, told apart by their digests."""

    stacks = True
    wrapper: Estimator

    def __init__(self, wrapper: Estimator, arguments: Form) -> None:
        super().__init__(wrapper, arguments)
        if wrapper.executor:
            wrapper._let_pickle_find_fn()
        self.settings, self.batch_dims = wrapper._settings, wrapper._settings.batch_dims
        self.label = f"{wrapper._method}({self.name})"
        # What forward found at each point, in full precision, which spares backward a call.
        self.values: dict[bytes, Result] = {}
        # The draw and the memory with which to repeat a derivative, by its point and positions.
        self.repeats: dict[tuple[Any, ...], tuple[int, Any]] = {}

    def evaluate(self, x: Sequence[Any]) -> Any:
        arguments = Arguments(self, x)
        result = self.values[arguments.digest] = arguments.evaluate(self.forward(arguments.cost))
        self.keep_form(result.form)
        return output_tensors(result.outputs, x)

    def value_at(self, arguments: Arguments) -> Result:
        """What forward found. A checkpoint's second forward may have come to another point."""
        if arguments.digest not in self.values:
            self.values[arguments.digest] = arguments.evaluate(self.again(self.fn))
        return self.values[arguments.digest]

    def pull_back(self, needed: Sequence[bool], point: Sequence[Any], *vectors: Any) -> Any:
        return self._derivatives(point, needed, vectors[0], reverse=True)

    def push_forward(self, point: Sequence[Any], *tangents: Any, nested: bool) -> Any:
        # torch gives a constant a tangent of zeros. If all are, they still tell the shapes.
        moving = [t is not None and bool(to_array(t).any()) for t in tangents[0]]
        moving = moving if any(moving) else [t is not None for t in tangents[0]]
        return self._derivatives(point, moving, tangents[0], reverse=False)

    def _derivatives(self, x: Any, chosen: Any, vectors: Any, reverse: bool) -> Any:
        """The gradients of the `chosen` inputs, or the tangents of the outputs."""
        arguments, k = Arguments(self, x), self.batch_dims
        y = output_tensors(self.value_at(arguments).outputs, x)
        inputs, outputs = Joined(x, chosen, k), Joined(y, None, k)
        source, target = (outputs, inputs) if reverse else (inputs, outputs)
        vector = source.flatten(vectors)
        total = np.zeros((*vector.shape[:-1], target.size))
        if vector.size and total.size:
            product = Product(vector.reshape(-1, *vector.shape[-2:]), target.size, reverse)
            self._fill(product, arguments, chosen)
            total = product.total.reshape(total.shape)
        if not np.isfinite(total).all() and np.isfinite(vector).all():
            raise ValueError(OVERFLOW)
        return target.unflatten(total)

    def _fill(self, product: Product, arguments: Arguments, chosen: Sequence[bool]) -> None:
        wrapper, key = self.wrapper, (arguments.digest, *chosen)
        draw, memory = self.repeats.get(key, (wrapper._draws, wrapper._memory))
        problem = Problem(self, arguments, np.flatnonzero(chosen).tolist(), draw)
        with problem.bar, np.errstate(all="ignore"):  # Probes meet NaN and 0 / 0, which are masked.
            memory = memory if memory and memory.form[:3] == problem.form else None
            new = wrapper._multiply(problem, product, memory, key in self.repeats)
        if key not in self.repeats:
            wrapper._draws, wrapper._memory = draw + 1, new
            self.repeats[key] = draw, new if wrapper._repeats_from_result else memory


def problem_at(wrapper: Estimator, args: Any, keywords: Any, all_tensors: bool) -> Problem:
    """A problem outside autograd: in `all_tensors`, or in those that need a gradient if any do."""
    leaves, form = flatten_call(args, keywords)
    floating = [i for i, x in enumerate(leaves) if is_variable(x) and x.numel()]
    call = EstimatedCall(wrapper, form)
    if not floating or not any(y.numel() for y in call.evaluate(leaves)):
        raise TypeError("This needs a floating tensor among fn's arguments, and numbers from fn.")
    positions = [
        i for i, x in enumerate(leaves) if is_variable(x) and (all_tensors or x.requires_grad)
    ]
    return Problem(call, Arguments(call, leaves), positions or floating, 0)
