"""`AutoCastVariable`."""

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import numpy.typing as npt

from autocast._context import SCOPE, TRACER
from autocast._numerics.dispatch import fast_paths
from autocast._numerics.formats import DType, NDArray, is_floating
from autocast._numerics.kernels.backend import NATIVE, native
from autocast._variables.storage import LARGE_SLICE, Storage
from autocast._variables.variable import Variable, traced
from autocast._variables.views import VariableView


class AutoCastVariable(Variable):
    """Wraps a floating-point variable, and reads it in the dtype of the current scope.

    Only reads differ from the wrapped variable's. Writes go to it, in its own dtype, and so does
    every attribute that this class does not define. `create_autocast_variable` is the way to make
    one, since it also keeps the class of a distributed variable.

    Parameters
    ----------
    variable
        The variable whose master this shares. Of a wrapper, that is the one that it wraps.

    Raises
    ------
    ValueError
        If `variable` is not a `Variable`, or is not floating-point.

    Notes
    -----
    An `Array` that comes from variables and numbers alone, such as ``v * 0.999`` or ``v[rows]``,
    remembers how it was computed. When it meets a plain array, it is computed again from the
    masters as they were, so ``v.assign(v * 0.999 - step)`` is exact.

    The Array forgets this in a matrix product, in an operation with an activation, and in `astype`.
    Of writes to it, only ``x[key] = y`` and in-place operators are remembered, and only while it
    has no views. A conversion, such as ``v.astype(np.float32)``, ``np.asarray(v * 2)`` or
    ``plain[:] = v * 2``, gives the rounded values. For an update that needs any of these, compute
    from ``v.numpy()`` or outside the scope.

    Examples
    --------
    >>> from autocast import enable_auto_cast_variables
    >>> v = AutoCastVariable(Variable(1.0))
    >>> with enable_auto_cast_variables("float16"):
    ...     v += 2**-12
    ...     print(v.read_value(), v.numpy())
    1.0 1.0002441
    """

    __module__ = "autocast"
    _variable: Variable

    def __init__(self, variable: Variable) -> None:
        if not isinstance(variable, Variable):
            raise ValueError(
                f"expected a Variable to wrap, got {type(variable).__name__}: wrap "
                "autocast.Variable(array), or use autocast.as_variables on arrays"
            )
        if not is_floating(variable.dtype):
            raise ValueError(
                f"expected a floating-point variable, but {variable.name!r} is {variable.dtype}: "
                "use it as it is, since only floats are cast"
            )
        vars(self)["_variable"] = unwrap(variable)

    def _read_dtype(self) -> DType | None:
        return SCOPE.get().dtype

    def _follows_weights(self) -> bool:
        return True

    def _master(self) -> Storage:
        return self._variable._master()

    def read_value(self) -> NDArray:
        """Return the master cast to the scope's dtype, as a read-only array that never changes.

        If the scope's ``weights`` give the variable a format, that is a `QuantizedArray`.
        """
        storage, scope = self._variable._master(), SCOPE.get()
        value = storage.read(scope.dtype) if scope.weights is None else self._read(storage)
        return traced(self, value)

    if TYPE_CHECKING:
        # NumPy's stubs make `Any` of arithmetic on an array whose dtype they do not know. These are
        # float32 or Arrays, which pass for it, unless the master or the other operand is wider.

        @overload
        def __add__(self, other: npt.NDArray[np.float64]) -> NDArray: ...
        @overload
        def __add__(self, other: npt.ArrayLike) -> npt.NDArray[np.float32]: ...
        def __add__(self, other: npt.ArrayLike) -> NDArray: ...

        __sub__ = __mul__ = __truediv__ = __matmul__ = __add__
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __add__

        def __getitem__(self, key: Any) -> npt.NDArray[np.float32]: ...
        def __array__(
            self, dtype: npt.DTypeLike | None = None, copy: bool | None = None
        ) -> npt.NDArray[np.float32]: ...

    else:  # A type checker that saw this would accept any misspelt name.

        def __getattr__(self, name: str) -> Any:
            # `_variable` is missing while a copy is being built. Protocols are not to be borrowed.
            if name == "_variable" or (name.startswith("__") and name.endswith("__")):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return getattr(self._variable, name)

    def __setattr__(self, name: str, value: Any) -> None:
        variable = vars(self).get("_variable")
        if variable is not None and not name.startswith("__") and name in dir(variable):
            setattr(variable, name, value)
        else:
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name) if name in vars(self) else delattr(self._variable, name)

    def __dir__(self) -> list[str]:
        return sorted({*object.__dir__(self), *dir(self._variable)})

    def __copy__(self) -> "AutoCastVariable":
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self), _variable=copy.copy(self._variable))
        return duplicate

    def __repr__(self) -> str:
        return self._describe(f" dtype_to_cast_to={self.cast_dtype}", repr)


def unwrap(variable: Variable) -> Variable:
    return variable._variable if isinstance(variable, AutoCastVariable) else variable


def is_plain(variable: Variable) -> bool:
    """Return whether neither `variable` nor what it wraps is of a subclass with its own ways."""
    return type(variable) in (Variable, AutoCastVariable) and type(unwrap(variable)) is Variable


class Delegated:
    """An attribute of a wrapper that is the wrapped variable's attribute of the same name."""

    def __init__(self, name: str, wrapped_class: type[Variable]) -> None:
        self._name, self._wrapped_class = name, wrapped_class

    def __get__(self, wrapper: AutoCastVariable | None, owner: type | None = None) -> Any:
        return getattr(self._wrapped_class if wrapper is None else wrapper._variable, self._name)


def delegated_method(name: str, wrapped_class: type[Variable]) -> Callable[..., Any]:
    """Return a method that calls the wrapped variable's, and answers for it if that returns it."""

    @functools.wraps(getattr(wrapped_class, name))
    def method(self: AutoCastVariable, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._variable, name)(*args, **kwargs)
        return self if result is self._variable else result

    return method


# These go to the wrapped variable's own members, so that a subclass's overrides apply.
_DESCRIPTIONS = "name trainable constraint synchronization aggregation shape dtype device"
_UNCAST_METHODS = "numpy clear_cache _pick _source _storages _apply _write _replace _strategy"
_WRITES = """
    assign assign_add assign_sub __setitem__ batch_scatter_update
    scatter_update scatter_add scatter_sub scatter_mul scatter_div scatter_max scatter_min
    scatter_nd_update scatter_nd_add scatter_nd_sub scatter_nd_max scatter_nd_min
    __iadd__ __isub__ __imul__ __itruediv__ __ifloordiv__ __imod__ __ipow__ __imatmul__
"""

for _name in f"{_DESCRIPTIONS} {_UNCAST_METHODS}".split():
    setattr(AutoCastVariable, _name, Delegated(_name, Variable))
for _name in _WRITES.split():
    setattr(AutoCastVariable, _name, delegated_method(_name, Variable))

if NATIVE:
    native.register_variables(
        AutoCastVariable,
        Variable,
        fast_paths.with_slots(VariableView, "_source", "_method", "_arguments"),
        fast_paths.with_slots(Storage, "latest", "chosen", "settled"),
        TRACER,
        LARGE_SLICE,
    )
fast_paths.put_in_front(AutoCastVariable, {"__getitem__": ("select", None)})
