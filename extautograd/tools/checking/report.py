"""What `check` found, as a table for a terminal or a notebook."""

import html
import textwrap
from dataclasses import dataclass, field

from extautograd.core.stored import Stored

RIGHT, WRONG, REFUSED, CANNOT_JUDGE = "right", "wrong", "refused", "cannot judge"
_COLOURS = {RIGHT: "#0072B2", WRONG: "#D55E00"}
_WIDTH = 100  # Characters in a line of the text table.
_LONGEST_ERROR = 400  # Characters. Some of torch's messages fill a screen.
_MALFORMED = WRONG, "{}. Return one gradient for each input, in their order and of their shapes."
# Words in torch's errors, and the row for each. Any other error is quoted as a refusal.
_KNOWN_ERRORS = {
    "implement the jvp function": (REFUSED, "A Function has no jvp method."),
    "override the setup_context": (
        REFUSED,
        "A Function has no setup_context method, which torch.func needs.",
    ),
    "does not have vmap support": (REFUSED, "A Function has no vmap method."),
    "invalid gradient": _MALFORMED,
    "incorrect number of gradients": _MALFORMED,
    "was not a Variable": _MALFORMED,
}


@dataclass(frozen=True)
class Row(Stored, kind="row"):
    """A verdict ("right", "wrong", "refused" or "cannot judge"), why, and what was raised."""

    verdict: str
    detail: str = ""
    error: Exception | None = field(default=None, compare=False, repr=False)

    @classmethod
    def raised(cls, error: Exception) -> "Row":
        for words, (verdict, detail) in _KNOWN_ERRORS.items():
            if words in str(error):
                return cls(verdict, detail.format(error), error)
        message = textwrap.shorten(str(error), _LONGEST_ERROR, placeholder=" ...")
        return cls(REFUSED, f"{type(error).__name__}: {message}", error)


@dataclass(frozen=True, repr=False)
class Report(Stored, kind="report"):
    """The rows `first`, `second`, `forward` and `vmap`, each with `.verdict` and `.detail`."""

    first: Row
    second: Row
    forward: Row
    vmap: Row
    order: int
    checkpoint: Row | None = None  # A fifth row, only if backward raises under checkpointing.

    @property
    def ok(self) -> bool:
        """Whether the derivatives up to `order` were seen to be right, checkpointed too."""
        rows = (self.first, self.second)[: self.order]
        return all(row.verdict == RIGHT for row in rows) and self.checkpoint is None

    def assert_ok(self) -> None:
        """Raise an AssertionError that holds the table, unless `.ok`."""
        __tracebackhide__ = True  # pytest then points at the caller.
        if not self.ok:
            raise AssertionError(f"The derivatives were not seen to be right.\n{self}")

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = []
        for title, row in self._rows():
            start = f"{title:<20}{row.verdict:<14}"
            wrapped = textwrap.wrap(row.detail, _WIDTH - len(start)) or [""]
            lines.append((start + f"\n{' ' * len(start)}".join(wrapped)).rstrip())
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        cell = '<td style="text-align:left;vertical-align:top;{}">{}</td>'.format
        rows = []
        for title, row in self._rows():
            colour = f"font-weight:bold;color:{_COLOURS.get(row.verdict, 'inherit')}"
            # Jupyter typesets $...$ everywhere but in <code>.
            code = f'<code style="white-space:pre-wrap">{html.escape(row.detail)}</code>'
            cells = cell("white-space:nowrap", title), cell(colour, row.verdict)
            rows.append(f"<tr>{''.join(cells)}{cell('', code if row.detail else '')}</tr>")
        return f"<table>{''.join(rows)}</table>"

    def _rows(self) -> list[tuple[str, Row]]:
        titles = "first derivatives", "second derivatives", "forward mode", "vmap", "checkpointing"
        rows = self.first, self.second, self.forward, self.vmap, self.checkpoint
        return [(title, row) for title, row in zip(titles, rows, strict=True) if row]
