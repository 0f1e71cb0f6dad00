"""Finding the lines at which a tensor leaves the graph.

`watcher.py` notes the cuts while fn runs. It cannot see them all, so the recorded graph is then
searched for each tensor that needs a gradient, and one that is missing is reported too.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from extautograd.core.arrays import is_variable
from extautograd.core.call import name_of_position
from extautograd.core.stored import Stored
from extautograd.tools.graph import node_of, nodes, tensors_in
from extautograd.tools.state import ignoring_warnings, module_of, require_function, undisturbed
from extautograd.tools.watcher import Break, Watcher, watching


class Breaks(Stored, list[Break], kind="breaks"):
    """The breaks, in the order met. `unreached` names the inputs that get no gradient."""

    def __init__(self, found: Sequence[Break], unreached: Sequence[str]) -> None:
        super().__init__(found)
        self.unreached = list(unreached)

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), iter(self)  # pickle appends these.

    def __repr__(self) -> str:
        lines = [str(found) for found in self] or ["No tensor left the graph."]
        if self.unreached:
            lines.append(f"The output does not reach: {', '.join(self.unreached)}")
        return "\n".join(lines)


def find_breaks(fn: Callable[..., Any], *args: Any) -> Breaks:
    """Run `fn(*args)` once, and list each place where a tensor left the graph.

    Each has `.filename`, `.lineno`, `.source`, `.operation` and `.remedy`. Reading a shape,
    comparing, printing, and work inside a Function are not cuts. A cut that you meant is listed.
    `.unreached` names the arguments and a module's parameters that get no gradient, and if there
    are any, the list is not empty. If `fn` is no module and no argument requires a gradient, all
    floating ones are followed.

    >>> import torch
    >>> (found,) = find_breaks(lambda x: x.sum() * x[0].item(), torch.ones(2, requires_grad=True))
    >>> found.operation
    'item'
    """
    require_function(fn)
    module = module_of(fn)
    follow_all = module is None and not any(tensor.requires_grad for tensor in tensors_in(args))
    # torch advises detach() at some cuts, which is the opposite of the remedy.
    with undisturbed(fn), ignoring_warnings(r"(?s).*detach\(\)"):
        copies = [_own_copy(arg, follow_all) for arg in args]
        forward = getattr(fn, "forward", fn)
        inputs = [
            (name_of_position(forward, i), x)
            for i, arg in enumerate(copies)
            for x in tensors_in(arg)
        ]
        # Taken before the call, which may work in place and so give a tensor a new node.
        wanted = [(name, node_of(x)) for name, x in inputs if x.requires_grad]
        watcher = Watcher(sys._getframe())
        with watching(watcher):
            result = fn(*copies)
        outputs = tensors_in([result, getattr(result, "__dict__", None)])
        reached = set(nodes([*outputs, *watcher.roots]))
    parameters = module.named_parameters() if module else ()  # A lazy module has them only now.
    wanted += [(name, node_of(p)) for name, p in parameters if p.requires_grad and not is_lazy(p)]
    unreached = [name for name, node in wanted if node not in reached]
    if follow_all and len(unreached) < len(wanted):  # The others may be masks or labels.
        unreached = []
    found = list(dict.fromkeys(watcher.found.values()))
    if unreached and not found:
        found = [Break.at(watcher.caller, "unreached")]
    return Breaks(found, list(dict.fromkeys(unreached)))


def _own_copy(arg: Any, follow: bool) -> Any:
    """A copy of a tensor, which requires a gradient if the tensor does or if `follow` is true."""
    if follow and type(arg) is dict and tensors_in(arg):
        return {key: _own_copy(item, follow) for key, item in arg.items()}
    if follow and type(arg) in (list, tuple) and tensors_in(arg):
        return type(arg)(_own_copy(item, follow) for item in arg)
    if not isinstance(arg, Tensor):
        return arg
    wanted = is_variable(arg) and (follow or arg.requires_grad)
    return arg.detach().clone().requires_grad_(wanted).clone()  # Not a leaf: fn may work in place.
