"""`Variable`: a named array that is read in snapshots and changed only by its own methods."""

import dataclasses
import types
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, get_args

import numpy as np
import numpy.typing as npt

from autocast import _arguments
from autocast._context import (
    BEFORE_WRITE,
    JOURNAL,
    OBSERVER,
    SCOPE,
    STRATEGY,
    TRACER,
    Distributor,
    errstate,
    setting,
    without_weights,
)
from autocast._numerics.dispatch.operands import as_plain, dtype_of, plain
from autocast._numerics.dispatch.quantized import as_read, reading_dtype
from autocast._numerics.dispatch.quantizing import quantize_array
from autocast._numerics.dispatch.value import Tracked
from autocast._numerics.formats import (
    FLOAT32,
    BlockFormat,
    DType,
    Format,
    NDArray,
    public_dtype,
)
from autocast._variables import held, updates, values
from autocast._variables.selections import selected
from autocast._variables.sparse import IndexedSlices
from autocast._variables.storage import WHOLE, Storage, commit
from autocast._variables.updates import split_coordinates
from autocast._variables.views import Viewable, read_key

V = TypeVar("V", bound="Variable")

Synchronization = Literal["auto", "none", "on_write", "on_read"]
Aggregation = Literal["none", "sum", "mean", "only_first_replica"]

_SYNCHRONIZATIONS, _AGGREGATIONS = get_args(Synchronization), get_args(Aggregation)


@dataclasses.dataclass(frozen=True, eq=False)
class Reference:
    """A hashable key that stands for one variable object."""

    _variable: "Variable"

    def deref(self) -> "Variable":
        """Return the variable."""
        return self._variable

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reference) and self._variable is other._variable

    def __hash__(self) -> int:
        return id(self._variable)


def traced(variable: Any, value: NDArray) -> NDArray:
    """Return the result of a read of `variable` that found `value`."""
    if (observer := OBSERVER.get()) is not None:
        observer.read(variable, value)
    tracer = TRACER.get()
    return value if tracer is None else tracer.read(variable, value)


def _checked(sparse_delta: Any) -> IndexedSlices:
    if not isinstance(sparse_delta, IndexedSlices):
        raise TypeError(
            f"expected IndexedSlices, got {type(sparse_delta).__name__}: pass "
            "autocast.IndexedSlices(values, indices)"
        )
    return sparse_delta


class Variable(Viewable):
    """A named array of fixed shape and dtype, which threads can share.

    The array that it stores is its *master*. In operators, NumPy calls, ndarray methods and
    indexing, a variable acts as its `read_value()`. But where a plain array makes the result wide
    or is compared with it, and in `np.asarray`, the master is used.

    It changes only through ``assign*``, ``scatter_*``, ``v[i] = x`` and ``v += x`` with its kin.
    Each write is atomic, happens in the variable's own dtype, and changes nothing if it fails.

    Parameters
    ----------
    initial_value
        An array or numbers, which are copied, or a function that returns them. It must be given.
    dtype
        By default an array's own, float32 for Python floats and int64 for Python integers.
    name
        For messages and reports, and for the patterns of a scope's ``weights``.
    trainable
        True by default, unless `synchronization` is ``"on_read"``.
    constraint
        A function for an optimizer to apply after each update. Writes ignore it.
    synchronization, aggregation
        When and how the copies of a distributed variable are combined: see the properties of these
        names. Inside a strategy's scope, ``Variable(...)`` makes a distributed variable; a plain
        one only records these two.

    Raises
    ------
    TypeError
        If the initial value is not numbers or is a masked array, if it has Python floats for an
        integer `dtype` or complex numbers for a real one, or if `name` is not a string.
    ValueError
        If there is no initial value, if an integer `dtype` cannot hold it, if `constraint` is
        not callable, or if `synchronization` or `aggregation` is unknown.

    Notes
    -----
    A whole read, such as `read_value()` or iteration, is a read-only snapshot. ``v[i]`` and
    ``v[i:j]`` are read-only copies. A read by an array of indices, as in ``v[rows]`` or `take`, is
    a writeable copy. ``np.array(v)``, ``Variable(v)``, `np.save` and ``plain[i] = v`` copy the
    master, and `nbytes` and `np.zeros_like` go by it. ``dtype=`` and ``out=`` do not select it.

    `np.add.at` on a plain array and ``torch.from_numpy`` ignore the read-only flag. Given
    ``np.asarray(v)``, or an uncast read such as ``v.ravel()``, they would change the variable
    behind its back. Give them a copy.

    Changing a variable through NumPy (``out=v``, `np.add.at`, `np.copyto`, `fill`) is a TypeError.
    Writing to a slice of it (``v[i][j] = x``, ``v[i].fill(x)``, ``row = v[i]; row += x``) is a
    ValueError. An integer variable refuses fractions and values that it cannot hold, but its
    arithmetic wraps, as NumPy's does.

    A write to some rows costs those rows, unless a whole read, a large slice, or an `Array` that
    was computed from one is still held. Then the master is copied once, so that what was read stays
    as it was.

    `copy.copy`, `copy.deepcopy` and `pickle` give an independent variable of the same kind, in any
    scope.

    Examples
    --------
    >>> v = Variable([1.0, 2.0], name="v")
    >>> v.assign_add([0.5, 0.5]) * 2
    array([3., 5.], dtype=float32)
    """

    __module__ = "autocast"
    _strategy: Distributor | None = None
    _is_of_layer = False  # This is true of a layer's weight that a mixed policy would have wrapped.
    # This is true of an Embedding's table, which is never cast but may be held quantized.
    _is_table = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Copying and unpickling give no arguments, and so keep the kind.
        if cls is Variable and (args or kwargs) and (strategy := STRATEGY.get()) is not None:
            return strategy._create_variable(args, kwargs)
        return object.__new__(cls)

    def __init__(
        self,
        initial_value: npt.ArrayLike | Callable[[], npt.ArrayLike] | None = None,
        *,
        dtype: npt.DTypeLike | None = None,
        name: str | None = None,
        trainable: bool | None = None,
        constraint: Callable[[NDArray], npt.ArrayLike] | None = None,
        synchronization: Synchronization = "auto",
        aggregation: Aggregation = "none",
    ) -> None:
        if initial_value is None:
            raise ValueError("a Variable needs an initial value: pass an array or a number")
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string or None, got {name!r}")
        if constraint is not None and not callable(constraint):
            raise ValueError(f"constraint must be a function or None, got {constraint!r}")
        self._name = name or "Variable"
        self._constraint = constraint
        self._synchronization = _arguments.choice(
            "synchronization", synchronization, _SYNCHRONIZATIONS
        )
        self._aggregation = _arguments.choice("aggregation", aggregation, _AGGREGATIONS)
        self._trainable = (
            self._synchronization != "on_read" if trainable is None else bool(trainable)
        )
        value = initial_value() if callable(initial_value) else initial_value
        master = values.initial_array(value, dtype, f"the initial value of {self._name!r}")
        self._storage = Storage(master.copy())

    __new__.__wrapped__ = __init__  # type: ignore[attr-defined]  # for help() and inspect

    # All reads and writes rest on these, which other kinds of variable override.

    def _storages(self) -> tuple[Storage, ...]:
        """Return the storages that a write goes to."""
        return (self._storage,)

    def _source(self) -> Storage:
        """Return the storage that a read comes from."""
        return self._storage

    def _read_dtype(self) -> DType | None:
        """Return the dtype that reads are cast to now, if any."""
        return SCOPE.get().dtype if self._is_of_layer and OBSERVER.get() else None

    def _read_format(self) -> Format | None:
        """Return the format that the scope's ``weights`` give it now, if any."""
        weights = SCOPE.get().weights
        if weights is None or not self._follows_weights():
            return None
        return weights.format_of(self.name, self.shape)  # type: ignore[no-any-return]

    def _follows_weights(self) -> bool:
        return self._is_of_layer or self._is_table

    def _read(self, storage: Storage) -> Any:
        """Return the master of `storage` as the scope has it."""
        if (weights := SCOPE.get().weights) is None:
            return storage.read(self._read_dtype())
        if type(format := self._read_format()) is BlockFormat:
            return storage.hold(format, self.name, weights)
        value = storage.read(self._read_dtype() if format is None else FLOAT32)
        if format is None and self._follows_weights():
            storage.chosen = weights, None
        return value

    def _apply(self, update: updates.Update) -> None:
        commit(dict.fromkeys(self._storages(), update.change))

    def _replace(self, new: NDArray) -> None:
        """Make an array that nobody else holds a plain variable's master, with no copy."""
        assert (new.dtype, new.shape) == (self._storage.dtype, self.shape)
        if (before_write := BEFORE_WRITE.get()) is not None:
            before_write(self)
        commit({self._storage: lambda _: (WHOLE, new)})

    def _current(self) -> Storage:
        """Return `_source()`, or what that held when the work now being repeated was first done."""
        journal = JOURNAL.get()
        return self._source() if journal is None else journal.source(self)

    def _write(self, update: updates.Update) -> None:
        if (journal := JOURNAL.get()) is None or journal.admits_write(self):
            self._apply(update)

    def clear_cache(self) -> None:
        """Free the cached casts. The next read in a scope makes its cast again.

        The two latest casts are kept until a write, by any wrapper or thread.
        """
        for storage in self._storages():
            storage.clear_cache()

    # Description

    @property
    def name(self) -> str:
        """The name that it was given, or else ``"Variable"``."""
        return self._name

    @property
    def trainable(self) -> bool:
        """Whether it is meant to be trained. Writes ignore this."""
        return self._trainable

    @property
    def constraint(self) -> Callable[[NDArray], npt.ArrayLike] | None:
        """What an optimizer applies to the value after each update, if anything."""
        return self._constraint

    @property
    def synchronization(self) -> str:
        """When copies combine: ``"on_write"``, ``"on_read"``, ``"auto"`` or ``"none"``."""
        return self._synchronization

    @property
    def aggregation(self) -> str:
        """How copies combine: ``"sum"``, ``"mean"``, ``"only_first_replica"`` or ``"none"``."""
        return self._aggregation

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the master, which no write changes."""
        return self._storage.shape

    @property
    def dtype(self) -> DType:
        """The dtype of the master, in any scope. `cast_dtype` is the one that it reads as."""
        return public_dtype(self._storage.dtype)

    @property
    def true_dtype(self) -> DType:
        """Keras's other name for `dtype`."""
        return self.dtype

    @property
    def _reads_as(self) -> DType:
        if (format := self._read_format()) is not None:
            return reading_dtype() if type(format) is BlockFormat else FLOAT32
        dtype = self._read_dtype()
        return dtype_of(self) if dtype is None else dtype

    def get_shape(self) -> tuple[int, ...]:
        """Keras's other way to ask for `shape`."""
        return self.shape

    def set_shape(self, shape: Sequence[int | None] | None) -> None:
        """Check the shape. This never changes it.

        Parameters
        ----------
        shape
            None matches any length, or in place of the whole, any shape.

        Raises
        ------
        ValueError
            If the variable's shape does not match.
        """
        if shape is not None and (
            len(shape) != self.ndim
            or any(n not in (None, own) for n, own in zip(shape, self.shape, strict=True))
        ):
            raise ValueError(
                f"variable {self.name!r} has shape {self.shape}, not {tuple(shape)}, and cannot "
                "change it: use reshape for a view in another shape"
            )

    def ref(self) -> Reference:
        """Return a key for dicts and sets, since variables compare elementwise and have no hash.

        Returns
        -------
        Reference
            It equals only the references to this same object, and its ``deref()`` returns that.
        """
        return Reference(self)

    experimental_ref = ref

    # Reading

    def read_value(self) -> NDArray:
        """Return the value as a read-only array, which no later write changes."""
        return traced(self, self._read(self._current()))

    def _materialize(self, unrounded: bool = False) -> Any:
        if unrounded and type(self._read_format()) is BlockFormat:
            return self.read_value()._decoded(unrounded=True)  # type: ignore[attr-defined]
        if unrounded and self._read_dtype() is not None:
            return traced(self, self._master().read(None))
        return self.read_value()

    def _master(self) -> Storage:
        """Return a storage that holds what `read_value` gives, which a subclass may override."""
        if type(self).read_value is Variable.read_value:
            return self._current()
        with setting(TRACER, None), setting(OBSERVER, None), without_weights():
            value = self.read_value()
        return next((s for s in self._storages() if s.is_read_as(value)), None) or Storage(value)

    def _select(self, pick: Callable[[NDArray], Any], key: Any, are_rows: bool = False) -> Any:
        format, dtype = self._read_format(), self._read_dtype()
        if type(format) is BlockFormat and not are_rows:
            return pick(self.read_value())
        if (observer := OBSERVER.get()) is not None:
            observer.read(self, None)
        if format is not None:
            dtype = None if type(format) is BlockFormat else FLOAT32

        def finish(rows: Any) -> Any:
            """Blocks lie within rows, so these need no others."""
            if type(format) is not BlockFormat:
                return rows
            q = quantize_array(as_plain(rows), format, self.name, is_whole=False)
            return selected(plain(as_read(q.dequantize())), None, getattr(rows, "_rebinds", False))

        if (tracer := TRACER.get()) is not None and tracer.follows(self):
            storage = self._master()
            master = storage.read(None)
            picked = pick(tracer.read(self, master))

            def read(x: Any) -> Any:
                return finish(storage.copy_of(plain(x), plain(master), dtype))

            return picked._converted(read, None) if isinstance(picked, Tracked) else read(picked)
        return finish(self._pick(pick, key, dtype))

    def _pick(self, pick: Callable[[NDArray], Any], key: Any, dtype: DType | None) -> Any:
        return self._master().select(pick, dtype)

    def value(self) -> NDArray:
        """The same as `read_value`."""
        return self.read_value()

    def numpy(self) -> NDArray:
        """Return a writeable copy of the master, whatever the scope."""
        return traced(self, self._master().copy())

    def sparse_read(self, indices: npt.ArrayLike) -> NDArray:
        """Return a copy of some rows. Only those are cast.

        Parameters
        ----------
        indices
            Integers in any shape, along the first axis. Negative ones count from the end.

        Returns
        -------
        array
            Of shape ``indices.shape + shape[1:]``.

        Raises
        ------
        IndexError
            If an index is not an integer, or is out of range.
        """
        return self[updates.check_coordinates((updates.as_indices(indices),), self.shape)]

    def gather_nd(self, indices: npt.ArrayLike) -> NDArray:
        """Return a copy of the slices at some coordinates. Only those are cast.

        Parameters
        ----------
        indices
            Integers. Their last axis, of length ``k``, has coordinates in the first ``k`` axes.

        Returns
        -------
        array
            Of shape ``indices.shape[:-1] + shape[k:]``.

        Raises
        ------
        IndexError
            If an index is not an integer or is out of range, or ``k`` is not from 1 to `ndim`.
        """
        return self[updates.check_coordinates(split_coordinates(indices), self.shape)]

    # Writing

    def _values(self, ufunc: np.ufunc | None, value: Any) -> NDArray:
        if (before_write := BEFORE_WRITE.get()) is not None:
            before_write(self)
        if (tracer := TRACER.get()) is not None:
            value = tracer.stored(self, value)
        return (values.operand if ufunc else values.replacement)(value, dtype_of(self), self.name)

    def _assign(self: V, ufunc: np.ufunc | None, value: Any, read_value: bool) -> V:
        array = self._values(ufunc, value)
        if array.shape != self.shape:
            raise ValueError(
                f"variable {self.name!r} has shape {self.shape}, but the value has shape "
                f"{array.shape}: reshape it, or broadcast with v[...] = x or v += x"
            )
        if ufunc is None:
            held.refuse_rounded(self, ..., array)
        self._write(updates.Update(ufunc, array))
        return self if read_value else None  # type: ignore[return-value]  # nobody uses that None

    def _scatter(
        self: V, ufunc: np.ufunc | None, value: Any, at: tuple[NDArray, ...], rows: bool = False
    ) -> V:
        array = self._values(ufunc, value)
        if ufunc is None:
            held.refuse_rounded(self, at, array)
        self._write(updates.scatter(ufunc, array, at, self.shape, broadcast_scalar=rows))
        return self

    def _scatter_rows(self: V, ufunc: np.ufunc | None, sparse_delta: IndexedSlices) -> V:
        indices = updates.as_indices(_checked(sparse_delta).indices)
        return self._scatter(ufunc, sparse_delta.values, (indices,), rows=True)

    def assign(self: V, value: npt.ArrayLike, *, read_value: bool = True) -> V:
        """Replace the master.

        Parameters
        ----------
        value
            An array or numbers of the variable's shape. A variable stands for its master.
        read_value
            If false, None is returned.

        Returns
        -------
        Variable
            This variable.

        Raises
        ------
        ValueError
            If `value` has another shape, or an integer variable cannot hold it. Also if it would
            round the master, as ``v.assign(v + 1)`` in a scope would: that is, if it is a narrower
            `Array` or a `QuantizedArray`, or was computed from the values that a scope's
            ``weights`` hold. To accept the rounding of an Array, `cast` it to the master's dtype.
        TypeError
            If `value` is not numbers or is a masked array, or if it has Python floats for an
            integer variable or complex numbers for a real one.

        Notes
        -----
        What was computed from held values is a plain float32 array, so it is recognized by the
        rounding errors in it. That needs 16 values or more, and a step that does not drown them.
        """
        return self._assign(None, value, read_value)

    def assign_add(self: V, delta: npt.ArrayLike, *, read_value: bool = True) -> V:
        """Add to the master.

        Parameters
        ----------
        delta
            An array or numbers of the variable's shape; ``v += delta`` broadcasts. A narrow one is
            widened, and a variable stands for its master.
        read_value
            If false, None is returned.

        Returns
        -------
        Variable
            This variable.

        Raises
        ------
        ValueError
            If `delta` has another shape, or an integer variable cannot hold it.
        TypeError
            As for `assign`.
        """
        return self._assign(np.add, delta, read_value)

    def assign_sub(self: V, delta: npt.ArrayLike, *, read_value: bool = True) -> V:
        """Subtract from the master. The arguments, result and errors are those of `assign_add`."""
        return self._assign(np.subtract, delta, read_value)

    def __setitem__(self, key: Any, value: npt.ArrayLike) -> None:
        array, key = self._values(None, value), read_key(key)
        held.refuse_rounded(self, key, array)
        self._write(updates.ItemUpdate(None, array, key))

    def batch_scatter_update(self: V, sparse_delta: IndexedSlices) -> V:
        """Set ``v[b, indices[b, i]] = values[b, i]``, for any number of leading axes ``b``.

        The result and errors are those of `scatter_update`.

        Parameters
        ----------
        sparse_delta
            All the axes of its indices but the last must be the variable's leading axes, or that
            is a ValueError.
        """
        coordinates = updates.batch_coordinates(_checked(sparse_delta).indices, self.shape)
        return self._scatter(None, sparse_delta.values, coordinates)

    def scatter_update(self: V, sparse_delta: IndexedSlices) -> V:
        """Replace some rows. The last mention of a row wins.

        The argument, result and errors are those of `scatter_add`. Values that would round the
        master are a ValueError, as in `assign`.
        """
        return self._scatter_rows(None, sparse_delta)

    def scatter_add(self: V, sparse_delta: IndexedSlices) -> V:
        """Add to some rows, once for each mention of a row and in their order.

        Parameters
        ----------
        sparse_delta
            Its indices name the rows, and negative ones count from the end. Its values have the
            shape ``indices.shape + shape[1:]``, or are one number. Narrow values are widened.

        Returns
        -------
        Variable
            This variable.

        Raises
        ------
        IndexError
            If an index is not an integer, or is out of range.
        ValueError
            If the values have another shape, or an integer variable cannot hold them.
        TypeError
            If `sparse_delta` is not `IndexedSlices`, or its values are not numbers that fit, as in
            `assign`.
        """
        return self._scatter_rows(np.add, sparse_delta)

    def scatter_sub(self: V, sparse_delta: IndexedSlices) -> V:
        """Subtract from some rows, as `scatter_add` adds."""
        return self._scatter_rows(np.subtract, sparse_delta)

    def scatter_mul(self: V, sparse_delta: IndexedSlices) -> V:
        """Multiply some rows, as `scatter_add` adds."""
        return self._scatter_rows(np.multiply, sparse_delta)

    def scatter_div(self: V, sparse_delta: IndexedSlices) -> V:
        """Divide some rows, as `scatter_add` adds.

        Raises
        ------
        ValueError
            If a divisor is zero.
        TypeError
            If the variable holds integers.
        """
        return self._scatter_rows(np.divide, sparse_delta)

    def scatter_max(self: V, sparse_delta: IndexedSlices) -> V:
        """As `scatter_add`, but keep the larger value. NaN is ignored, as in `np.fmax`."""
        return self._scatter_rows(np.fmax, sparse_delta)

    def scatter_min(self: V, sparse_delta: IndexedSlices) -> V:
        """As `scatter_add`, but keep the smaller value. NaN is ignored, as in `np.fmin`."""
        return self._scatter_rows(np.fmin, sparse_delta)

    def scatter_nd_update(self: V, indices: npt.ArrayLike, updates: npt.ArrayLike) -> V:
        """As `scatter_update`, with the arguments of `scatter_nd_add`."""
        return self._scatter(None, updates, split_coordinates(indices))

    def scatter_nd_add(self: V, indices: npt.ArrayLike, updates: npt.ArrayLike) -> V:
        """Add to the slices at some coordinates, once for each mention and in their order.

        Parameters
        ----------
        indices
            Integers. Their last axis, of length ``k``, has coordinates in the first ``k`` axes.
        updates
            Of shape ``indices.shape[:-1] + shape[k:]``. Narrow ones are widened.

        Returns
        -------
        Variable
            This variable.

        Raises
        ------
        IndexError
            As for `gather_nd`.
        ValueError, TypeError
            As for `assign_add`.
        """
        return self._scatter(np.add, updates, split_coordinates(indices))

    def scatter_nd_sub(self: V, indices: npt.ArrayLike, updates: npt.ArrayLike) -> V:
        """As `scatter_sub`, with the arguments of `scatter_nd_add`."""
        return self._scatter(np.subtract, updates, split_coordinates(indices))

    def scatter_nd_max(self: V, indices: npt.ArrayLike, updates: npt.ArrayLike) -> V:
        """As `scatter_max`, with the arguments of `scatter_nd_add`."""
        return self._scatter(np.fmax, updates, split_coordinates(indices))

    def scatter_nd_min(self: V, indices: npt.ArrayLike, updates: npt.ArrayLike) -> V:
        """As `scatter_min`, with the arguments of `scatter_nd_add`."""
        return self._scatter(np.fmin, updates, split_coordinates(indices))

    def _update(self: V, ufunc: np.ufunc, other: Any) -> V:
        operand = self._values(ufunc, other)
        updates.check_in_place(ufunc, operand.shape, self.shape, self.name)
        self._write(updates.Update(ufunc, operand))
        return self

    # Copying and printing

    def __getstate__(self) -> dict[str, Any]:
        slots = (
            name
            for cls in type(self).__mro__
            for name, member in vars(cls).items()
            if isinstance(member, types.MemberDescriptorType) and hasattr(self, name)
        )
        # A subclass may have slots.
        state = vars(self) | {name: getattr(self, name) for name in slots}
        if "_storage" in state:
            state["_storage"] = as_plain(self._storage.read(None))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            object.__setattr__(self, name, value)
        if "_storage" in state:
            self._storage = Storage(state["_storage"].copy())

    def _describe(self, detail: str, show_scalar: Callable[[Any], str]) -> str:
        with errstate(over="ignore"), setting(TRACER, None), without_weights():
            value = as_plain(self[...])
        text = repr(value) if value.ndim else show_scalar(value[()])
        text = f"\n{text}" if "\n" in text else text
        kind = type(self).__name__
        return f"<{kind} {self.name!r} shape={self.shape} dtype={self.dtype}{detail}, numpy={text}>"

    def __repr__(self) -> str:
        return self._describe("", str)
