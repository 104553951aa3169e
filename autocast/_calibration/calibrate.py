"""`calibrate`."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, SupportsFloat, TypeVar

import numpy as np

from autocast import _arguments, _nest
from autocast._bars import bar_class
from autocast._calibration import fitting, weights
from autocast._calibration.allocation import Frontier
from autocast._calibration.job import Job, Step
from autocast._calibration.measures import measure_for
from autocast._calibration.probing import probe
from autocast._calibration.result import Calibration, Choice
from autocast._calibration.statistics import Layout
from autocast._calibration.weights import Weight
from autocast._nest import Nest

Input = TypeVar("Input")

_HELD_OUT = 5  # One input in so many is.
_SPARE_BITS = 0.04  # So many bits a weight may go to keep the smallest tensors in float32.
_FEW_VALUES = 256  # The error of fewer output values than this may be small by chance.
_CLOSE = 1.0025  # A search need not go on between two sizes in this ratio.
_STAGES = {"watching": 5, "fitting": 35, "probing": 55, "checking": 5}  # per cent of the time


def _split(inputs: Iterable[Any]) -> tuple[dict[int, Any], dict[int, Any]]:
    """Return the inputs to fit and those to hold out, by their places."""
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        raise TypeError(
            f"inputs must be a list of arguments for the function, got {type(inputs).__name__}: "
            "pass [x0, x1, ...], where each may be a batch"
        )
    fitted = dict(enumerate(inputs))
    if (count := len(fitted)) < 2:
        raise ValueError(
            f"too few inputs: got {count}, and need at least 2, since some are kept out of the "
            "fitting to measure the error. Split a batch or a text into several"
        )
    held_out = {place: fitted.pop(place) for place in range(count - 1, 0, -_HELD_OUT)[::-1]}
    return fitted, held_out


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], Step]]:
    """Yield a function that starts a stage."""
    layout = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}]"
    options = {"bar_format": layout, "miniters": 0, "smoothing": 0, "disable": sys.stderr is None}
    with bar_class()(desc="Calibrating", total=100, **options) as bar:

        def start(stage: str) -> Step:
            before = sum([*_STAGES.values()][: [*_STAGES].index(stage)])
            bar.set_description_str(f"Calibrating, {stage}", refresh=False)
            bar.update(before - bar.n)
            return lambda share: bar.update(min(share * _STAGES[stage], 100 - bar.n))

        yield start
        bar.set_description_str("Calibrated", refresh=False)
        bar.update(100 - bar.n)


def _layouts(found: list[Weight]) -> dict[Weight, Layout]:
    """Return those of the weights that are worth quantizing, and can be."""
    spare, kept = _SPARE_BITS * sum(w.master.size for w in found), set()
    for weight in sorted(found, key=lambda w: w.master.size):
        spare -= 32 * weight.master.size
        if spare >= 0 or not weight.master.ndim or not fitting.is_finite(weight.master):
            kept.add(weight)
    return {weight: weight.survey.layout() for weight in found if weight not in kept}


def _bisect(sizes: list[float], is_good: Callable[[int], bool]) -> int:
    """Return the first point that is good, or else the last."""
    bad, good = -1, len(sizes) - 1
    while good - bad > 1 and sizes[good] > _CLOSE * sizes[bad + 1]:
        middle = (bad + good) // 2
        bad, good = (bad, middle) if is_good(middle) else (middle, good)
    return good


def _choice(weight: Weight, candidate: fitting.Candidate, layout: Layout | None) -> Choice:
    survey, name = weight.survey, candidate.format
    axis = layout.summed[-1] if layout and "float" not in name else None
    uses = ["products"] * bool(survey.work) + ["other"] * survey.has_other_uses
    use = ", ".join(uses) or ("other" if survey.reads else "none")
    shape = weight.master.shape
    return Choice(weight.names[0], shape, name, axis, candidate.nbytes, use, weight.alone)


def _require_size(bits: float, least: float) -> None:
    if least > bits:
        raise ValueError(
            f"cannot reach {bits:g} bits a weight: the best is {math.ceil(least * 100) / 100:.2f}, "
            "with each weight in its smallest format, and short rows padded to blocks of 32. Ask "
            "for that or more"
        )


def calibrate(
    fn: Callable[[Input], object],
    variables: Nest,
    inputs: Iterable[Input],
    *,
    bits: float | None = None,
    tolerance: float | None = None,
    error: Literal["relative", "kl"] | Callable[[Any, Any], SupportsFloat] = "relative",
) -> Calibration:
    """Quantize a function's weights, with formats and codes that are chosen from measured error.

    The function's products give each weight's block axis, and the inputs that its codes are fitted
    to. Runs with one weight quantized at a time decide which get more bits. The variables are left
    as they were, even if `fn` writes to them or is interrupted. On one machine, the same call gives
    the same bytes. A progress bar shows on stderr.

    Parameters
    ----------
    fn
        Any NumPy code that reads `variables`. It is called as ``fn(x)`` in a float32 scope, many
        times for each input, and must give the same output each time.
    variables
        A nest of variables, as from `as_variables`, `wrap_weights` or a layer's `weights`.
    inputs
        Two or more arguments for `fn`, like those that it will meet. The last is held out of the
        fitting, and so is every fifth before it.
    bits
        The mean size of all float weights, with scales and padding, within which to find the least
        error. It can be 4.3 or more; rows shorter than 32 raise that floor.
    tolerance
        In place of `bits`: the error within which to find the least size, by bisection. The
        held-out inputs decide where that stops, so other inputs may come out over it. If their
        outputs have under 256 values, the predicted error must be within it too.
    error
        ``"relative"`` is the norm of the output's error over its own, for all its floats but masks.
        ``"kl"`` is the mean KL divergence from float32's predictions, for logits on the last axis.
        A function gets the output and float32's, and is averaged over the inputs; less is better.
        It is also tried halfway between the two outputs.

    Returns
    -------
    Calibration
        With `weights`, to run or `save`, and `formats`, `bits`, `error` and `plot()`.

    Raises
    ------
    ValueError
        Unless just one of `bits` and `tolerance` is given; if there are too few inputs; if `fn` is
        not repeatable, keeps a copy of a variable, uses none, or gives NaN or no floats to measure;
        or if the goal is out of reach, in which case the message has the best that was reached.
    TypeError
        If `fn` is not callable, `inputs` is a string, a mapping or not iterable, the output has
        objects that `error` cannot measure, or an `error` function does not return a number.

    Notes
    -----
    The formats are mxfp4, iq4_nl, q5_0, q8_0, float16, bfloat16 and float32. The smallest tensors
    stay in float32 while that costs under 0.04 bits a weight, and so do those with NaN or infinity.

    `fn` runs a few times on each input, and then once for each weight on as many inputs as 10¹³
    multiplications allow. If one input is more than that, weights of one shape whose names differ
    only in numbers are tried together. The moments of the products' inputs are gathered for a third
    of the masters' size at a time, and the codes of all formats take another 0.7 of it.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> params = autocast.as_variables({"w": rng.normal(size=(64, 8))})
    >>> result = calibrate(lambda x: x @ params["w"], params, rng.normal(size=(5, 9, 64)), bits=6)
    >>> result.weights
    {'w': QuantizedArray(shape=(64, 8), format='q5_0', axis=0)}
    """
    if not callable(fn):
        raise TypeError(f"expected a function of one input, got {fn!r:.60}: pass it first")
    if (bits is None) == (tolerance is None):
        raise ValueError(
            f"expected one goal, got bits={bits} and tolerance={tolerance}: give a size such as "
            "bits=5, or an error such as tolerance=0.01"
        )
    bits = None if bits is None else _arguments.number("bits", bits, "(0, inf)")
    limit = 0 if tolerance is None else _arguments.number("tolerance", tolerance, "(0, inf)")
    variables = _nest.opened(variables)
    job = Job(fn, found := weights.weights_in(variables), measure_for(error), *_split(inputs))
    count, constant = weights.constants_in(variables)
    count += sum(weight.master.size for weight in found)

    with _progress() as start:
        job.survey(start("watching"))
        layouts = _layouts(found)
        if bits is not None:
            least = (fitting.least_bytes(w.master, layouts.get(w)) for w in found)
            _require_size(bits, 8 * (constant + sum(least)) / count)
        job.fit(layouts, start("fitting"))
        predict = probe(job, start("probing"))

        step = start("checking")
        frontier = Frontier(
            [[x.nbytes for x in w.candidates] for w in found], [*map(Weight.effects, found)]
        )
        sizes, errors = (8 * (constant + frontier.sizes) / count).tolist(), {}

        def chosen_at(point: int) -> dict[Weight, fitting.Candidate]:
            return {w: w.candidates[i] for w, i in zip(found, frontier.choices(point), strict=True)}

        def error_at(point: int) -> float:
            if point not in errors:
                errors[point] = job.error_of(chosen_at(point))
                step(0.1)
            return errors[point]

        def is_good(point: int) -> bool:
            is_luck = job.held_out_values < _FEW_VALUES and predict(frontier.costs[point]) > limit
            return not is_luck and error_at(point) <= limit

        if bits is not None:
            _require_size(bits, sizes[0])
            point = int(np.searchsorted(sizes, bits, "right")) - 1
            limit = sys.float_info.max
        else:
            point = _bisect(sizes, is_good)
        if not error_at(point) <= limit:
            raise ValueError(
                f"cannot reach the goal: the best is an error of {errors[point]:.3g}, at "
                f"{sizes[point]:.2f} bits a weight. Allow more {'bits' if bits else 'error'}"
            )
        chosen = chosen_at(point)
        shown = (frontier.costs > 1e-20) & (np.array(sizes) <= max(9, sizes[point]))
        return Calibration(
            weights.nest_with(variables, chosen),
            weights.formats_of(chosen),
            sizes[point],
            errors[point],
            [_choice(w, x, layouts.get(w)) for w, x in chosen.items()],
            job.measure.name,
            (len(job.fitted), len(job.held_out)),
            (np.array(sizes)[shown].tolist(), [*map(predict, frontier.costs[shown])]),
            [(sizes[each], x) for each, x in errors.items()],
        )
