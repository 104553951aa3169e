"""`recompute`.

The function is recorded as any other is, but the tape gets stand-ins for its pullbacks, and so
holds none of its values. The first stand-in that the backward pass calls runs the function again,
which makes the real ones in the same order. The graph is the first run's, so the gradients have the
same bits as without `recompute`, and also reach what the function took from a closure or handed
out by a side effect.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from autocast._autodiff.arguments import Arguments
from autocast._autodiff.gradients import Trace, without_warnings
from autocast._autodiff.tape import ALWAYS_COPIED, RECOMPUTATION, Pullback
from autocast._autodiff.threads import trace_served
from autocast._context import JOURNAL, OBSERVER, TRACER, setting
from autocast._numerics.dispatch.operands import as_plain
from autocast._numerics.dispatch.quantized import QuantizedArray
from autocast._numerics.kernels.frozen import checksum, is_frozen
from autocast._objects import Wrapper
from autocast._variables.journal import Noting, Repeating

P = ParamSpec("P")
R = TypeVar("R")

_Step = tuple[str, int, int]  # an operation's name, its number of pullbacks, and a fingerprint


def _fingerprint(value: Any) -> object:
    """Return what tells an operand or a setting from another, all but surely."""
    if type(value) is QuantizedArray:
        return value.shape, value.axis, checksum(value.to_blocks())
    if isinstance(value, np.ndarray) and not (array := as_plain(value)).dtype.hasobject:
        # A small array may be a copy, in another layout.
        is_small = array.nbytes <= ALWAYS_COPIED
        return array.dtype, array.shape, array.tobytes() if is_small else checksum(array)
    return repr(value) if isinstance(value, int | float | np.generic | list | slice) else None


class _Steps:
    """Sums up each operation, so that two runs can be compared.

    Results alone would not do. With weights of zero, any operands give the same result.
    """

    def __init__(self) -> None:
        self._noted = 0

    def note(self, value: Any) -> None:
        self._noted = hash((self._noted, _fingerprint(value)))

    def _step(self, name: str, value: Any, pullbacks: list[Pullback]) -> _Step:
        # What is frozen is a view of a variable, which the journal vouches for.
        if type(value) is not QuantizedArray and not is_frozen(as_plain(value)):
            self.note(value)
        noted, self._noted = self._noted, 0
        return name, len(pullbacks), noted


class _SecondRun(_Steps):
    """Collects the pullbacks of the steps that the first run took."""

    drops_pullbacks = False

    def __init__(self, fn: Callable[..., Any], steps: list[_Step], reads: Repeating) -> None:
        super().__init__()
        self._fn, self._expected, self._reads = fn, iter(steps), reads
        self._pullbacks: list[Pullback] = []

    def exchange(self, name: str, value: Any, pullbacks: list[Pullback]) -> list[Pullback]:
        if self._reads.is_open:
            if next(self._expected, None) != self._step(name, value, pullbacks):
                raise self._differs(f"at {name}")
            self._pullbacks += reversed(pullbacks)
        return pullbacks

    def run(self, args: Any, kwargs: Any) -> list[Pullback]:
        """Return the pullbacks, so that the first that the backward pass calls is the last."""
        try:
            self._fn(*args, **kwargs)
        except (LookupError, TypeError, ValueError) as error:
            raise self._differs(f"it raised {error!r}") from error
        if (missing := next(self._expected, None)) is not None:
            raise self._differs(f"with no {missing[0]}")
        return self._pullbacks

    def _differs(self, where: str) -> RuntimeError:
        name = getattr(self._fn, "__qualname__", type(self._fn).__name__)
        return RuntimeError(
            f"{name} gave another result ({where}) when recompute ran it again for the backward "
            "pass, so its gradient would be wrong. Pass as an argument each value that differs "
            "between its calls, such as a loop's variable or a seed in place of a generator. Write "
            "to no plain array that it is given or uses: make a new one."
        )


class _FirstRun(_Steps):
    """The first run of a function, and what is needed for a second."""

    def __init__(self, trace: Trace, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        super().__init__()
        self._trace, self._fn, self._reopened = trace, fn, trace.bookmark()
        self._arguments, self._reads = Arguments(fn, args, kwargs), Noting()
        self._context, self._outer = contextvars.copy_context(), RECOMPUTATION.get()
        self._steps: list[_Step] = []
        self._count = 0
        self._pullbacks: list[Pullback] = []

    def run(self, args: Any, kwargs: Any) -> Any:
        try:
            with setting(RECOMPUTATION, self), setting(JOURNAL, self._reads):
                return self._fn(*args, **kwargs)
        finally:
            self._reads.close()
            self._arguments.note_assigned()

    @property
    def drops_pullbacks(self) -> bool:
        return self._reads.is_open

    def note(self, value: Any) -> None:
        super().note(value)
        if self._outer is not None:
            self._outer.note(value)

    def exchange(self, name: str, value: Any, pullbacks: list[Pullback]) -> list[Pullback]:
        if not self._reads.is_open:  # This is a task that has outlived the call.
            return pullbacks
        self._steps.append(self._step(name, value, pullbacks))
        self._count += len(pullbacks)
        places = range(self._count - len(pullbacks), self._count)[::-1]
        stand_ins: list[Pullback] = [functools.partial(self._pull, place) for place in places]
        return stand_ins if self._outer is None else self._outer.exchange(name, value, stand_ins)

    def _pull(self, place: int, gradient: Any) -> Any:
        """Call a pullback, and let go of it and of those that the backward pass has left out."""
        if place >= len(self._pullbacks):
            self._pullbacks = self._context.copy().run(self._run_again)
        del self._pullbacks[place + 1 :]
        return self._pullbacks.pop()(gradient)

    def _run_again(self) -> list[Pullback]:
        second = _SecondRun(self._fn, self._steps, reads := Repeating(self._reads))
        with (
            self._reopened(),
            without_warnings(),  # The first run has given them.
            setting(TRACER, self._trace),
            setting(RECOMPUTATION, second),
            setting(JOURNAL, reads),
            contextlib.closing(reads),
            self._arguments.as_they_were(reads.originals) as (args, kwargs),
        ):
            return second.run(args, kwargs)


def _call(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    # An audit would count each operation twice.
    if (trace := trace_served()) is None or OBSERVER.get() is not None:
        return fn(*args, **kwargs)
    return _FirstRun(trace, fn, args, kwargs).run(args, kwargs)


class _Recomputed(Wrapper):
    """Unlike a closure, this is copied and pickled with its layer, and shows that one's weights."""

    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self.__wrapped__, args, kwargs)

    def __reduce_ex__(self, protocol: object) -> Any:
        return recompute, (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"recompute({self.__wrapped__!r})"


def recompute(fn: Callable[P, R]) -> Callable[P, R]:
    """Return a function like `fn` that saves only its arguments for the backward pass.

    That pass calls `fn` again for the values in between, which trades time for memory. The results
    and the gradients have the same bits as those of `fn`. Outside a gradient, and in an `audit`,
    it just calls `fn`.

    The second call has the scope of the first, and reads variables as the first did, so dropout
    layers draw the same masks. Its writes to variables, its `add_loss` and its summaries are
    dropped. It gets the arguments as they were, with plain arrays read-only, and what it assigns
    to the attributes of `self` or of another argument is undone. Any other side effect happens
    again, and the calls come in reverse order. So return new state, and do not store it deeper.

    Parameters
    ----------
    fn
        A function, a method or a layer. It may use variables and traced values that are not among
        its arguments. What it hands to other threads is saved as usual.

    Returns
    -------
    function
        It takes the arguments of `fn`, and has its attributes. So a model that holds it has the
        weights of `fn`, under the same paths. For a `Sequential`, put it in a `layers.Lambda`.

    Raises
    ------
    TypeError
        If `fn` cannot be called, or is a generator or coroutine function.
    RuntimeError
        In the backward pass, if the second call computes anything else than the first did. That
        happens with a random generator of your own, a closure over a loop's variable, a write to
        a plain argument, or a plain array that has changed since (an argument of up to 64 KB may).

    Examples
    --------
    >>> w = autocast.as_variables(np.array([0.5, 2.0]))
    >>> block = recompute(lambda x: np.square(x * w))
    >>> autocast.value_and_grad(lambda: block(block(1.0)).sum(), w)()
    (np.float32(64.015625), array([1.875e-01, 1.920e+02], dtype=float32))
    """
    is_lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if not callable(fn) or any(test(fn) for test in is_lazy):
        raise TypeError(
            f"expected a function that returns its result, got {fn!r:.60}: write "
            "recompute(fn)(*args), with a plain function"
        )
    if not inspect.isfunction(fn):
        return _Recomputed(fn)
    return functools.wraps(fn)(lambda *args, **kwargs: _call(fn, args, kwargs))
