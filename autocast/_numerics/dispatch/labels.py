"""Products as sums over labelled axes: a label for each axis of each operand, and of the result."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

Labels = Sequence[Hashable]

_SUBSCRIPTS = {"vecdot": "...k,...k", "matvec": "...ik,...k->...i", "vecmat": "...k,...kj->...j"}


def _spelled_out(term: str, ndim: int) -> Labels:
    """An ellipsis becomes negative numbers, which line up as broadcasting does."""
    before, dots, after = term.partition("...")
    return [*before, *(range(len(before + after) - ndim, 0) if dots else ()), *after]


def of_einsum(subscripts: str, ndims: Sequence[int]) -> tuple[list[Labels], Labels]:
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = [_spelled_out(term, ndim) for term, ndim in zip(inputs.split(","), ndims, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(x for x in inputs if x.isalpha() and inputs.count(x) == 1))
    broadcast = {x for term in terms for x in term if isinstance(x, int)}
    if broadcast and "..." not in output:
        raise ValueError(
            f"the output of {subscripts!r} has no place for the axes of '...': add '...' to it"
        )
    return terms, _spelled_out(output, len(output.replace(".", "")) + len(broadcast))


def of_tensordot(axes: Any, m: int, n: int) -> tuple[list[Labels], Labels]:
    """For operands of `m` and `n` axes."""
    if isinstance(axes, int | np.integer):
        axes = range(-axes, 0), range(axes)
    of_first, of_second = axes
    first, second = normalize_axis_tuple(of_first, m), normalize_axis_tuple(of_second, n)
    shared = dict(zip(second, first, strict=True))
    right = [shared.get(axis, m + axis) for axis in range(n)]
    return [range(m), right], [x for x in (*range(m), *right) if x not in first]


def _spelled(sublist: Any) -> str:
    """Return one of einsum's lists of axes as subscripts."""
    return "".join("..." if x is ... else chr(x + (65 if x < 26 else 71)) for x in sublist)


def einsum_arguments(args: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """Return the subscripts and the operands of a call of `np.einsum`, in either of its forms."""
    if isinstance(args[0], str):
        return args[0], args[1:]
    output = f"->{_spelled(args[-1])}" if len(args) % 2 else ""
    return ",".join(map(_spelled, args[1::2])) + output, args[: len(args) // 2 * 2 : 2]


def of_matmul(m: int, n: int) -> tuple[list[Labels], Labels]:
    (left, rows), (right, columns) = ("...ik", "i"), ("...kj", "j")
    if m == 1:
        left, rows = "k", ""
    if n == 1:
        right, columns = "k", ""
    return of_einsum(f"{left},{right}->...{rows}{columns}", (m, n))


def of_product(
    name: str, args: Sequence[Any], options: dict[str, Any]
) -> tuple[Sequence[Any], list[Labels], Labels] | None:
    """Return a call's operands, their labels and the result's, or None for an unknown function.

    It pops the options that it uses.
    """
    if name == "einsum":
        options.pop("optimize", None)
        subscripts, operands = einsum_arguments(args)
        return operands, *of_einsum(subscripts, [*map(np.ndim, operands)])
    if len(args) < 2 or (options.keys() & {"axis", "axes"} and name != "tensordot"):
        return None
    a, b, *rest = args
    m, n = np.ndim(a), np.ndim(b)
    if name == "matmul":
        return (a, b), *of_matmul(m, n)
    if name in _SUBSCRIPTS:
        return (a, b), *of_einsum(_SUBSCRIPTS[name], (m, n))
    axes = {"dot": (-1, -min(2, n)), "inner": (-1, -1), "tensordot": 2}.get(name)
    if axes is None:
        return None
    return (a, b), *of_tensordot(rest[0] if rest else options.pop("axes", axes), m, n)


def _ndim(x: Any) -> int:
    if isinstance(x, list | tuple):  # `np.ndim` would convert these to arrays.
        return 1 + _ndim(x[0]) if x else 1
    return int(getattr(x, "ndim", 0))


def sums_over_an_axis(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return whether a call of `dot` or its kin does that, and is not an outer product."""
    try:
        if name == "einsum":
            subscripts, operands = einsum_arguments(args)
            terms, result = of_einsum(subscripts, [*map(_ndim, operands)])
            return len(terms) > 1 and any(x not in result for term in terms for x in term)
        if name == "tensordot":
            axes = args[2] if len(args) > 2 else kwargs.get("axes", 2)
            return bool(axes if isinstance(axes, int | np.integer) else np.size(axes[0]))
    except (TypeError, ValueError):
        return False  # NumPy says what is wrong with the call
    return name not in ("dot", "inner") or all(map(_ndim, args[:2]))
