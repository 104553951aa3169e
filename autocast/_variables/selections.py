"""What an index into a variable gives: a copy, to which no write can be lost."""

import dis
import functools
from types import CodeType
from typing import Any

import numpy as np

from autocast import _nest
from autocast._numerics.dispatch.array import new_array
from autocast._numerics.dispatch.operands import plain
from autocast._numerics.dispatch.plan import require_writeable
from autocast._numerics.dispatch.value import Function, require_assigned_back
from autocast._numerics.formats import NARROW, NDArray


@functools.lru_cache(256)
def is_indexed_to_update(code: CodeType, offset: int) -> bool:
    """Return whether the index at this place in `code` is that of a statement like ``v[key] += x``.

    Only there does Python copy the operands of an index, to use them again for the assignment.
    """
    *_, before, _ = (x for x in dis.get_instructions(code) if x.offset <= offset)
    return before.opname == "DUP_TOP_TWO" or (before.opname == "COPY" and before.arg != 1)


def _entered(x: Any) -> Any:
    return np.asarray(x) if type(x) is Selection else x


def _of_plain(name: str) -> Function:
    return lambda self, *args, **kwargs: getattr(np.asarray(self), name)(*args, **kwargs)


def _in_place(name: str) -> Function:
    inherited = getattr(np.ndarray, name)

    def method(self: "Selection", other: Any) -> Any:
        if self._rebinds:
            require_assigned_back()
        return inherited(np.array(self) if self._rebinds else self, other)

    return method


class Selection(np.ndarray[Any, np.dtype[Any]]):
    """A slice of a variable, where NumPy would give a view. Its copies and results are plain.

    It is read-only, so that ``v[i][j] = x`` raises. But ``v[1:3] += x`` has to work, and applies
    ``+=`` to this before it assigns the result. So an in-place operator makes a new array.
    """

    __array_priority__ = -100.0
    _rebinds = False

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "at" and type(inputs[0]) is Selection:
            require_writeable(inputs[0])  # `ufunc.at` does not check this.
        if "out" in kwargs:
            kwargs["out"] = tuple(map(_entered, kwargs["out"]))
        options = {name: _entered(x) for name, x in kwargs.items()}
        return getattr(ufunc, method)(*map(_entered, inputs), **options)

    def __array_function__(self, function: Function, types: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = _nest.substitute(_entered, (args, kwargs))
        return function(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(plain(self))


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():
    setattr(Selection, f"__i{_name}__", _in_place(f"__i{_name}__"))
for _name in "__copy__ __deepcopy__ argsort astype copy dot flatten repeat take".split():
    setattr(Selection, _name, _of_plain(_name))


def selected(values: Any, origin: Any, is_slice: bool) -> Any:
    """Return `values`, a plain array or scalar of their own, as the result of an index.

    `origin` has them as the master does, or is None. NumPy would give a view if it `is_slice`.
    """
    array: NDArray = np.asarray(values)
    if array.dtype.type in NARROW:
        result: Any = new_array(array, not isinstance(values, np.ndarray), origin)
    else:
        result = array.view(Selection) if is_slice else values
    if is_slice:
        result.flags.writeable, result._rebinds = False, True
    return result
