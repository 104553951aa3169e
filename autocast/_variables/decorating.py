"""Runs a function's body in a scope of its own, even if the body is suspended and resumed."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from typing import Any, TypeVar, cast

from autocast._numerics.state import SCOPE, Frame

F = TypeVar("F", bound=Callable[..., Any])


@dataclasses.dataclass
class Call:
    """One call: the scopes that its body has open, its arguments, and what its results undergo."""

    frame: Frame
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    finish: Callable[[Any], Any] = lambda result: result

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        callers = SCOPE.get()
        SCOPE.set(self.frame)
        try:
            yield
        finally:
            self.frame = SCOPE.get()
            SCOPE.set(callers)


def decorate(function: F, begin: Callable[[tuple[Any, ...], dict[str, Any]], Call]) -> F:
    """Wrap `function` in one of the same kind, whose calls go as `begin` says."""
    if isinstance(function, staticmethod | classmethod):
        return cast(F, type(function)(decorate(function.__func__, begin)))
    if not callable(function) or isinstance(function, type):
        raise TypeError(
            f"expected a function to decorate, got {function!r}: decorate functions and methods, "
            "and give options by keyword"
        )

    def plain(*args: Any, **kwargs: Any) -> Any:
        call = begin(args, kwargs)
        with call.running():
            result = function(*call.args, **call.kwargs)
        return call.finish(result)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        call = begin(args, kwargs)
        with call.running():
            result = await function(*call.args, **call.kwargs)
        return call.finish(result)

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        call = begin(args, kwargs)
        body = function(*call.args, **call.kwargs)
        resume, message = body.send, None
        while True:
            try:
                with call.running():
                    item = resume(message)
            except StopIteration as stop:
                return call.finish(stop.value)
            try:
                resume, message = body.send, (yield call.finish(item))
            except BaseException as error:  # GeneratorExit too, so that clean-up has the scope
                resume, message = body.throw, error

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        call = begin(args, kwargs)
        body = function(*call.args, **call.kwargs)
        resume, message = body.asend, None
        while True:
            try:
                with call.running():
                    item = await resume(message)
            except StopAsyncIteration:
                return
            try:
                resume, message = body.asend, (yield call.finish(item))
            except BaseException as error:
                resume, message = body.athrow, error

    kinds: dict[Callable[[Any], bool], Callable[..., Any]] = {
        inspect.iscoroutinefunction: coroutine,
        inspect.isgeneratorfunction: generator,
        inspect.isasyncgenfunction: async_generator,
    }
    bodies = (function, type(function).__call__)
    wrapper = next((kinds[is_kind] for is_kind in kinds if any(map(is_kind, bodies))), plain)
    return cast(F, functools.wraps(function)(wrapper))
