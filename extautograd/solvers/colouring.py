"""The entries of a Jacobian, from a few products with it (Curtis, Powell and Reid's method).

One product with `J^T` gives the sum of any rows. If those rows have no column in common, each entry
of the sum belongs to just one of them. So rows are coloured until no two of one colour share a
column, and each colour takes one product. Independent samples share their products.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from extautograd.solvers.linear import Product, random_signs


class Colouring(NamedTuple):
    """The pattern of one sample."""

    rows: np.ndarray  # The places of the entries,
    columns: np.ndarray
    colours: np.ndarray  # the colour of each row,
    long_columns: np.ndarray  # and the columns that take a product each, and are not in the above.


def full(n: int) -> Colouring:
    rows, columns = np.indices((n, n), np.int32).reshape(2, -1)
    return Colouring(rows, columns, np.arange(n), np.arange(0))


def is_diagonal(product: Product, elements: np.ndarray) -> bool:
    """Any two elements differ in some bit of their number, so a product for each bit can tell."""
    bits, signs = range(int(elements.max()).bit_length()), random_signs(len(elements))
    halves = ((elements >> bit) % 2 == side for bit in bits for side in (0, 1))
    return not any(product(signs * half, True)[~half].any() for half in halves)


def colour(pattern: Any) -> Colouring:
    """Give each row in turn the first colour that none of its columns has yet."""
    n = pattern.shape[0]
    # A column of k entries forces k colours, so a long one is cheaper with a product of its own.
    # The limit leaves room for a stencil, and for a grid's whole line or two.
    is_long = np.bincount(pattern.indices, minlength=n) > 10 + 2 * np.sqrt(n)
    pattern = pattern.copy()
    pattern.data[is_long[pattern.indices]] = 0
    pattern.eliminate_zeros()
    indices, colours = pattern.indices.tolist(), []
    in_column = [0] * n  # The set of colours in each column, as the bits of an integer.
    for start, stop in pairwise(pattern.indptr.tolist()):
        taken = 0
        for j in indices[start:stop]:
            taken |= in_column[j]
        first_free = ~taken & (taken + 1)
        for j in indices[start:stop]:
            in_column[j] |= first_free
        colours.append(first_free.bit_length() - 1)
    rows, columns = pattern.tocoo().coords
    return Colouring(rows, columns, np.array(colours), np.flatnonzero(is_long))


def assemble(product: Product, pattern: Colouring, samples: int) -> Any:
    """`J` as a sparse matrix, with one block on its diagonal for each sample."""
    rows, columns, colours, long_columns = pattern
    n = len(colours)

    def sum_of(chosen: np.ndarray, transpose: bool) -> np.ndarray:
        return product(np.tile(chosen, samples).astype(float), transpose).reshape(samples, n)

    sums = np.stack([sum_of(colours == c, True) for c in range(colours.max() + 1)], 1)
    entries = [sums[:, colours[rows], columns]]
    entries += [sum_of(np.arange(n) == j, False) for j in long_columns]
    rows = np.concatenate([rows, np.tile(np.arange(n), len(long_columns))])
    columns = np.concatenate([columns, long_columns.repeat(n)])
    values = np.concatenate(entries, 1)
    sample, k = np.nonzero(values)
    places = sample * n + rows[k], sample * n + columns[k]
    return scipy.sparse.csr_array((values[sample, k], places), (samples * n, samples * n))
