"""What the sweep calls: the public functions of other libraries, and arguments to try on them."""

import functools
import importlib
import inspect
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.utils import all_estimators

# Modules are named one by one, so that none that reads, writes or downloads is ever called.
MODULES = {
    "numpy": """. fft lib lib.array_utils lib.scimath lib.stride_tricks linalg ma polynomial
        polynomial.chebyshev polynomial.hermite polynomial.hermite_e polynomial.laguerre
        polynomial.legendre polynomial.polynomial polynomial.polyutils random testing""",
    "scipy": """cluster.hierarchy cluster.vq constants fft fftpack integrate interpolate linalg
        ndimage optimize signal sparse sparse.csgraph sparse.linalg spatial spatial.distance special
        stats stats.contingency stats.mstats""",
    "sklearn": """calibration cluster covariance decomposition feature_selection isotonic
        linear_model manifold metrics metrics.pairwise model_selection neighbors preprocessing utils
        utils.extmath utils.multiclass utils.validation""",
}
WITH_CLASSES = {"numpy.polynomial", "scipy.interpolate", "scipy.sparse", "scipy.spatial"}
PANDAS = "Categorical DataFrame Index Series array cut factorize isna qcut to_numeric unique"


def _pattern(text):
    """Match the dotted names that end in one of the regular expressions in `text`."""
    return re.compile(rf"(.*\.)?({'|'.join(text.split())})")


LEFT_OUT = _pattern(
    # Files, windows, processes and global state.
    r"""save\w* load\w* fromfile fromregex genfromtxt \w*plot\w* dendrogram test info show_\w+
    set_\w+ seterr\w* setbufsize seed printoptions add_\w*doc\w* register_\w+ all_\w+
    numpy\.testing\.(?!assert_)\w+ """
    # Memory that is not set, or is read as bytes; `calls.py` has the cases that have a meaning.
    r"""empty empty_like masked_all\w* as_strided frombuffer fromstring from_dlpack byte_bounds """
    # Answers about the format or the storage, which rightly differ from float32's.
    r"""nextafter spacing ma\.ids shares_memory may_share_memory assert_array_\w+ulp """
    # They crash in float32, or take seconds even on the shorter arguments.
    r"""(herm|herme|lag|leg)(mul|pow) poly2(herm|herme|lag|leg) lagrange pade AAA Voronoi dijkstra
    iterate_structure lp2b[ps] residuez? invresz? zpk2sos convolution_matrix cartesian ellip_normal
    solve_discrete_lyapunov (obl|pro)_cv bws_test fisher_exact multiscale_graphcorr
    (matrix|multivariate)_t stats\.(matrix|multivariate)_normal kendalltau_seasonal mean_shift
    MeanShift dict_learning_online \w*DictionaryLearning \w*SparsePCA GraphicalLassoCV TSNE MDS
    LatentDirichletAllocation TheilSenRegressor (RandomForest|GradientBoosting|MLP)Regressor
    ExtraTrees\w+"""
)

# Their time grows so fast with the length that they get only the shorter arguments.
SLOW = _pattern(
    r"""numpy\.polynomial\..* \w*roots poly scipy\.(cluster\.hierarchy|optimize)\..* kmeans2
    scipy\.spatial\.[A-Z]\w+ Rbf RBFInterpolator ndimage\.(convolve|correlate) find_peaks_cwt
    findfreqs freqs (tf|sos|zpk)2\w+ lfilter_zi lfiltic lombscargle minimum_phase vectorstrength
    \w+slopes mstats\.kendalltau anderson_ksamp sklearn\.(cluster|feature_selection|manifold)\..*
    fast_mcd davies_bouldin_score silhouette_\w+ sklearn\.[A-Z]\w+(?<!Scaler)"""
)


class Function(NamedTuple):
    call: Callable
    arities: range  # how many arguments to try
    keywords: dict
    has_axis: bool = False


def _inputs(length):
    rng = np.random.default_rng(0)
    labels, square = np.arange(length) % 2, rng.uniform(-1, 1, (8, 8))
    x, y, z, w = rng.uniform(0.5, 1.5, (4, length))
    return {
        "x": x,
        "y": (x + y) / 2,
        "z": z,
        "w": w,
        "scores": rng.uniform(0.05, 0.7, length) + labels / 4,
        "labels": labels,
        "matrix": rng.uniform(0.5, 1.5, (length, 4)) + 2 * labels[:, None] * [1, 0, 1, 0],
        "spd": square @ square.T / 4 + np.eye(8),
        "square": square + 3 * np.eye(8),
        "image": rng.uniform(0, 1, (24, 32)),
        "rising": np.cumsum(rng.uniform(0.5, 1.5, 8)),
        "short": rng.uniform(0.2, 0.9, 8),
        "three": 3,
        "half": 0.5,
    }


# A sum of 3000 values near 1 stalls in float16 at 2048, and in bfloat16 at 256.
LONG, SHORT = 3000, 320
INPUTS = {length: _inputs(length) for length in (LONG, SHORT)}
SIGNATURES = [
    signature.split()
    for signature in """
        x, scores, matrix, spd, image, short,
        x y, labels scores, matrix labels, matrix x, spd square, spd short, image spd,
        rising short, x three, matrix three, image three, x half, three x, x short, x x,
        x y z, x y scores, scores x y, x y three, x rising short, short rising x, short short x,
        rising short three, matrix labels three, spd square spd, x three three,
        x y z w, x y z scores, scores x y z, spd square spd spd, x y z w scores
    """.split(",")
]


def _describe(function):
    if isinstance(function, np.ufunc):
        return Function(function, range(function.nin, function.nin + 1), {})
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return Function(function, range(1, 4), {})
    positional = [x for x in parameters.values() if x.kind < x.VAR_POSITIONAL]
    required = sum(x.default is x.empty for x in positional)
    open_ended = not required or any(x.kind == x.VAR_POSITIONAL for x in parameters.values())
    arities = range(max(required, 1), required + 1 + 2 * open_ended)
    seeds = [name for name in ("rng", "random_state", "seed") if name in parameters]
    return Function(function, arities, dict.fromkeys(seeds[:1], 0), "axis" in parameters)


def _fit_and_use(estimator_class, data, *target):
    estimator = estimator_class()
    if "random_state" in estimator.get_params():
        estimator.set_params(random_state=0)
    estimator.fit(data, *target)
    methods = [name for name in ("transform", "predict") if hasattr(estimator, name)]
    return [getattr(estimator, name)(data) for name in methods] or estimator


def _draw(method, *arguments):
    return getattr(np.random.default_rng(0), method)(*arguments)


def _public_names(module):
    if hasattr(module, "__all__"):
        return module.__all__
    owners = {name: getattr(thing, "__module__", None) for name, thing in vars(module).items()}
    return [name for name, owner in owners.items() if str(owner).startswith(module.__name__)]


def _module_functions():
    for package, parts in MODULES.items():
        for part in parts.split():
            module = importlib.import_module(f"{package}.{part}".rstrip("."))
            for name in sorted(_public_names(module)):
                thing = vars(module).get(name)  # `getattr` raises for experimental names
                unwanted = inspect.isclass(thing) and module.__name__ not in WITH_CLASSES
                if callable(thing) and not unwanted and not name.startswith("_"):
                    yield f"{module.__name__}.{name}", thing
    pandas = importlib.import_module("pandas")
    yield from ((f"pandas.{name}", getattr(pandas, name)) for name in PANDAS.split())


@functools.cache
def functions():
    """Return every Function by its dotted name. One with several names is there once."""
    found, seen = {}, set()
    for name, function in _module_functions():
        if id(function) not in seen and not LEFT_OUT.fullmatch(name):
            found[name] = _describe(function)
        seen.add(id(function))
    for name in dir(np.random.Generator):
        if not name.startswith("_"):
            call = functools.partial(_draw, name)
            found[f"numpy.random.Generator.{name}"] = Function(call, range(1, 4), {})
    for name, estimator_class in all_estimators():
        call = functools.partial(_fit_and_use, estimator_class)
        found[f"sklearn.{name}"] = Function(call, range(1, 3), {})
    return {name: function for name, function in found.items() if not LEFT_OUT.fullmatch(name)}


def attempts(function):
    """Yield the ways to call a function: in words, as arguments by length, and as keywords."""
    for signature in SIGNATURES:
        if len(signature) in function.arities:
            # NumPy adds pairwise along the last axis, so it is down the first that sums stall.
            axis = {"axis": 0} if function.has_axis and signature[0] == "matrix" else {}
            words = ", ".join(signature) + ", axis=0" * len(axis)
            arguments = {n: [inputs[key] for key in signature] for n, inputs in INPUTS.items()}
            yield words, arguments, function.keywords | axis
