"""Testing a derivative, and naming what is wrong with it.

The parts are in `checking/`. `flat_function` turns fn into a map between vectors, and
`memory_faults` tests how it treats its tensors. `differences` sets backward beside finite
differences, `verdict` says whether they decide anything, and `causes` names the mistake. `modes`
fills the other rows of the `report`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from extautograd.tools.checking import causes, memory_faults, modes, verdict
from extautograd.tools.checking.differences import Comparison
from extautograd.tools.checking.flat_function import FlatFunction, flatten_function
from extautograd.tools.checking.report import CANNOT_JUDGE, RIGHT, WRONG, Report, Row
from extautograd.tools.state import ignoring_warnings, parameters_of, undisturbed

_SEE_ABOVE = Row(CANNOT_JUDGE, "See above.")
_UNTESTED = "For the inputs. To test parameters, pass them in by torch.func.functional_call."


def check(fn: Callable[..., Any], *inputs: Any, order: int = 1) -> Report:
    """Test the derivatives of `fn` at `inputs` against finite differences, and name the mistake.

    The tensors that require a gradient are tested, or all floating ones if none does. They may be
    in dicts, lists, tuples or dataclasses. The report has a row each for first derivatives, second
    derivatives, forward mode and vmap, and one for checkpointing if that fails. `.ok` is true if
    the derivatives up to `order` were seen to be right. `.assert_ok()` raises instead.

    >>> import torch
    >>> check(torch.sin, torch.ones(3)).ok
    True
    >>> print(check(lambda x: x * x.detach(), torch.tensor(3.0)).first.verdict)
    wrong
    """
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, not {order!r}.")
    # The steps go to points that the user did not choose, so fn's warnings there would mislead.
    with undisturbed(fn), ignoring_warnings(), np.errstate(all="ignore"):
        function = flatten_function(fn, inputs)
        if reason := verdict.unmeasurable(function):
            return Report(Row(CANNOT_JUDGE, reason), _SEE_ABOVE, _SEE_ABOVE, _SEE_ABOVE, order)
        tests = _first_derivatives, modes.second_derivatives, modes.forward_mode, modes.vmap
        first, second, forward, vmap = (_attempt(test, function) for test in tests)
        checkpoint = modes.checkpointing(function)
    if first.verdict == CANNOT_JUDGE:
        second, forward = (row if row.error else _SEE_ABOVE for row in (second, forward))
    elif first.verdict == WRONG and not second.error:
        second = Row(WRONG, "They rest on the first derivatives.")
    elif first.verdict == RIGHT and parameters_of(fn):
        first = Row(RIGHT, f"{_UNTESTED} {first.detail}".strip())
    return Report(first, second, forward, vmap, order, checkpoint)


def _first_derivatives(function: FlatFunction) -> Row:
    if mistake := memory_faults.first_found(function, *memory_faults.TESTS):
        return Row(WRONG, mistake)
    row = verdict.judge_backward(Comparison(function), causes.explain)
    if row.verdict != RIGHT:
        return row
    if mistake := memory_faults.first_found(function, memory_faults.not_proportional):
        return Row(WRONG, mistake)
    return Row(RIGHT, memory_faults.leak(function))


def _attempt(test: Callable[[FlatFunction], Row], function: FlatFunction) -> Row:
    try:
        return test(function)
    except Exception as error:
        return Row.raised(error)
