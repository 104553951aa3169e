"""`OptionalSummariesFunction`, and the check of its input signature."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from autocast._numerics.dispatch.operands import as_plain, dtype_of
from autocast._numerics.formats import FORMATS, as_dtype
from autocast.layers import _shapes
from autocast.train._summary_writer import record_if


def _spec_of(spec: Any) -> tuple[Any, Any]:
    try:
        shape, dtype = (spec.shape, spec.dtype) if hasattr(spec, "shape") else spec
    except (TypeError, ValueError):
        raise TypeError(
            f"expected a spec, got {spec!r:.60}: pass (shape, dtype) for each argument"
        ) from None
    return (...,) if shape is None else _shapes.as_shape(shape), as_dtype(dtype)


def _conforms(value: Any, shape: Any, dtype: Any) -> bool:
    """Return whether `value` matches a spec. A Python number matches any dtype that it fits."""
    if hasattr(value, "dtype"):
        return dtype_of(value) == dtype and _shapes.matches(value.shape, shape)
    array = as_plain(value)
    if dtype.kind in "iu":
        fits = array.dtype.kind in "iu" and (array.astype(dtype) == array).all()
    else:
        fits = array.dtype.kind in ("iuf" if dtype.type in FORMATS else dtype.kind)
    return bool(fits) and _shapes.matches(array.shape, shape)


class OptionalSummariesFunction:
    """Offers a function as `with_summaries` and as `without_summaries`.

    The first runs under the caller's recording condition, and the second with recording off. The
    object itself cannot be called: a subclass adds a ``__call__`` that chooses between them.

    Parameters
    ----------
    function
        A function or a method.
    input_signature
        A ``(shape, dtype)``, or an object with those attributes, for each argument besides
        ``self``. A call that does not match is a TypeError.
    """

    def __init__(
        self, function: Callable[..., Any], *, input_signature: Sequence[Any] | None = None
    ) -> None:
        if not callable(function):
            raise TypeError(f"expected a function, got {function!r:.60}")
        self._signature = None if input_signature is None else tuple(input_signature)
        self._specs = [*map(_spec_of, self._signature or ())]
        self._bind(function)

    def _bind(self, function: Callable[..., Any]) -> None:
        @functools.wraps(function)
        def with_summaries(*args: Any, **kwargs: Any) -> Any:
            if self._signature is not None:
                self._check(inspect.signature(function).bind(*args, **kwargs))
            return function(*args, **kwargs)

        @functools.wraps(function)
        def without_summaries(*args: Any, **kwargs: Any) -> Any:
            with record_if(False):
                return with_summaries(*args, **kwargs)

        for version in (with_summaries, without_summaries):
            version.input_signature = self._signature  # type: ignore[attr-defined]
        self._function = function
        self.with_summaries, self.without_summaries = with_summaries, without_summaries

    def _check(self, call: inspect.BoundArguments) -> None:
        given = len(call.args) + len(call.kwargs)
        call.apply_defaults()
        if not given <= len(self._specs) <= len(call.args):
            raise TypeError(f"the input_signature has {len(self._specs)} arguments, got {given}")
        for value, (shape, dtype) in zip(call.args, self._specs, strict=False):
            if not _conforms(value, shape, dtype):
                raise TypeError(
                    f"the input_signature expects {dtype} of shape {_shapes.spelled(shape)}, got "
                    f"{value!r:.60}"
                )

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or not inspect.isfunction(self._function):
            return self
        bound = copy.copy(self)
        bound._bind(self._function.__get__(instance, owner))
        return bound
