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
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import numpy as np

from autocast import _nest
from autocast._autodiff.gradients import Trace, without_warnings
from autocast._autodiff.tape import RECOMPUTATION, Pullback
from autocast._autodiff.threads import trace_served
from autocast._autodiff.traced import Traced, is_live
from autocast._context import JOURNAL, OBSERVER, TRACER, setting
from autocast._numerics.dispatch.operands import as_plain, plain
from autocast._numerics.dispatch.quantized import QuantizedArray
from autocast._numerics.kernels.frozen import checksum, is_frozen
from autocast._variables.journal import FirstRun, Repeat

P = ParamSpec("P")
R = TypeVar("R")

_Step = tuple[str, int, Any]  # an operation's name, its number of pullbacks, and its result's marks
_COPIED = 1 << 16  # bytes


def _marks(value: Any) -> Any:
    """Return what tells a value from another, all but surely."""
    if type(value) is QuantizedArray:
        return value.shape
    array = as_plain(value)
    return array.dtype, array.shape, is_frozen(array) or checksum(array)


def _preserved(leaf: Any) -> Callable[[contextlib.ExitStack], Any]:
    """Return a function that gives an argument as it is now, until the stack is unwound.

    It gives the same object where it can, because layers know a value's mask by its identity.
    """
    if is_live(leaf):
        then = Traced(leaf._value, leaf._tape, leaf._node)
        then._take_over(leaf)
        return lambda stack: stack.enter_context(_standing_for(leaf, then))
    if type(plain(leaf)) is np.ndarray and leaf.nbytes <= _COPIED:
        copy = leaf.copy("K")
        return lambda _: leaf if _bytes(leaf) == _bytes(copy) else copy.copy("K")
    return lambda _: leaf


def _bytes(array: Any) -> bytes:
    return as_plain(array).tobytes()


@contextlib.contextmanager
def _standing_for(value: Traced, then: Traced) -> Iterator[Traced]:
    """Undo the writes to `value` for a while, and keep new ones from its views and its base."""
    now, links = Traced(value._value, value._tape, value._node), (value._source, value._views)
    now._take_over(value)
    value._take_over(then)
    value._source, value._views = None, []
    try:
        yield value
    finally:
        value._take_over(now)
        value._source, value._views = links


class _SecondRun:
    """Collects the pullbacks of the steps that the first run took."""

    drops_pullbacks = False

    def __init__(self, fn: Callable[..., Any], steps: list[_Step], reads: Repeat) -> None:
        self._name = getattr(fn, "__qualname__", type(fn).__name__)
        self._expected, self._reads = iter(steps), reads
        self._pullbacks: list[Pullback] = []

    def exchange(self, name: str, value: Any, pullbacks: list[Pullback]) -> list[Pullback]:
        if self._reads.is_open:
            if next(self._expected, None) != (name, len(pullbacks), _marks(value)):
                raise self._differs(f"at {name}")
            self._pullbacks += reversed(pullbacks)
        return pullbacks

    def pullbacks(self) -> list[Pullback]:
        """Return them all, so that the first that the backward pass calls is the last."""
        if (missing := next(self._expected, None)) is not None:
            raise self._differs(f"with no {missing[0]}")
        return self._pullbacks

    def _differs(self, where: str) -> RuntimeError:
        return RuntimeError(
            f"{self._name} gave another result ({where}) when recompute ran it again for the "
            "backward pass, so its gradient would be wrong. It must draw no random numbers of its "
            "own, and use nothing that changes later, such as a cache, a buffer or a loop's "
            "variable: make those values outside it, and pass each call its own as arguments."
        )


class _Call:
    """The first run of a function, and what is needed for a second."""

    def __init__(self, trace: Trace, fn: Callable[..., Any], arguments: Any) -> None:
        self._trace, self._fn, self._reopened = trace, fn, trace.bookmark()
        self._arguments = _nest.map_leaves(_preserved, arguments)
        self._context, self._outer = contextvars.copy_context(), RECOMPUTATION.get()
        self.reads = FirstRun()
        self._steps: list[_Step] = []
        self._count = 0
        self._pullbacks: list[Pullback] = []

    @property
    def drops_pullbacks(self) -> bool:
        return self.reads.is_open

    def exchange(self, name: str, value: Any, pullbacks: list[Pullback]) -> list[Pullback]:
        if not self.reads.is_open:  # in a task that has outlived the call
            return pullbacks
        self._steps.append((name, len(pullbacks), _marks(value)))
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
        run = _SecondRun(self._fn, self._steps, reads := Repeat(self.reads))
        with (
            self._reopened(),
            without_warnings(),  # The first run has given them.
            setting(TRACER, self._trace),
            setting(RECOMPUTATION, run),
            setting(JOURNAL, reads),
            contextlib.closing(reads),
            contextlib.ExitStack() as stack,
        ):
            args, kwargs = _nest.map_leaves(lambda preserved: preserved(stack), self._arguments)
            self._fn(*args, **kwargs)
        return run.pullbacks()


def _call(fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    # An audit would count each operation twice.
    if (trace := trace_served()) is None or OBSERVER.get() is not None:
        return fn(*args, **kwargs)
    call = _Call(trace, fn, (args, kwargs))
    with setting(RECOMPUTATION, call), setting(JOURNAL, call.reads), contextlib.closing(call.reads):
        return fn(*args, **kwargs)


def recompute(fn: Callable[P, R]) -> Callable[P, R]:
    """Return a function like `fn` that saves only its arguments for the backward pass.

    That pass calls `fn` again for the values in between, which trades time for memory. The results
    and the gradients have the same bits as those of `fn`. Outside a gradient, and in an `audit`,
    it just calls `fn`.

    The second call has the scope of the first, and reads variables as the first did, so dropout
    layers draw the same masks. Its writes to variables, its `add_loss` and its summaries are
    dropped. Other side effects, such as a `print`, happen twice.

    Parameters
    ----------
    fn
        A function, a method or a layer. It may use variables and traced values that are not among
        its arguments. What it hands to other threads is saved as usual.

    Returns
    -------
    function
        It takes the arguments of `fn`. A layer that holds it in an attribute holds the layer `fn`.

    Raises
    ------
    TypeError
        If `fn` cannot be called, or is a generator or coroutine function.
    RuntimeError
        In the backward pass, if the second call computes anything else than the first did. That
        happens with a random generator of your own, or a plain array that has changed since.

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
    if not inspect.isfunction(fn):  # Unlike a closure, this is copied and pickled with its layer.
        return functools.update_wrapper(functools.partial(_call, fn), fn, updated=())

    @functools.wraps(fn)
    def recomputed(*args: P.args, **kwargs: P.kwargs) -> R:
        return _call(fn, *args, **kwargs)  # type: ignore[no-any-return]

    return recomputed
