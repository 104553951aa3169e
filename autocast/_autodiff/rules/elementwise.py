"""The derivative rules of ufuncs, `where`, `clip` and casts."""

import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from autocast._autodiff.recording import (
    Pairs,
    apply_rule,
    handles,
    keep,
    no_gradient,
    only,
    rounded_dtype,
    rule_for,
    shape_of,
    wide,
)
from autocast._autodiff.sums import accumulator_of
from autocast._autodiff.tape import Pullback
from autocast._autodiff.traced import is_live, value_of
from autocast._numerics.dispatch.fusing import fused, may_occur
from autocast._numerics.dispatch.numbers import comparable, guarded
from autocast._numerics.dispatch.promotion import promote
from autocast._numerics.dispatch.quantized import dequantized
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.dispatch.ufunc_table import BOUNDS
from autocast._numerics.dispatch.value import Function, astype
from autocast._numerics.formats import FLOAT32, NARROW, DType, NDArray
from autocast._variables.updates import Shape

_LN2, _LN10 = math.log(2), math.log(10)


def _same(g: NDArray) -> NDArray:
    return g


def _share(g: NDArray, wins: NDArray, ties: NDArray) -> NDArray:
    """Return an operand's gradient in a maximum or minimum. A tie gives each side half."""
    return np.where(ties, only(ties, g) / 2, only(wins, g)) if may_occur(ties) else only(wins, g)


def _sigmoid(x: NDArray) -> Any:
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))


def lead(x: NDArray, y: NDArray) -> NDArray:
    return only(x != y, x - y)  # This is zero between equal infinities too.


def _over_square(top: NDArray, x: NDArray, y: NDArray) -> Any:
    length = np.hypot(x, y)
    return only(length != 0, top / length / length)


def _by_base(g: NDArray, x: NDArray, y: NDArray) -> Any:
    return g * (only(y != 0, y * x ** (y - 1)) if may_occur(y == 0) else y * x ** (y - 1))


def _swapped(derivative: Function) -> tuple[Function, Function]:
    return derivative, lambda g, x, y: derivative(g, y, x)


# For each operand of a ufunc: its gradient, from the result's gradient `g` and the operands `x` and
# `y`. Only the operands that a derivative names are kept.
DERIVATIVES: dict[str, tuple[Function, ...]] = {
    "add": (_same, _same),
    "subtract": (_same, lambda g: -g),
    "multiply": (lambda g, y: g * y, lambda g, x: g * x),
    "divide": (lambda g, y: g / y, lambda g, x, y: -g * (x / y) / y),
    "power float_power": (_by_base, lambda g, x, y: g * only(x != 0, x**y * np.log(x))),
    "remainder": (_same, lambda g, x, y: -g * (x // y)),
    "fmod": (_same, lambda g, x, y: -g * np.rint((x - np.fmod(x, y)) / y)),
    "maximum": _swapped(lambda g, x, y: _share(g, (x > y) | np.isnan(x), x == y)),
    "minimum": _swapped(lambda g, x, y: _share(g, (x < y) | np.isnan(x), x == y)),
    "fmax": _swapped(lambda g, x, y: _share(g, (x > y) | np.isnan(y), x == y)),
    "fmin": _swapped(lambda g, x, y: _share(g, (x < y) | np.isnan(y), x == y)),
    "logaddexp": _swapped(lambda g, x, y: g * _sigmoid(lead(x, y))),
    "logaddexp2": _swapped(lambda g, x, y: g * _sigmoid(lead(x, y) * _LN2)),
    "hypot": _swapped(lambda g, x, y: g * only(x != 0, x / np.hypot(x, y))),
    "arctan2": (
        lambda g, x, y: g * _over_square(y, x, y),
        lambda g, x, y: g * _over_square(-x, x, y),
    ),
    "copysign": (lambda g, x, y: g * np.sign(x) * np.copysign(1, y), no_gradient),
    "ldexp": (lambda g, y: np.ldexp(g, y.astype(int)), no_gradient),
    "heaviside": (no_gradient, lambda g, x: only(x == 0, g)),
    "floor_divide": (no_gradient, no_gradient),
    "ceil floor rint sign trunc": (no_gradient,),
    "positive conjugate": (_same,),
    "negative": (lambda g: -g,),
    "absolute fabs": (lambda g, x: g * np.sign(x),),
    "square": (lambda g, x: 2 * g * x,),
    "sqrt": (lambda g, x: g / (2 * np.sqrt(x)),),
    "cbrt": (lambda g, x: g / (3 * np.cbrt(x) ** 2),),
    "reciprocal": (lambda g, x: -g / x / x,),
    "exp expm1": (lambda g, x: g * np.exp(x),),
    "exp2": (lambda g, x: g * np.exp2(x) * _LN2,),
    "log": (lambda g, x: g / x,),
    "log2": (lambda g, x: g / x / _LN2,),
    "log10": (lambda g, x: g / x / _LN10,),
    "log1p": (lambda g, x: g / (1 + x),),
    "sin": (lambda g, x: g * np.cos(x),),
    "cos": (lambda g, x: -g * np.sin(x),),
    "tan": (lambda g, x: g / np.cos(x) ** 2,),
    "arcsin": (lambda g, x: g / np.sqrt((1 - x) * (1 + x)),),
    "arccos": (lambda g, x: -g / np.sqrt((1 - x) * (1 + x)),),
    "arctan": (lambda g, x: g / (1 + x * x),),
    "sinh": (lambda g, x: g * np.cosh(x),),
    "cosh": (lambda g, x: g * np.sinh(x),),
    "tanh": (lambda g, x: g * (4 * (e := np.exp(-2 * abs(x))) / (1 + e) ** 2),),
    "arcsinh": (lambda g, x: g / np.hypot(x, 1),),
    "arccosh": (lambda g, x: g / (np.sqrt(x - 1) * np.sqrt(x + 1)),),
    "arctanh": (lambda g, x: g / ((1 - x) * (1 + x)),),
    "deg2rad radians": (lambda g: np.deg2rad(g),),
    "rad2deg degrees": (lambda g: np.rad2deg(g),),
    # SciPy's
    "expit": (lambda g, x: g * ((e := np.exp(-abs(x))) / (1 + e) ** 2),),
    "log_expit": (lambda g, x: g * _sigmoid(-x),),
    "logit": (lambda g, x: g / (x * (1 - x)),),
    "erf": (lambda g, x: g * np.exp(-x * x) * (2 / math.sqrt(math.pi)),),
    "erfc": (lambda g, x: g * np.exp(-x * x) * (-2 / math.sqrt(math.pi)),),
    "ndtr": (lambda g, x: g * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),),
}


@functools.cache
def _needs(derivative: Function) -> list[int]:
    return ["xy".index(name) for name in list(inspect.signature(derivative).parameters)[1:]]


_SELECTIONS = {DERIVATIVES[name]: name for name in BOUNDS if name in DERIVATIVES}


def _as_compared(name: str, operands: Sequence[Any]) -> list[Any]:
    """Round bounds as the operation did, so that a narrow value can lie on a bound of 0.1."""
    dtype = promote(operands).dtype
    if dtype is None or dtype.type not in NARROW:
        return list(operands)
    return [
        x if x is None or is_live(x) or np.ndim(x) else comparable(value_of(x), dtype)
        for x in guarded(name, operands, dtype)
    ]


def _evaluate(derivative: Function, kept: list[Any], dtype: DType, shape: Shape, g: NDArray) -> Any:
    if derivative is _same:
        return g
    kept = [*map(dequantized, kept)]
    if accumulator_of(g.dtype) == FLOAT32 and derivative is not no_gradient:
        result = rounded_dtype(dtype, shape == g.shape)
        if parts := fused("the gradient", lambda *x: [derivative(*x)], [g, *kept], [result]):
            return parts[0]
    return derivative(*wide(g, *kept))


def _pullback(derivative: Function, kept: list[Any], operand: Any, where: Any) -> Pullback:
    evaluate = functools.partial(_evaluate, derivative, kept, operand.dtype, operand.shape)
    return evaluate if where is True else lambda g: only(where, evaluate(g))


def _ufunc_rule(
    derivatives: tuple[Function, ...],
    *operands: Any,
    where: Any = True,
    dtype: Any = None,
    casting: Any = None,
    order: Any = None,
    subok: Any = None,
) -> Pairs:
    where = where if where is True else keep(where)
    values = _as_compared(name, operands) if (name := _SELECTIONS.get(derivatives)) else operands
    for operand, derivative in zip(operands, derivatives, strict=True):
        if is_live(operand):
            kept = [keep(values[i]) for i in _needs(derivative)]
            yield operand, _pullback(derivative, kept, operand, where)


def _outer(function: Any, a: Any, b: Any, **options: Any) -> Any:
    column = np.reshape(a, shape_of(a) + (1,) * len(shape_of(b))) if shape_of(a) else a
    return function.__self__(column, b, **options)


for _names, _derivatives in DERIVATIVES.items():
    rule_for(*_names.split())(functools.partial(_ufunc_rule, _derivatives))
    handles(*(f"{name}.outer" for name in _names.split()))(_outer)


handles("divmod")(lambda function, a, b: (a // b, a % b))


@rule_for(np.where)
def _where(condition: Any, x: Any = None, y: Any = None) -> Pairs:
    mask = np.asarray(widen(keep(condition)), bool)
    return [
        (condition, lambda g: None),
        (x, lambda g: only(mask, g)),
        (y, lambda g: only(~mask, g)),
    ]


@rule_for(np.clip)
def _clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    min: Any = None,
    max: Any = None,
    dtype: Any = None,
) -> Pairs:
    """A value that lies on a bound gets the whole gradient."""
    operands = a, (min if a_min is None else a_min), (max if a_max is None else a_max)
    kept = [*map(keep, _as_compared("clip", operands))]

    def pullback(index: int, g: NDArray) -> NDArray:
        _, x, low, high = wide(g, *kept)
        raised = np.False_ if low is None else x < low
        lowered = np.False_ if high is None else (x if low is None else np.maximum(x, low)) > high
        return only((~(raised | lowered), raised & ~lowered, lowered)[index], g)

    return [(operand, functools.partial(pullback, i)) for i, operand in enumerate(operands)]


@rule_for(np.round, np.around, np.fix)
def _round(a: Any, decimals: Any = 0) -> Pairs:
    return [(a, no_gradient)]


@handles(np.nan_to_num)
def _nan_to_num_apart(function: Function, x: Any, copy: Any = True, *args: Any, **kw: Any) -> Any:
    result = apply_rule(_nan_to_num, function, x, True, *args, **kw)
    if not copy:
        x[...] = result
    return result if copy else x


def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0, posinf: Any = None, neginf: Any = None
) -> Pairs:
    finite = np.isfinite(x)
    return [(x, lambda g: only(finite, g))]


@rule_for("cast")
def _cast(x: Any, limit: float | None) -> Pairs:
    """Rounding counts as the identity, and saturation as `clip`."""
    if limit is None:
        return [(x, _same)]
    within = ~(abs(widen(keep(x))) > np.float64(limit))
    return [(x, lambda g: only(within, g))]


rule_for(astype, np.astype, np.copy, np.real)(lambda x, *args, **kwargs: [(x, _same)])
