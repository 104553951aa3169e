"""Every derivative rule, against finite differences in float64."""

import functools
import operator
import sys

import numpy as np
import pytest
import scipy.special
from finite_differences import check_gradients, traced_gradients, weighted_sum
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import (
    BF16,
    F16,
    F32,
    as_array,
    assert_rounded,
    assert_same,
    astype,
    quiet,
    scope,
    seeds,
    uses_dot_of_stacks,
    uses_fix,
    wrapper,
)
from test_tracer import writing_functions

import autocast
from autocast import _nest
from autocast._autodiff import traced
from autocast._autodiff.rules import elementwise

FEW = settings(max_examples=max(12, settings().max_examples // 5))
sliding_window_view = np.lib.stride_tricks.sliding_window_view


class Draws:
    """What a case is made of. A case returns a function and the shapes of its operands."""

    def __init__(self, data):
        self.draw = data.draw
        self.rng = np.random.default_rng(self.draw(seeds))

    def of(self, *choices):
        return choices[self.draw(st.integers(0, len(choices) - 1))]

    def shape(self, least=1, most=3, side=1):
        return self.draw(hnp.array_shapes(min_dims=least, max_dims=most, min_side=side, max_side=4))

    def broadcasting(self, count, signature=None):
        choice = {"signature": signature} if signature else {"num_shapes": count}
        shapes = hnp.mutually_broadcastable_shapes(**choice, max_dims=2, max_side=3)
        return self.draw(shapes).input_shapes

    def axis(self, shape):
        return self.draw(st.integers(-len(shape), len(shape) - 1))

    def axes(self, shape):
        return self.draw(st.none() | hnp.valid_tuple_axes(len(shape))) if shape else None

    def mask(self, shape):
        return self.rng.random(shape) < 0.6

    def key(self, shape):
        rows = self.rng.integers(-shape[0], shape[0], (2, 3))
        return self.of(
            self.draw(hnp.basic_indices(shape, allow_newaxis=True)),
            self.draw(hnp.integer_array_indices(shape)),
            self.mask(shape),
            self.mask(shape[0]).tolist(),
            rows,
            rows[0].tolist(),
            (..., [0, 0, -1]),
            [],
        )


def bound(function, *args, **kwargs):
    return lambda x: function(x, *args, **kwargs)


def reduction(function, side=1, **options):
    def case(d):
        shape = d.shape(0 if side == 1 else 1, side=side)
        axis = d.axes(shape) if side == 1 else d.of(None, d.axis(shape))
        return bound(function, axis=axis, keepdims=d.of(False, True), **options), shape

    return case


def masked(function, **options):
    def case(d):
        shape = (2, *d.shape(1, 2))
        where = d.mask(shape)
        where[0] = True
        return bound(function, 0, where=where, **options), shape

    return case


def along(function, *args, flat=True, side=1):
    def case(d):
        shape = d.shape(side=side)
        return bound(function, *args, axis=d.of(d.axis(shape), None if flat else 0)), shape

    return case


def on(shape, function, *args, **kwargs):
    return lambda d: (bound(function, *args, **kwargs), shape)


def product(function, signature):
    return lambda d: (function, *d.broadcasting(2, signature))


def indexing(d):
    shape = d.shape()
    return operator.itemgetter(d.key(shape)), shape


def setting(d):
    shape = d.shape()
    key = d.key(shape)

    def function(x, y):
        x = x.copy()
        x[key] = y
        return x

    return function, shape, d.of(np.zeros(shape)[key].shape, ())


def adding_at(d):
    shape = d.shape()
    key = d.key(shape)

    def function(x, y):
        x = x.copy()
        np.add.at(x, key, y)
        return x

    return function, shape, d.of(np.zeros(shape)[key].shape, ())


def joining(function):
    def case(d):
        shape = d.shape()
        axis = d.of(d.axis(shape), None if function is np.concatenate else 0)
        return lambda x, y: function([x, np.ones(shape), y, x], axis), shape, shape

    return case


def transposing(d):
    shape = d.shape(0, 4)
    axes = [axis - d.of(0, len(shape)) for axis in d.rng.permutation(len(shape))]
    return d.of(bound(np.transpose, axes), np.transpose, lambda x: x.transpose(*axes)), shape


def padding(d):
    shape = d.shape()
    width = d.of(1, (0, 2), d.rng.integers(0, 5, (len(shape), 2)).tolist())
    return bound(np.pad, width, d.of("constant", "edge", "reflect", "symmetric", "wrap")), shape


def einsum(d):
    sizes = dict(zip("ijkL", d.rng.integers(1, 4, 4).tolist(), strict=True))
    terms = d.draw(st.lists(st.text("ijkL", max_size=3), min_size=1, max_size=3))
    dots, shapes = d.of("", "..."), []
    for term, batch in zip(terms, d.broadcasting(len(terms)), strict=True):
        lengths = {x: d.of(n, n, 1) for x, n in sizes.items()}
        shapes.append((*(batch if dots else ()), *map(lengths.get, term)))
    letters = d.rng.permutation(sorted(set("".join(terms)))).tolist()
    output = d.of("", "->" + "".join(letters[: d.of(0, 1, 2, 4)]) + dots)
    return functools.partial(np.einsum, ",".join(dots + x for x in terms) + output), *shapes


def norm(d):
    shape = d.shape(2)
    axis, order = d.of(
        (d.axis(shape), d.of(None, 1, 2, 3, np.inf, -np.inf, 0)),
        (d.of((0, -1), (-1, 0)), d.of("fro", 1, -1, np.inf, 2, -2, "nuc")),
        (None, None),
    )
    return bound(np.linalg.norm, order, axis, keepdims=d.of(False, True)), shape


def regular(a):
    return a / 8 + np.eye(3)


def of_positive(function, option, *choices):
    """The matrices are positive definite by either triangle, with eigenvalues well apart."""

    def case(d):
        options = {option: d.of(*choices)}
        return lambda x: function(x / 8 + np.diag([1, 3, 5]), **options), (2, 3, 3)

    return case


def holed(case):
    """Return a case whose operand has NaNs, but two other values in every slice."""

    def with_holes(d):
        function, shape = case(d)
        grown = tuple(n + 2 for n in shape)
        holes = np.where(np.indices(grown).sum(0) % 3 == 0, np.nan, 0)
        return lambda x: function(x + holes), grown

    return with_holes


def quantile(function, top):
    def case(d):
        shape = d.shape()
        q = np.multiply(top, d.of(0.3, 0, 1, [0.1, 0.5], [[0.9], [0.25]]))
        method = d.of("linear", "lower", "midpoint", "nearest", "hazen", "inverted_cdf")
        return bound(function, q, d.axes(shape), method=method, keepdims=d.of(False, True)), shape

    return case


def sliding(function):
    def case(d):
        mode = d.of("full", "same", "valid")
        return functools.partial(function, mode=mode), *((d.of(*range(1, 7)),) for _ in "av")

    return case


def windows(d):
    shape = d.of((4, 5), (4, 4, 6))
    lengths, axis = d.of((3, -1), (4, 0), (1, 1), ((2, 3), (1, 0)), ((2, 2), (0, 0)), (None, None))
    return bound(sliding_window_view, lengths or (2,) * len(shape), axis), shape


def splitting(d):
    shape = d.shape()
    places = d.of(3, [1], [2, 1, 9], [-1], [])
    return bound(np.array_split, places, d.axis(shape)), shape


def putting(function, *args):
    def written(x, y):
        x = x.copy()
        function(x, args[0], y, *args[1:])
        return x

    return lambda d: (written, (2, 3), (2,))


def since(version, cases):
    return cases if np.lib.NumpyVersion(np.__version__) >= f"{version}.0a1" else {}


def masked_division(x, y):
    return np.divide(x, y, out=np.zeros_like(x) + 2 * x, where=y > 0)


CASES = {
    **{
        name: reduction(operator.attrgetter(name)(np))
        for name in """sum mean prod max amax min amin ptp nansum nanmean average add.reduce
        multiply.reduce maximum.reduce minimum.reduce logaddexp.reduce median
        logaddexp2.reduce fmax.reduce fmin.reduce""".split()
    },
    **{
        f"{name}, with NaNs": holed(reduction(getattr(np, name), 2))
        for name in "nansum nanmean nanprod nanmax nanmin nanvar nanstd nanmedian".split()
    },
    "nanvar, ddof": holed(reduction(np.nanvar, 2, ddof=1)),
    "nanmax, where": masked(np.nanmax, initial=0.3),
    "nanmean, where": masked(np.nanmean),
    "median, overwriting": on((5,), lambda x: np.median(x * 1, overwrite_input=True)),
    "nancumsum": holed(along(np.nancumsum)),
    "nancumprod": holed(along(np.nancumprod)),
    "quantile": quantile(np.quantile, 1),
    "percentile": quantile(np.percentile, 100),
    "nanquantile": holed(along(np.nanquantile, [0.2, 0.7])),
    "nanpercentile": holed(along(np.nanpercentile, 40)),
    "hypot.reduce": along(np.hypot.reduce, side=2),
    "logaddexp.reduce, where": masked(np.logaddexp.reduce, initial=0.5),
    **{
        f"{f.__name__}.accumulate": lambda d, f=f: (f.accumulate, (d.of(1, 2, 7), 2))
        for f in (np.maximum, np.minimum, np.fmax, np.fmin, np.logaddexp, np.logaddexp2)
    },
    "add.reduceat": on((2, 6), np.add.reduceat, [0, 3, 1, 1, 4], -1),
    "cov": lambda d: (
        functools.partial(np.cov, rowvar=d.of(True, False), **d.of({}, {"bias": 1}, {"ddof": 2})),
        *d.of([(3, 4)], [(4,), (4,)], [(3, 3), (3, 3)]),
    ),
    "corrcoef": lambda d: (np.corrcoef, (2, 5), (5,)),
    "ediff1d": lambda d: (np.ediff1d, (2, 2), (), (2,)),
    "trapezoid": lambda d: (
        functools.partial(np.trapezoid, dx=0.5, axis=0),
        (3, 2),
        *d.of([], [(3,)], [(3, 2)]),
    ),
    **since(
        "2.1",
        {
            f"{name}{flag}": lambda d, name=name, flag=flag: (
                bound(getattr(np, name), axis=d.of(0, -1), include_initial=bool(flag)),
                d.shape(),
            )
            for name in ("cumulative_sum", "cumulative_prod")
            for flag in ("", ", with the initial value")
        },
    ),
    **since(
        "2.6",
        {
            "minmax": lambda d: reduction(np.minmax, **d.of({}, {"initial": (0.1, -0.1)}))(d),
            "top_k": along(lambda x, axis: np.top_k(x, 2, axis=axis, mode="smallest"), side=2),
        },
    ),
    "var": reduction(np.var),
    "std": reduction(np.std, 2),
    "var, ddof": reduction(np.var, 2, ddof=1),
    "std, correction": reduction(np.std, 2, correction=1),
    **{f"{f.__name__}, where": masked(f) for f in (np.sum, np.mean, np.prod, np.var)},
    "max, where": masked(np.max, initial=0.3),
    "prod, initial": reduction(np.prod, initial=2),
    "prod with zeros": on((4, 3), lambda x: np.prod(x - x[0], 1)),
    "reduce, first axis": on((2, 3), np.add.reduce),
    "cumsum": along(np.cumsum),
    "cumprod": along(np.cumprod),
    "add.accumulate": along(np.add.accumulate, flat=False),
    "multiply.accumulate": on((3, 2), np.multiply.accumulate),
    "diff": along(np.diff, 2, flat=False, side=2),
    "diff, with ends": lambda d: (lambda x, y: np.diff(x, 1, 0, 0, y), (3, 2), (1, 2)),
    "bincount": on((4,), lambda x: np.bincount([2, 0, 2, 5], x)),
    "slogdet": on((2, 3, 3), lambda x: np.linalg.slogdet(regular(x))[1]),
    "divmod": on((3,), divmod, 0.7),
    "take_along_axis, flat": on((2, 3), np.take_along_axis, np.array([5, 0]), None),
    "sort": along(np.sort),
    "average, weights": lambda d: (lambda x, w: np.average(x, -2, w * w), (2, 3, 4), (3,)),
    "norm": norm,
    "vector_norm": reduction(np.linalg.vector_norm, ord=3),
    "matrix_norm": on((2, 3, 2), np.linalg.matrix_norm),
    "trace": on((3, 2, 4), np.trace, 1, -1, 0),
    # Elementwise functions
    "where": lambda d: (lambda c, x, y: np.where(c > 0, x, y), *d.broadcasting(3)),
    "where, of floats": lambda d: (np.where, *d.broadcasting(3)),
    "clip": lambda d: (np.clip, *d.broadcasting(3)),
    "clip, one side": on((4, 3), lambda x: x.clip(max=0.2) * np.clip(x, -0.4, None)),
    "out and where": lambda d: (masked_division, (3, 4), (4,)),
    "select": lambda d: (
        lambda c, x, y: np.select([c > 1, c > 0], [x, 2 * c], y),
        *d.broadcasting(3),
    ),
    "choose": lambda d: (lambda x, y: np.choose([0, 4, 2], [x, y, 1], mode="wrap"), (2, 1), (3,)),
    "interp": lambda d: (
        lambda x, xp, *rest: np.interp(x, xp / 8 + [-1, 0, 1], *rest),
        *[(2, 4), (3,), (3,), (), ()][: d.of(3, 5)],
    ),
    "linspace": lambda d: (
        functools.partial(np.linspace, num=4, endpoint=d.of(True, False), axis=d.of(0, -1)),
        *d.broadcasting(2),
    ),
    "polyval": lambda d: (np.polyval, (3,), d.shape(0)),
    "steps": on((5,), lambda x: x * (np.round(x, 1) + np.around(x) + np.fix(x))),
    "nan_to_num": on((3,), lambda x: np.nan_to_num(x + np.array([0, np.nan, 0]), nan=1)),
    "copies": on((3,), lambda x: np.real(np.copy(x.astype("f8"))) + np.astype(x, "f8")),
    "cast": on((3,), autocast.cast, "float64"),
    "ldexp": on((3,), np.ldexp, [1, -2, 0]),
    "powers of any sign": on((5,), lambda x: x**2 + x**3 + x**0 + x**-1),
    "like": on((3,), lambda x: np.full_like(x, x[0]) * np.ones_like(x) + np.full_like(x, 2)),
    "empty_like": on((3,), lambda x: np.positive(x, out=np.empty_like(x))),
    # Products
    "matmul": product(operator.matmul, np.matmul.signature),
    "linalg.matmul": product(np.linalg.matmul, "(m,n),(n,k)->(m,k)"),
    "vecdot": product(np.vecdot, "(n),(n)->()"),
    "vecdot, axis": lambda d: (functools.partial(np.linalg.vecdot, axis=0), (3, 2), (3, 4, 1)),
    **{
        name: product(getattr(np, name), getattr(np, name).signature.replace(" ", ""))
        for name in ("matvec", "vecmat")
        if hasattr(np, name)  # since NumPy 2.2
    },
    "dot": lambda d: (np.dot, d.of((), (3,), (2, 3), (2, 1, 3)), d.of((), (3,), (3, 2), (4, 3, 2))),
    "inner": lambda d: (np.inner, d.of((), (3,), (2, 3)), d.of((), (3,), (4, 2, 3))),
    "outer": lambda d: (np.outer, d.shape(0), d.shape(0)),
    "linalg.outer": lambda d: (np.linalg.outer, (2,), (3,)),
    "linalg.trace": on((2, 3, 4), np.linalg.trace, offset=1),
    "kron": lambda d: (np.kron, d.shape(0), d.shape(0)),
    "cross": lambda d: (functools.partial(np.cross, axisa=0, axisc=d.of(0, 1)), (3, 2), (3,)),
    "linalg.cross": product(np.linalg.cross, "(3),(3)->(3)"),
    "convolve": sliding(np.convolve),
    "correlate": sliding(np.correlate),
    "vdot": lambda d: (np.vdot, (2, 3), (3, 2)),
    "tensordot": lambda d: (
        functools.partial(np.tensordot, axes=d.of(0, 2, (1, 0), ([-1, 0], [1, -1]))),
        (2, 3, 4),
        (3, 4, 2),
    ),
    "linalg.tensordot": lambda d: (np.linalg.tensordot, (2, 3, 4), (3, 4)),
    "einsum": einsum,
    "einsum, lists": lambda d: (
        lambda x, y: np.einsum(x, [..., 30, 1], y, [1, 0]),
        (2, 2, 3),
        (3, 4),
    ),
    "multi_dot": lambda d: (lambda *xs: np.linalg.multi_dot(xs), (2,), (2, 3), (3, 4)),
    "inv": on((2, 3, 3), lambda x: np.linalg.inv(regular(x))),
    "solve": lambda d: (
        lambda a, b: np.linalg.solve(regular(a), b),
        d.of((3, 3), (2, 3, 3)),
        d.of((3,), (3, 2), (2, 3, 1)),
    ),
    "det": lambda d: (np.linalg.det, d.of((1, 1), (3, 3), (2, 4, 4))),
    "matrix_power": of_positive(np.linalg.matrix_power, "n", -2, 0, 1, 5),
    "cholesky": of_positive(np.linalg.cholesky, "upper", False, True),
    "eigh": of_positive(np.linalg.eigh, "UPLO", "L", "U"),
    "eigvalsh": of_positive(np.linalg.eigvalsh, "UPLO", "L", "U"),
    "svd": lambda d: (
        bound(np.linalg.svd, False, d.of(True, True, False)),
        d.of((3, 3), (2, 4, 2), (2, 3)),
    ),
    "pinv": lambda d: (lambda x: np.linalg.pinv(x / 8 + np.eye(*x.shape)), d.of((2, 4), (4, 3))),
    "svdvals": lambda d: (np.linalg.svdvals, d.shape(2)),
    "qr": lambda d: (np.linalg.qr, d.of((3, 3), (2, 4, 2))),
    # Moves
    "compress": on((3, 2), lambda x: (x.compress([1, 0, 1], 0), np.extract(x > 0, x))),
    "apply_along_axis": lambda d: (
        functools.partial(np.apply_along_axis, d.of(np.sum, np.cumsum, np.diag), d.of(0, -1)),
        d.shape(),
    ),
    "partition": along(np.partition, 1, side=2),
    "meshgrid": lambda d: (
        functools.partial(np.meshgrid, sparse=d.of(False, True), indexing=d.of("xy", "ij")),
        *[(2,), (3,), (2, 2)][: d.of(2, 3)],
    ),
    "fftshift": on((3, 4), lambda x: (np.fft.fftshift(x), np.fft.ifftshift(x, 0))),
    "put": putting(np.put, [7, 0, 1], "wrap"),
    "putmask": putting(np.putmask, np.eye(2, 3) == 0),
    "place": putting(np.place, np.eye(2, 3) == 0),
    "index": indexing,
    "setitem": setting,
    "add.at": adding_at,
    "take": along(np.take, [[0, -1], [0, 0]]),
    "take, wrapped": on((2, 3), np.take, [7, -9, 1], -1, mode="wrap"),
    "take_along_axis": on((2, 3), np.take_along_axis, np.array([[0, 0], [2, 1]]), -1),
    "concatenate": joining(np.concatenate),
    "stack": joining(np.stack),
    "joining rows": on((2, 3, 4), lambda x: (np.concatenate(x, -1), np.stack(x, -1))),
    **{
        f.__name__: lambda d, f=f: (lambda x, y: f([x, y, x]), *[d.shape(1, 2)] * 2)
        for f in (np.hstack, np.vstack, np.dstack, np.column_stack)
    },
    "block": lambda d: (lambda x, y: np.block([[x, y], [y, np.eye(2)]]), (2, 2), (2, 2)),
    "append": lambda d: (np.append, d.shape(0), d.shape(0)),
    "insert": lambda d: (lambda x, y: np.insert(x, [0, 2], y, -1), (2, 3), (2, 1)),
    "delete": along(np.delete, 0),
    "split": on((2, 6), np.split, 3, -1),
    "array_split": splitting,
    **{f.__name__: on((2, 2, 4), f, 2) for f in (np.hsplit, np.vsplit, np.dsplit)},
    "unstack": on((2, 3), getattr(np, "unstack", tuple)),  # since NumPy 2.1
    "iteration": on((3, 2), list),
    "reshape": lambda d: (bound(np.reshape, (-1, 2), order=d.of("C", "F")), (2, *d.shape(0))),
    "ravel": lambda d: (lambda x: (x.T.ravel(), x.flatten("F")), d.shape(0)),
    "squeeze": on((1, 3, 1), np.squeeze, -1),
    "expand_dims": on((2, 3), np.expand_dims, (0, -1)),
    "transpose": transposing,
    "swapaxes": on((2, 3, 4), np.swapaxes, -1, 0),
    "moveaxis": on((2, 3, 4), np.moveaxis, (0, -1), (-1, 1)),
    "rollaxis": on((2, 3, 4), np.rollaxis, -1),
    "mT": on((2, 3, 4), lambda x: (x.mT, np.linalg.matrix_transpose(x))),
    "broadcast_to": on((3, 1), np.broadcast_to, (2, 3, 4)),
    "broadcast_arrays": lambda d: (lambda *xs: tuple(np.broadcast_arrays(*xs)), *d.broadcasting(2)),
    **{
        f.__name__: lambda d, f=f: (f, d.shape(0))
        for f in (np.atleast_1d, np.atleast_2d, np.atleast_3d)
    },
    "repeat": along(np.repeat, 2),
    "repeat, counts": on((2, 3), np.repeat, [2, 0, 1], -1),
    "tile": lambda d: (bound(np.tile, d.of(2, (2, 1), (1, 2, 3))), d.shape(0)),
    "roll": along(np.roll, -2),
    "flip": along(np.flip),
    "pad": padding,
    "pad with a constant": on((2, 3), np.pad, [(1, 0), (0, 2)], constant_values=5),
    **{
        f.__name__: on((3, 4), f)
        for f in (np.rot90, np.fliplr, np.flipud, np.tril, np.triu, np.diagflat)
    },
    "diag": lambda d: (bound(np.diag, d.of(-1, 0, 1)), d.shape(1, 2)),
    "diagonal": on((2, 3, 4), lambda x: (x.diagonal(1, -2, -1), np.linalg.diagonal(x))),
    "resize": on((2, 3), np.resize, (4, 4)),
    "windows": windows,
}

# Operands lie between -2 and 2, and these are taken to where the function is smooth and real.
DOMAINS = {
    "log log2 log10 log1p sqrt power float_power": lambda x: abs(x) + 0.25,
    "arcsin arccos arctanh tan": lambda x: x / 2.5,
    "arccosh": lambda x: abs(x) + 1.25,
    "logit": lambda x: x / 5 + 0.5,
}
DOMAINS = {name: domain for names, domain in DOMAINS.items() for name in names.split()}
UFUNCS = [name for names in elementwise.DERIVATIVES for name in names.split() if name != "ldexp"]


def ufunc_named(name):
    return getattr(np, name, None) or getattr(scipy.special, name)


def operands(rng, shapes):
    return [np.asarray(rng.uniform(0.1, 2, x) * rng.choice([-1, 1], x)) for x in shapes]


def ufunc_case(name, d):
    ufunc = ufunc_named(name)
    arrays = operands(d.rng, d.broadcasting(ufunc.nin))
    return ufunc, [np.asarray(DOMAINS.get(name, np.positive)(x)) for x in arrays]


def other_case(name, d):
    function, *shapes = CASES[name](d)
    return function, operands(d.rng, shapes)


@pytest.mark.parametrize("name", UFUNCS)
@FEW
@given(data=st.data())
def test_ufunc(name, data):
    ufunc, arrays = ufunc_case(name, Draws(data))
    check_gradients(ufunc, *arrays)
    if ufunc.nin == 2:
        check_gradients(ufunc.outer, *arrays)
        check_gradients(bound(ufunc, 0.75), arrays[0])


@pytest.mark.parametrize("name", CASES)
@uses_fix
@uses_dot_of_stacks
@FEW
@given(data=st.data())
def test_function(name, data):
    function, arrays = other_case(name, Draws(data))
    check_gradients(function, *arrays)


@pytest.mark.parametrize(
    "name",
    [
        "einsum",
        "matmul",
        "index",
        "setitem",
        "dot",
        "pad",
        "norm",
        "convolve",
        "correlate",
        "quantile",
    ],
)
@uses_dot_of_stacks
@settings(max_examples=4 * settings().max_examples)
@given(data=st.data())
def test_a_function_with_many_forms(name, data):
    function, arrays = other_case(name, Draws(data))
    check_gradients(function, *arrays)


@uses_fix
@uses_dot_of_stacks
def test_every_rule_has_a_case(monkeypatch):
    used = set()

    class Noting(dict):
        def get(self, key):
            used.add(key)
            return super().get(key)

    @settings(max_examples=4)
    @given(st.data())
    def run(name, data):
        traced_gradients(*other_case(name, Draws(data)))

    monkeypatch.setattr(traced, "HANDLERS", Noting(traced.HANDLERS))
    for name in CASES:
        run(name)
    traced_gradients(writing_functions, [np.ones((2, 3)), np.ones(3)])
    missing = set(traced.HANDLERS) - used - {*UFUNCS, "out", "matvec", "vecmat"}
    missing = {key for key in missing if not hasattr(key, "kind")}  # tests/nn has those of nn.
    assert [key for key in missing if not str(key).endswith(".outer")] == []


@pytest.mark.parametrize(
    "wrong",
    [
        lambda g, x: g * np.cos(x) * 1.0001,
        lambda g, x: -g * np.cos(x),
        lambda g, x: g.T * np.cos(x),
        lambda g, x: None,
    ],
)
def test_the_checker_rejects_a_wrong_rule(wrong):
    def sine(rule):
        return autocast.custom_gradient(lambda x: (np.sin(x), lambda g: rule(g, x)))

    (x,) = operands(np.random.default_rng(0), [(3, 3)])
    check_gradients(sine(lambda g, x: g * np.cos(x)), x)
    with pytest.raises(AssertionError, match="operand 0"):
        check_gradients(sine(wrong), x)


# Rule 16, for the cases that are a single operation

SINGLE = """
    sum mean prod max var std cumsum cumprod norm where clip matmul vecdot dot tensordot einsum
    outer index concatenate broadcast_to repeat tile pad windows trace nanmean logaddexp.reduce
    median select convolve det
""".split()


@pytest.mark.parametrize("name", [x for x in UFUNCS if x != "float_power"] + SINGLE)
@uses_dot_of_stacks
@FEW
@given(data=st.data(), dtype=st.sampled_from([F16, BF16]))
def test_a_narrow_gradient_is_rounded_once(name, data, dtype):
    function, arrays = (ufunc_case if name in UFUNCS else other_case)(name, Draws(data))
    if name == "concatenate":
        function = lambda x, y: np.concatenate([x, y])  # noqa: E731
    arrays = [astype(array, dtype) for array in arrays]
    exact = traced_gradients(function, [astype(array, np.float64) for array in arrays])[1]
    for gradient, expected in zip(traced_gradients(function, arrays)[1], exact, strict=True):
        slack = 2e-6 * (1 + np.max(abs(expected), initial=0))
        assert_rounded(as_array(gradient, dtype), expected, dtype, slack)


@pytest.mark.parametrize("name", CASES)
@uses_fix
@uses_dot_of_stacks
@settings(max_examples=2)
@given(data=st.data())
def test_in_a_scope_a_traced_call_gives_what_a_plain_one_does(name, data):
    function, arrays = other_case(name, Draws(data))
    variables = [wrapper(array, F32) for array in arrays]

    def loss():
        return weighted_sum(function(*(v.read_value() for v in variables)))

    with scope(F16), np.errstate(all="ignore"):
        assert_same(autocast.value_and_grad(loss, variables)()[0], loss())


@pytest.mark.parametrize("name", ["max", "mean", "clip", "norm", "repeat", "einsum"])
@FEW
@given(data=st.data())
def test_float32_gradients_stay_float32(name, data):
    function, arrays = other_case(name, Draws(data))
    arrays = [array.astype(F32) for array in arrays]
    exact = traced_gradients(function, [array.astype(np.float64) for array in arrays])[1]
    for gradient, expected in zip(traced_gradients(function, arrays)[1], exact, strict=True):
        np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (np.prod, [2, 0, 3], [0, 6, 0]),
        (np.prod, [0, 0, 3], [0, 0, 0]),
        (np.cumprod, [2, 0, 3], [1, 8, 0]),
        (np.max, [1, 3, 3], [0, 0.5, 0.5]),
        (lambda x: np.maximum(x, 0), [-1, 0, 1], [0, 0.5, 1]),
        (lambda x: np.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (lambda x: np.sqrt(np.maximum(x, 0)), [-1, 4], [0, 0.25]),
        (np.abs, [0], [0]),
        (np.linalg.norm, [0, 0], [0, 0]),
        (np.linalg.norm, [3e150, 4e150], [0.6, 0.8]),
        (np.std, [2, 2], [0, 0]),
        (lambda x: x**0 + x**1 + x**2, [0], [1]),
        (lambda x: 0.0**x, [2], [0]),
        (lambda x: np.hypot(x, 0), [0], [0]),
        (lambda x: np.logaddexp(x, -np.inf), [1], [1]),
        (
            lambda x: np.logaddexp.reduce(np.logaddexp.reduce(x + np.c_[[0, -np.inf]], 1)),
            [1, 1],
            [0.5] * 2,
        ),
        (np.logaddexp.reduce, [-1e19] * 4, [0.25] * 4),
        (np.logaddexp2.reduce, [1e19] * 4, [0.25] * 4),
        (np.logaddexp.reduce, [-np.inf] * 2, [0.5] * 2),
        (np.logaddexp.reduce, [np.inf, 0], [1, 0]),
        (np.logaddexp.accumulate, [-1e19] * 2, [1.5, 0.5]),
        (np.linalg.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
        (np.linalg.eigvalsh, np.eye(2), np.eye(2)),
        (lambda x: np.linalg.eigh(x)[0], np.eye(2), np.eye(2)),
        (np.median, [1, 9, 2, np.inf], [0, 0.5, 0.5, 0]),
        (np.nanmax, [3, np.nan, 3], [0.5, 0, 0.5]),
        (np.tanh, [-1000, 20], [0, 4 * np.exp(-40)]),
        (scipy.special.expit, [-1000, 1000], [0, 0]),
        (lambda x: np.fmax(x, np.nan), [1], [1]),
        (lambda x: autocast.cast(x, "e4m3", saturate=True), [1, 500], [1, 0]),
        (lambda x: x[:0] @ np.ones((0, 2)), [1], [0]),
    ],
)
def test_corners(function, x, expected):
    v = autocast.Variable(np.array(x, np.float64))
    gradient = autocast.value_and_grad(lambda: function(v.read_value()).sum(), v)()[1]
    np.testing.assert_allclose(np.asarray(gradient), expected, rtol=1e-12)


@pytest.mark.parametrize("dtype", [None, BF16], ids=str)
def test_masked_logits_share_a_gradient_of_one(dtype):
    v = wrapper(np.full(4, -1e9, F32))
    with scope(dtype):
        gradient = autocast.value_and_grad(lambda: np.logaddexp.reduce(v), v)()[1]
    assert gradient.tolist() == [0.25] * 4


@quiet
def test_a_determinant_that_is_nan_has_a_gradient_that_is():
    v = autocast.Variable(np.stack([np.eye(2), np.full((2, 2), np.nan)]))
    gradient = autocast.value_and_grad(lambda: np.linalg.det(v).sum(), v)()[1]
    np.testing.assert_allclose(gradient, v.numpy(), atol=1e-15)


@uses_fix
@uses_dot_of_stacks
def test_numpy_s_own_code_never_gets_a_traced_value():
    """How it treats what is not an ndarray changes between releases."""
    found = set()

    def watch(frame, event, _):
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if event == "call" and module.startswith("numpy."):
            # A dispatcher only lists the arguments. Some are in C, and have these for a signature.
            is_dispatcher = "dispatcher" in name or module.endswith("multiarray")
            given = _nest.leaves([*frame.f_locals.values()])
            if not is_dispatcher and traced.Traced in map(type, given):
                found.add(name)

    def run(function, arrays):
        sys.setprofile(watch)
        try:
            traced_gradients(function, arrays)
        finally:
            sys.setprofile(None)

    @settings(max_examples=1)
    @given(st.data())
    def run_case(name, data):
        run(*other_case(name, Draws(data)))

    for name in CASES:
        run_case(name)
    run(writing_functions, [np.ones((2, 3)), np.ones(3)])
    assert found == set()
    run(lambda x: np.iterable(x) * x, [np.ones(2)])
    assert found == {"iterable"}
