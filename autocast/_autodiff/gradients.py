"""`value_and_grad` and `stop_gradient`."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, Literal, NoReturn, ParamSpec, TypeVar, overload

import numpy as np
import numpy.typing as npt

from autocast import _nest
from autocast._autodiff.sums import accumulator_of
from autocast._autodiff.tape import NOWHERE, Edge, Tape
from autocast._autodiff.threads import Helper, follow_work
from autocast._autodiff.traced import Traced, is_live, live_in, value_of, values_of, would_drop
from autocast._context import TRACER, errstate, setting
from autocast._nest import Nest
from autocast._numerics.dispatch.operands import NUMPY_VALUES, dtype_of, is_float
from autocast._numerics.dispatch.quantized import QuantizedArray
from autocast._numerics.dispatch.rounding import round_to
from autocast._numerics.dispatch.value import Value, read, read_master, read_variable
from autocast._numerics.formats import FLOAT32, FORMATS, NDArray, is_floating
from autocast._unwinding import unwinding
from autocast._variables.distributed import DistributedVariable
from autocast._variables.scope import CASTING_OFF
from autocast._variables.ties import source_of
from autocast._variables.variable import Reference, Variable
from autocast._variables.wrapper import unwrap

P = ParamSpec("P")
T = TypeVar("T")
Watch = Callable[[Variable], Variable | None]  # gives the variable whose gradient a read adds to


def without_warnings() -> contextlib.AbstractContextManager[None]:
    """Return an `np.errstate` that ignores what would warn, and keeps every other setting."""
    return errstate(**{kind: "ignore" for kind, mode in np.geterr().items() if mode == "warn"})


def key_of(variable: Variable) -> Reference:
    """Return a key that all wrappers of a variable share."""
    return unwrap(variable).ref()


def among(variables: Iterable[Variable]) -> Watch:
    """Watch these variables. A read of a distributed one's copy counts as a read of it."""
    variables = list(variables)
    copies = {
        key_of(x): v for v in variables if isinstance(v, DistributedVariable) for x in v.values
    }
    owners = copies | {key_of(variable): variable for variable in variables}
    return lambda variable: owners.get(key_of(variable))


def trainable_but(frozen: Iterable[Variable] = ()) -> Watch:
    keys = set(map(key_of, frozen))
    return lambda variable: (
        variable if variable.trainable and key_of(variable) not in keys else None
    )


class Trace(Tape):
    """The tape of one call, which traces the reads of the variables that it `watches`."""

    def __init__(self, watches: Watch) -> None:
        super().__init__()
        self._watches = watches
        self._nodes: dict[Reference, int] = {}
        self._written: dict[Reference, int] = {}
        self._bit_numbers = itertools.count()
        self._bits: dict[int, Reference] = {}  # the variable that each bit of `sources` stands for
        self._wanted: Container[Reference] = ()

    def _leaf(self, key: Reference) -> int:
        if key not in self._nodes:
            node, bit = self.add([]), 1 << next(self._bit_numbers)
            self.sources[node], self._bits[bit] = bit, key
            self._nodes.setdefault(key, node)  # Another thread may have been first.
        return self._nodes[key]

    def _dead_end(self, what: str, advice: str) -> int:
        """Return a node that it is an error for a gradient to reach."""

        def refuse(gradient: Any) -> NoReturn:
            raise would_drop(what, advice)

        return self.add([Edge(NOWHERE, FLOAT32, (), refuse)])

    def _node_of(self, variable: Variable) -> int | None:
        key = key_of(variable)
        if not self.is_open:  # This task or thread has outlived the call.
            return None
        if key in self._written:
            return self._written[key]
        if not is_floating(variable.dtype) or (owner := self._watches(variable)) is None:
            return None
        return self._leaf(key_of(owner))

    def follows(self, variable: Variable) -> bool:
        return self._node_of(variable) is not None

    def read(self, variable: Variable, value: Any) -> Any:
        node = self._node_of(variable)
        return value if node is None else Traced(value, self, node)

    def stored(self, variable: Variable, value: Any) -> Any:
        value = _nest.substitute(read_master, value)
        if live_in(value) and is_floating(variable.dtype):
            self._written[key_of(variable)] = self._dead_end(
                f"Storing it in variable {variable.name!r}, and reading it back,",
                "Use the value itself.",
            )
        return values_of(value)

    def bookmark(self) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """Return a function like `reopened`, under which the same reads are traced as are now."""
        written = dict(self._written)

        def reopened() -> contextlib.AbstractContextManager[None]:
            self._written = dict(written)
            return self.reopened()

        return reopened

    def cut_off(self, result: Any) -> Any:
        """Return what another thread has computed from a traced value that it converted."""
        node = self._dead_end(
            "Conversion to an ndarray or a number, in a thread's task whose result is used here,",
            "In the task, use the value itself for np.asarray(x) or float(x), NumPy's functions "
            "for math's, and @ for plain.dot(x).",
        )

        def cut(leaf: Any) -> Any:
            value = np.float64(leaf) if type(leaf) is float else value_of(leaf)
            return Traced(value, self, node) if is_float(value) else leaf

        return _nest.substitute(cut, result)

    def adopt(self, kept: Traced) -> bool:
        """Trace a value of an earlier gradient if it is from a watched variable, and say if so.

        How it was computed is forgotten, so it is an error for that variable's gradient to need it.
        """
        earlier = kept._tape._bits if isinstance(kept._tape, Trace) else {}
        keys = [key for bit, key in earlier.items() if bit & kept._sources]
        owners = [self._watches(key.deref()) for key in keys]
        if all(owner is None for owner in owners):
            return False

        def refuse(key: Reference, gradient: Any) -> None:
            if key in self._wanted:
                raise would_drop(
                    f"Using what an earlier gradient call computed from {key.deref().name!r}",
                    "Compute it again in this call.",
                )

        keys = [key if x is None else key_of(x) for key, x in zip(keys, owners, strict=True)]
        edges = [Edge(self._leaf(key), FLOAT32, (), functools.partial(refuse, key)) for key in keys]
        kept._take_over(Traced(kept._value, self, self.add(edges)))
        return True

    @property
    def needs_scaling(self) -> bool:
        """Whether a gradient will be rounded to a format with less range than float32's."""
        least = FORMATS[np.float32].min_exponent
        return any(FORMATS[dtype.type].min_exponent > least for dtype in self.rounded_to)

    def gradients(
        self,
        loss: Any,
        variables: Sequence[Variable],
        *,
        scale: float = 1.0,
        repeatable: bool = False,
    ) -> list[Any]:
        """Return the gradients of ``loss * scale``, a single value, and end the recording.

        Scaled gradients are float32 or wider, whatever the masters are. After a `repeatable` call,
        another can be made.
        """
        loss = checked_loss(loss)
        if is_live(loss) and loss._tape is not self:
            raise would_drop(
                "Returning a value of another gradient call", "Compute it in this one."
            )
        is_own = type(loss) is Traced and loss._tape is self
        dtypes = {
            key_of(v): dtype_of(v) if scale == 1 else accumulator_of(dtype_of(v)) for v in variables
        }
        nodes, self._wanted = [self._nodes.get(key, NOWHERE) for key in dtypes], dtypes
        # Overflow is how a loss scale is found, and shows in the gradients.
        with setting(TRACER, None), CASTING_OFF, without_warnings():
            seeds = [(loss._node, _seed(loss, scale))] if is_own else []
            sums = self.backward(seeds, nodes, repeatable)
            found = {key: x.result(dtypes[key]) for key, x in zip(dtypes, sums, strict=True)}
        unclaimed = dict(found)  # A variable that is named twice gets two arrays.
        keys = map(key_of, variables)
        return [
            unclaimed.pop(key) if key in unclaimed else copy.deepcopy(found[key]) for key in keys
        ]


def _seed(loss: Traced, scale: float) -> NDArray:
    dtype = dtype_of(loss)
    return round_to(np.full(loss.shape, scale, accumulator_of(dtype)), dtype, "the gradient")


def depends_on(value: Any, others: Iterable[Any]) -> bool:
    """Return whether a traced value is one of `others`, or was computed from one."""
    if type(value) is not Traced:
        return False
    tape = value._tape
    nodes = {x._node for x in others if type(x) is Traced and x._tape is tape}
    return tape.reaches(value._node, nodes)


def checked_loss(loss: Any) -> Any:
    value = value_of(loss := read(loss))
    if not (is_float(value) or isinstance(value, float)):
        what = value.dtype if isinstance(value, NUMPY_VALUES) else type(value).__name__
        raise TypeError(
            f"can only differentiate a single float, got {what}: "
            + ("pass has_aux=True" if isinstance(value, tuple) else "return the loss, as a float")
        )
    if np.size(value) != 1:
        raise ValueError(
            f"can only differentiate a single value, got shape {np.shape(value)}: return its sum "
            "or its mean"
        )
    return loss


def loss_and_aux(result: Any) -> Sequence[Any]:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(
            "with has_aux=True, the function must return (value, aux), got "
            f"{type(value_of(result)).__name__}: return both, or leave has_aux out"
        )
    return result


def open_trace() -> Trace | None:
    tracer = TRACER.get()
    return tracer if isinstance(tracer, Trace) and tracer.is_open else None


@unwinding
def tracing(watches: Watch) -> Iterator[Trace]:
    if open_trace():
        raise NotImplementedError(
            "cannot take a gradient inside a function that is being differentiated: there are no "
            "second derivatives. Take it before, and pass it in."
        )
    if type(helper := TRACER.get()) is Helper:
        helper.has_converted = True  # The results of this gradient are plain arrays to the other.
    follow_work()
    trace = Trace(watches)
    try:
        with setting(TRACER, trace):
            yield trace
    finally:
        trace.close()


def variables_in(nest: Any) -> list[Variable]:
    """Return the variables of a nest, which must not hold a float array in place of one.

    It may hold live views of them, as it does for tied weights.
    """
    leaves = list(_nest.leaves_with_paths(nest))
    variables = [leaf for _, leaf in leaves if isinstance(leaf, Variable)]
    keys = set(map(key_of, variables))
    if not variables and any(type(leaf) is QuantizedArray for _, leaf in leaves):
        raise TypeError(
            "expected variables, got only QuantizedArrays, which are constants: train adapters "
            "beside them, or make variables of their dequantize() with autocast.as_variables"
        )
    for path, leaf in leaves:
        if (source := source_of(leaf)) is not leaf:
            if key_of(source) in keys:
                continue
            raise TypeError(
                f"expected variables, got a VariableView of {source.name!r}"
                f"{path and f' at {path!r}'} without that variable: pass the variable "
                "itself, which gets the view's gradient"
            )
        is_setting = leaf is None or isinstance(leaf, str | int | float | np.generic)
        is_constant = isinstance(leaf, np.ndarray | QuantizedArray) and not is_float(leaf)
        if not (isinstance(leaf, Variable) or ((is_setting or is_constant) and path)):
            raise TypeError(
                f"expected variables, got {type(leaf).__name__}{path and f' at {path!r}'}: make "
                "them with autocast.as_variables or autocast.wrap_weights, or pass a model's "
                "trainable_variables"
            )
    return variables


@overload
def value_and_grad(
    fn: Callable[P, npt.ArrayLike], variables: Nest, *, has_aux: Literal[False] = ...
) -> Callable[P, tuple[NDArray, Nest]]: ...
@overload
def value_and_grad(
    fn: Callable[P, tuple[npt.ArrayLike, T]], variables: Nest, *, has_aux: Literal[True]
) -> Callable[P, tuple[tuple[NDArray, T], Nest]]: ...
@overload
def value_and_grad(
    fn: Callable[P, Any], variables: Nest, *, has_aux: bool
) -> Callable[P, tuple[Any, Nest]]: ...
def value_and_grad(
    fn: Callable[P, Any], variables: Nest, *, has_aux: bool = False
) -> Callable[P, tuple[Any, Nest]]:
    """Return a function that calls `fn`, and gives its value and its gradients.

    Parameters
    ----------
    fn
        Plain NumPy code that reads `variables` and returns a single float.
    variables
        A variable, or a nest of them. The gradients have the same form: each in its master's dtype,
        None if the value does not depend on it, or `IndexedSlices` if only rows of it were read.
        A live view of one of them gets None, since its variable gets the sum. So does a
        `QuantizedArray`, which is a constant.
    has_aux
        `fn` returns ``(value, aux)``, where `aux` is any nest.

    Returns
    -------
    function
        It takes the arguments of `fn`, and gives ``(value, gradients)``, or with `has_aux`
        ``((value, aux), gradients)``. None of those is traced.

    Raises
    ------
    TypeError
        If `variables` holds a float array in place of a variable. In a call, if the value is no
        float, or `fn` does what would lose a gradient: it converts a traced value, calls a function
        that has no rule, or reads back what it has stored in a variable.
    ValueError
        In a call, if the value has several elements, or `fn` changes a plain array of over 64 KB
        that the gradient needs. Such an array is not copied.
    NotImplementedError
        If it is called within another gradient.

    Notes
    -----
    Ties in a maximum share the gradient equally, `clip` passes it on a bound, and `abs`, norms and
    `std` have gradient 0 at 0. `cholesky` and `eigh` read one triangle of a matrix, and the other
    has gradient 0. Each write to a traced array copies it.

    Examples
    --------
    >>> w = autocast.as_variables(np.array([1.0, 2.0]))
    >>> with autocast.enable_auto_cast_variables("float16"):
    ...     value_and_grad(lambda x: np.sum(x * w**2), w)(3.0)
    (Array(15., dtype=float16), array([ 6., 12.], dtype=float32))
    """
    if not callable(fn):
        raise TypeError(f"expected a function to differentiate, got {fn!r:.60}: pass it uncalled")
    variables_in(variables)

    def differentiated(*args: P.args, **kwargs: P.kwargs) -> tuple[Any, Any]:
        chosen = variables_in(variables)
        with tracing(among(chosen)) as trace:
            result = fn(*args, **kwargs)
            loss, aux = loss_and_aux(result) if has_aux else (result, None)
            loss = read(loss)
            found = iter(trace.gradients(loss, chosen))
        return (
            (value_of(loss), values_of(aux)) if has_aux else value_of(loss),
            _nest.map_leaves(lambda x: next(found) if isinstance(x, Variable) else None, variables),
        )

    return differentiated


@overload
def stop_gradient(x: Value | NDArray) -> NDArray: ...
@overload
def stop_gradient(x: Nest) -> Nest: ...
def stop_gradient(x: Nest) -> Nest:
    """Return values that no gradient flows through.

    Parameters
    ----------
    x
        An array, a variable, a traced value or a nest of them.

    Returns
    -------
    array or nest
        The same values, with variables read, which can be converted, printed or kept.
    """

    def stopped(leaf: Any) -> Any:
        value = value_of(leaf := read_variable(leaf))
        if value is leaf or type(value) is QuantizedArray:
            return value
        return value.copy() if value.flags.writeable else value

    return _nest.substitute(stopped, x)
