"""Runs a function's body in a scope of its own, even if the body is suspended and resumed."""

import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

from autocast._context import SCOPE, Frame

F = TypeVar("F", bound=Callable[..., Any])

_NOTHING = nullcontext()


def _unchanged(value: Any) -> Any:
    return value


@dataclasses.dataclass
class Invocation:
    """One call: the scopes that its body has open, its arguments, and what its results undergo."""

    frame: Frame
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    finish: Callable[[Any], Any] = _unchanged
    around_steps: AbstractContextManager[None] = _NOTHING

    def step(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a part of the body. No scope is held across a suspension, so none can leak."""
        callers = SCOPE.get()
        with self.around_steps:
            try:
                SCOPE.set(self.frame)
                return function(*args, **kwargs)
            finally:
                # After an exception, even StopIteration, Python 3.10 lets Ctrl-C in at the start of
                # this clause, unless it starts with `try`.
                try:
                    self.frame = SCOPE.get()
                finally:
                    SCOPE.set(callers)

    def _steps(self, body: Any, on_yield: Callable[[Any], Any]) -> Generator[Any, Any, Any]:
        """``yield from body``, with each resumption a `step`."""
        resume, message = body.send, None
        while True:
            try:
                item = self.step(resume, message)
            except StopIteration as stop:
                return stop.value
            try:
                resume, message = body.send, (yield on_yield(item))
            except BaseException as error:  # GeneratorExit too, so that clean-up has the scope
                resume, message = body.throw, error

    @types.coroutine
    def wait(self, awaitable: Any) -> Generator[Any, Any, Any]:
        return (yield from self._steps(awaitable, _unchanged))

    def generator(self, body: Any) -> Generator[Any, Any, Any]:
        try:
            return self.finish((yield from self._steps(body, self.finish)))
        except BaseException:  # If Ctrl-C came between steps, the body has yet to clean up.
            self.step(body.close)
            raise

    async def coroutine(self, body: Any) -> Any:
        try:
            return self.finish(await self.wait(body))
        except BaseException:
            self.step(body.close)
            raise


def _unregistered(body: AsyncGenerator[Any, Any]) -> Any:
    """Return the first step of `body`, unknown to the event loop: its wrapper is to close it."""
    hooks = sys.get_asyncgen_hooks()
    try:
        sys.set_asyncgen_hooks(firstiter=None, finalizer=_unchanged)
        return body.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _async_generator(start: Callable[..., tuple[Invocation, Any]]) -> Callable[..., Any]:
    """Return an async generator function, which cannot delegate to a method as the others do."""

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        call, body = start(args, kwargs)
        pending = _unregistered(body)
        while True:
            try:
                item = await call.wait(pending)
            except StopAsyncIteration:
                return
            try:
                pending = body.asend((yield call.finish(item)))
            except BaseException as error:
                pending = body.athrow(error)

    return async_generator


def decorate(function: F, begin: Callable[[tuple[Any, ...], dict[str, Any]], Invocation]) -> F:
    """Wrap `function` in one of the same kind, whose calls go as `begin` says."""
    if isinstance(function, staticmethod | classmethod):
        return cast(F, type(function)(decorate(function.__func__, begin)))
    if not callable(function) or isinstance(function, type):
        raise TypeError(
            f"expected a function to decorate, got {function!r}: decorate functions and methods, "
            "and give options by keyword"
        )

    def start(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Invocation, Any]:
        call = begin(args, kwargs)
        return call, call.step(function, *call.args, **call.kwargs)

    def plain(*args: Any, **kwargs: Any) -> Any:
        call, result = start(args, kwargs)
        # Another decorator may have hidden what kind of function this is.
        if inspect.isgenerator(result):
            return call.generator(result)
        if inspect.iscoroutine(result):
            return call.coroutine(result)
        if inspect.isasyncgen(result):
            return _async_generator(lambda *_: (call, result))()
        return call.finish(result)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await Invocation.coroutine(*start(args, kwargs))

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from Invocation.generator(*start(args, kwargs)))

    kinds: dict[Callable[[Any], bool], Callable[..., Any]] = {
        inspect.iscoroutinefunction: coroutine,
        inspect.isgeneratorfunction: generator,
        inspect.isasyncgenfunction: _async_generator(start),
    }
    bodies = (function, type(function).__call__)
    wrapper = next((kinds[is_kind] for is_kind in kinds if any(map(is_kind, bodies))), plain)
    return cast(F, functools.wraps(function)(wrapper))
