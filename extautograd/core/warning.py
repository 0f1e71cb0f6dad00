"""The warning that a doubtful derivative gives, and how often it is shown."""

import re
import warnings
from collections import Counter
from collections.abc import Hashable


class EstimateWarning(RuntimeWarning):
    """An estimated derivative is doubtful. The message has the cause and the way out."""


class WarningCounter:
    """Shows each kind of doubt the 1st, 10th, 100th time and so on. Each wrapper has its own.

    Python's rule, once for each text, would hide a doubt that goes on, and repeat without end one
    whose text has figures in it. A filter of "always" or "error" still gets every warning.
    """

    def __init__(self) -> None:
        self.counts: Counter[Hashable] = Counter()

    def __call__(self, kind: Hashable, message: str) -> None:
        count = self.counts[kind] = self.counts[kind] + 1
        if count > 1:
            message += f" (This has now happened {count:,} times.)"
        if str(count).rstrip("0") == "1" or _action(message) in ("always", "all", "error"):
            # Backward is called by torch's engine, so no frame above is the user's.
            warnings.warn_explicit(message, EstimateWarning, __file__, 0, __name__)


def _action(message: str) -> str:
    """What the first of Python's filters that matches this warning says to do."""
    for action, text, category, module, _ in warnings.filters:
        matches = re.match(text or "", message) and re.match(module or "", __name__)
        if matches and issubclass(EstimateWarning, category):
            return action
    return "default"
