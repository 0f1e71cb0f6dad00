"""Finding the lines at which a tensor leaves the graph.

`watcher.py` notes the cuts while fn runs. It cannot see them all, so the recorded graph is then
searched for each tensor that needs a gradient, and one that is missing is reported too.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from extautograd.core.arrays import is_variable
from extautograd.core.call import argument_names, bind, flatten_call
from extautograd.core.stored import Stored
from extautograd.tools.cuts import Break
from extautograd.tools.graph import node_of, nodes, tensors_in
from extautograd.tools.source import Site
from extautograd.tools.state import ignoring_warnings, module_of, parameters_of, undisturbed
from extautograd.tools.watcher import Watcher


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
    comparing, printing, and work inside a Function are not cuts. A cut that you meant is listed,
    and so is code that cannot be seen into, if it records nothing.
    `.unreached` names the arguments and a module's parameters that get no gradient, and if there
    are any, the list is not empty. If `fn` is no module and no argument requires a gradient, all
    floating ones are followed.

    >>> import torch
    >>> (found,) = find_breaks(lambda x: x.sum() * x[0].item(), torch.ones(2, requires_grad=True))
    >>> found.operation
    'item'
    """
    tensors, form = flatten_call(args, {})
    follow_all = module_of(fn) is None and not any(x.requires_grad for x in tensors_in(args))
    # torch advises detach() at some cuts, which is the opposite of the remedy.
    with undisturbed(fn), ignoring_warnings(r"(?s).*detach\(\)"):
        here, given, wanted = sys._getframe(), list(tensors), []
        for i, (x, path) in enumerate(zip(tensors, form.paths, strict=True)):
            # fn may work in place, so it gets copies that are not leaves. But a container may
            # hold a model's parameters, for which a copy cannot stand in.
            if follow_all or len(path) == 1:
                follow = is_variable(x) and (follow_all or x.requires_grad)
                given[i] = x.detach().clone().requires_grad_(follow).clone()
            if node := node_of(given[i]):  # Now, since work in place would replace it.
                wanted.append((argument_names(getattr(fn, "forward", fn), form, path)[1], node))
        watcher, site = Watcher(here), Site(here, here)
        watcher.follow_memory(given, site)
        with watcher.watching():
            result = bind(fn, form)(*given)
        outputs = tensors_in([result, getattr(result, "__dict__", None)])
        watcher.follow_memory(outputs, site)
        reached = set(nodes([*outputs, *watcher.roots]))
    wanted += [(name, node_of(p)) for name, p in parameters_of(fn)]  # A lazy module has them now.
    unreached = [name for name, node in wanted if node not in reached]
    if follow_all and len(unreached) < len(wanted):  # The others may be masks or labels.
        unreached = []
    found = list(dict.fromkeys(watcher.found.values()))
    if unreached and not found:
        found = [Break.at(site.user, "unreached")]
    return Breaks(found or watcher.unseen[:1], list(dict.fromkeys(unreached)))
