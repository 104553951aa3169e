"""Context managers whose clean-up no signal can skip.

A signal's handler, such as the one that raises KeyboardInterrupt, runs on entry to a Python
function, at a backward jump, or after a call. So an ``__exit__`` written in Python can fail before
its first line. On Python 3.14, an ``__enter__`` written in C can also fail after its work is done.
So these enter in Python, with no call after the work, and leave by callables written in C.
"""

import _thread
import functools
import io
import operator
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class RLock(_thread.RLock):  # type: ignore[misc]
    """A `threading.RLock` that no ``with`` statement leaves held."""

    __slots__ = ()

    def __enter__(self) -> None:  # type: ignore[override]
        for _ in iter(self.acquire, None):  # A handler could run after a plain call.
            break


class Exit(io.IOBase):
    """Lends out a file's ``__exit__``, which is in C, ignores its arguments and calls `close`."""

    __slots__ = ("close",)
    closed = True  # A file that is open would be closed again when it is collected.


class _ExitMethod(property):
    def __call__(self, manager: object, *exception: object) -> None:
        """Serve `contextlib.ExitStack`, which takes the method from the class."""
        self.__get__(manager)(*exception)


# This is the ``__exit__`` of a class whose instances have an `Exit` as their `_exit`.
EXIT_METHOD: Callable[..., None] = _ExitMethod(operator.attrgetter("_exit.__exit__"))


class Unwinding(Generic[T]):
    """What a function under `unwinding` returns: a context for one use, or a decorator."""

    __slots__ = ("_again", "_exit", "_steps")

    _again: tuple[Callable[..., "Unwinding[T]"], tuple[Any, ...], dict[str, Any]]
    _exit: Exit
    _steps: Iterator[T] | None

    def __enter__(self) -> T:
        steps, self._steps = self._steps, None
        for value in steps or ():  # A handler could run after a call of `next`.
            return value
        raise RuntimeError(
            "this context has been entered before: repeat the call that gave it, as in "
            "`with strategy.scope():`"
        )

    __exit__ = EXIT_METHOD

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        make, own_args, own_kwargs = self._again

        @functools.wraps(function)
        def decorated(*args: P.args, **kwargs: P.kwargs) -> R:
            with make(*own_args, **own_kwargs):
                return function(*args, **kwargs)

        return decorated


def unwinding(generator: Callable[P, Iterator[T]]) -> Callable[P, Unwinding[T]]:
    """Like `contextlib.contextmanager`, but a ``finally`` around the ``yield`` is always reached.

    A handler can still run after each call in that clause, so its first call should do the work.
    The generator is not told of the block's exception.
    """

    @functools.wraps(generator)
    def make(*args: Any, **kwargs: Any) -> Unwinding[T]:
        context: Unwinding[T] = Unwinding()  # An `__init__` would add a sixth to its cost.
        context._again, context._exit = (make, args, kwargs), Exit()
        context._steps = steps = generator(*args, **kwargs)
        context._exit.close = functools.partial(next, steps, None)  # type: ignore[method-assign]
        return context

    return make
