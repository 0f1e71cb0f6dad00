"""A claimed derivative beside finite differences: entry by entry if small, else at random."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from extautograd.tools.checking.ladder import Ladder
from extautograd.tools.checking.subject import Subject, flat, size_of

ONE_BY_ONE = 64  # Up to this many real inputs, or outputs, are tested one at a time.
DIRECTIONS = 3  # Random ones, for each input that is larger.


def noise(*shape: int, seed: int) -> Tensor:
    """Random numbers of size 0.5 to 1 and either sign, so that none hides its element."""
    uniform = torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return torch.where(uniform < 0.5, uniform - 1, uniform)


def sizes(subject: Subject) -> Tensor:
    """The scale on which to move each entry of x: its own, or for a zero, its tensor's."""
    parts = []
    for tensor in subject.inputs:
        size = flat([tensor.abs()]).repeat_interleave(1 + tensor.is_complex())
        usable = size > torch.finfo(tensor.dtype).tiny
        parts.append(torch.where(usable, size, size[usable].median() if usable.any() else 1.0))
    return torch.cat(parts)


class Comparison:
    """One `Ladder` for each direction. Rows are incoming gradients, and the last is random.

    The claim is backward's, unless `push` gives forward mode's for a direction.
    """

    def __init__(
        self,
        subject: Subject,
        push: Callable[[Tensor], Tensor] | None = None,
        thorough: bool = True,
    ) -> None:
        self.subject, self.sizes, m = subject, sizes(subject), len(subject.y)
        self.one_by_one = ONE_BY_ONE if thorough else 0
        self.units = m if m <= self.one_by_one else 0
        weights = torch.cat([torch.eye(self.units, m, dtype=torch.float64), self._random_rows()])
        self.weights = weights
        directions = list(self._directions())
        if push is None:
            self.gradients = torch.stack([subject.gradient(row) for row in weights])
            self.ladders = [self._ladder(direction) for direction in directions]
        else:
            self.ladders = []
            for direction in directions:
                terms = weights * push(direction)
                peers = terms.norm(dim=1).nan_to_num(0, 0)
                self.ladders.append(Ladder(subject, weights, direction, terms.sum(1), peers, peers))

    @property
    def refuted(self) -> list[Ladder]:
        return [ladder for ladder in self.ladders if ladder.refuted.any()]

    @property
    def doubted(self) -> list[Ladder]:
        return [ladder for ladder in self.ladders if not ladder.confirmed.all()]

    def example(self) -> str:
        """Where backward is refuted, with the value expected and the value got."""
        ladder = self.refuted[0]
        if ladder.direction.count_nonzero() > 1:
            ladder = self._narrowed(ladder)
        j = int(ladder.direction.abs().argmax())
        row = int(ladder.refuted.int().argmax()) if ladder.refuted.any() else -1
        want, got = (
            t[row].item() / ladder.direction[j].item() for t in (ladder.best.slope, ladder.claim)
        )
        digits = next((d for d in range(4, 9) if f"{want:.{d}g}" != f"{got:.{d}g}"), 4)
        name = self.subject.input_name(j)
        values = f"{want + 0:.{digits}g}, and is {got + 0:.{digits}g}"
        if 0 <= row < self.units:
            return f"The slope of {self.subject.output_name(row)} along {name} should be {values}."
        return f"For a random incoming gradient, the gradient of {name} should be {values}."

    def along(self, j: int) -> Ladder:
        """The ladder for one element."""
        return self._ladder(self.sizes * (torch.arange(len(self.sizes)) == j))

    def _random_rows(self) -> Tensor:
        rows = noise(2, len(self.subject.y), seed=1)
        if self.units:
            return rows[1:]
        # One row evens the outputs out, or a fault in a small one would hide behind a large one.
        size, eps = self.subject.y.abs(), self.subject.eps
        floor = size.max() * eps ** (3 / 4) if eps < 1e-10 else size.mean() / 10
        if floor > 0:
            rows[0] *= floor / size.where(size > floor, size.max())  # A zero holds only round-off.
        return rows

    def _directions(self) -> Iterator[Tensor]:
        start, n = 0, len(self.sizes)
        for count in map(size_of, self.subject.inputs):
            small = count <= self.one_by_one
            parts = (
                torch.eye(count, dtype=torch.float64) if small else noise(DIRECTIONS, count, seed=2)
            )
            for part in parts if count else ():
                yield torch.nn.functional.pad(part, (start, n - start - count)) * self.sizes
            start += count

    def _ladder(self, direction: Tensor) -> Ladder:
        gradients = self.gradients.nan_to_num(0, 0, 0)
        steep = (gradients * self.sizes).norm(dim=1)
        # Whether inputs share a unit is unknown, so take the more cautious reading.
        peers = torch.minimum(steep, gradients.norm(dim=1) * direction.abs().max())
        if direction.count_nonzero() > 1:
            peers = (gradients * direction).norm(dim=1)
        return Ladder(self.subject, self.weights, direction, gradients @ direction, peers, steep)

    def _narrowed(self, ladder: Ladder) -> Ladder:
        """Halve a refuted direction down to one element, keeping the half that misses more."""
        row, direction, h = int(ladder.refuted.nonzero()[-1]), ladder.direction, ladder.step
        miss = ladder.best.slope[row] - ladder.claim[row]
        while len(moving := direction.nonzero()[:, 0]) > 1:
            half = direction.index_fill(0, moving[len(moving) // 2 :], 0)
            slope = (ladder.change(h, half) - ladder.change(-h, half))[row] / (2 * h)
            part = slope - self.gradients[row] @ half
            if abs(part) >= abs(miss - part):
                direction, miss = half, part
            else:
                direction, miss = direction - half, miss - part
        return self._ladder(direction)
