"""`value_and_grad`, `stop_gradient` and `custom_gradient`."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, ParamSpec

import numpy as np

from autocast import _nest
from autocast._autodiff.recording import keep, record_jointly, shape_of
from autocast._autodiff.tape import NOWHERE, Edge, Tape
from autocast._autodiff.traced import Traced, is_live, live_in, value_of, values_of, would_drop
from autocast._numerics.array import wrap
from autocast._numerics.formats import FLOAT32, FORMATS
from autocast._numerics.operands import NUMPY_VALUES, is_float
from autocast._numerics.state import SCOPE, read
from autocast._variables.distributed import DistributedVariable
from autocast._variables.hooks import TRACER, setting
from autocast._variables.scope import enable_auto_cast_variables
from autocast._variables.variable import Reference, Variable
from autocast._variables.wrapper import unwrap

P = ParamSpec("P")
Watch = Callable[[Variable], Variable | None]  # gives the variable whose gradient a read adds to


def without_warnings() -> contextlib.AbstractContextManager[None]:
    """Return an `np.errstate` that ignores what would warn, and keeps every other setting."""
    return np.errstate(**{kind: "ignore" for kind, mode in np.geterr().items() if mode == "warn"})  # type: ignore[arg-type]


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

    def _node_of(self, variable: Variable) -> int | None:
        key = key_of(variable)
        if not self.is_open:  # in a task or thread that has outlived the call
            return None
        if key in self._written:
            return self._written[key]
        if variable.dtype.type not in FORMATS or (owner := self._watches(variable)) is None:
            return None
        if (key := key_of(owner)) not in self._nodes:
            self._nodes.setdefault(key, self.add([]))
        return self._nodes[key]

    def follows(self, variable: Variable) -> bool:
        return self._node_of(variable) is not None

    def read(self, variable: Variable, value: Any) -> Any:
        node = self._node_of(variable)
        return value if node is None else Traced(value, self, node)

    def stored(self, variable: Variable, value: Any) -> Any:
        value = _nest.substitute(read, value)
        if live_in(value) and variable.dtype.type in FORMATS:

            def refuse(gradient: Any) -> NoReturn:
                raise would_drop(
                    f"Storing it in variable {variable.name!r}, and reading it back,",
                    "Use the value itself.",
                )

            self._written[key_of(variable)] = self.add([Edge(NOWHERE, FLOAT32, (), refuse)])
        return values_of(value)

    def gradients(self, loss: Any, variables: Sequence[Variable]) -> list[Any]:
        """Return the gradients of a single value, and close the tape."""
        loss = checked_loss(loss)
        masters = {key_of(variable): variable.dtype for variable in variables}
        nodes = [self._nodes.get(key, NOWHERE) for key in masters]
        seeds = [(loss._node, np.ones(loss.shape, loss.dtype))] if is_live(loss) else []
        if seeds and loss._tape is not self:
            raise would_drop("Returning the value of another gradient call")
        # Overflow is how a loss scale is found, and shows in the gradients.
        with setting(TRACER, None), enable_auto_cast_variables(None), without_warnings():
            sums = self.backward(seeds, nodes)
            found = {key: x.result(masters[key]) for key, x in zip(masters, sums, strict=True)}
        unclaimed = dict(found)  # a variable that is named twice gets two arrays
        keys = map(key_of, variables)
        return [
            unclaimed.pop(key) if key in unclaimed else copy.deepcopy(found[key]) for key in keys
        ]


def checked_loss(loss: Any) -> Any:
    value = value_of(loss := read(loss))
    if not (is_float(value) or isinstance(value, float)):
        advice = "has_aux=True" if isinstance(value, tuple) else "a float"
        what = value.dtype if isinstance(value, NUMPY_VALUES) else type(value).__name__
        raise TypeError(
            f"can only differentiate a single float, got {what}: did you mean {advice}?"
        )
    if np.size(value) != 1:
        raise ValueError(
            f"can only differentiate a single value, got shape {np.shape(value)}: return its sum "
            "or its mean"
        )
    return loss


def open_trace() -> Trace | None:
    tracer = TRACER.get()
    return tracer if isinstance(tracer, Trace) and tracer.is_open else None


@contextlib.contextmanager
def tracing(watches: Watch) -> Iterator[Trace]:
    if open_trace():
        raise NotImplementedError(
            "cannot take a gradient inside a function that is being differentiated: there are no "
            "second derivatives. Take it before, and pass it in."
        )
    trace = Trace(watches)
    try:
        with setting(TRACER, trace):
            yield trace
    finally:
        trace.close()


def variables_in(nest: Any) -> list[Variable]:
    """Return the variables of a nest, which must not hold a float array in place of one."""
    leaves = list(_nest.leaves_with_paths(nest))
    for path, leaf in leaves:
        is_setting = leaf is None or isinstance(leaf, str | int | float | np.generic)
        is_table = isinstance(leaf, np.ndarray) and not is_float(leaf)
        if not (isinstance(leaf, Variable) or ((is_setting or is_table) and path)):
            raise TypeError(
                f"expected variables, got {type(leaf).__name__}{path and f' at {path!r}'}: make "
                "them with autocast.as_variables, or pass a model's trainable_variables"
            )
    return [leaf for _, leaf in leaves if isinstance(leaf, Variable)]


def value_and_grad(
    fn: Callable[P, Any], variables: Any, *, has_aux: bool = False
) -> Callable[P, tuple[Any, Any]]:
    """Return a function that calls `fn`, and gives its value and its gradients.

    Parameters
    ----------
    fn
        Plain NumPy code that reads `variables` and returns a single float.
    variables
        A variable, or a nest of them. The gradients have the same form: each in its master's dtype,
        None if the value does not depend on it, or `IndexedSlices` if only rows of it were read.
    has_aux
        `fn` returns ``(value, aux)``, and the result is ``((value, aux), gradients)``.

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
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(
                    f"with has_aux=True, fn must return (value, aux), got {type(result).__name__}"
                )
            loss = read(result[0] if has_aux else result)
            found = iter(trace.gradients(loss, chosen))
        return (
            (value_of(loss), values_of(result[1])) if has_aux else value_of(loss),
            _nest.map_leaves(lambda x: next(found) if isinstance(x, Variable) else None, variables),
        )

    return differentiated


def stop_gradient(x: Any) -> Any:
    """Return the values of `x`, which may be a nest, as arrays that no gradient flows through."""

    def stopped(leaf: Any) -> Any:
        value = value_of(leaf := read(leaf))
        return value.copy() if value is not leaf and value.flags.writeable else value

    return _nest.substitute(stopped, x)


def _read_only(leaf: Any) -> Any:
    """Return an argument as an array that will be the same in the backward pass."""
    if not isinstance(value_of(leaf), np.ndarray):
        return value_of(leaf)
    value = keep(leaf).view()
    value.flags.writeable = False
    return value


def _by_operand(name: str, args: Sequence[Any], shapes: list[Any], returned: Any) -> list[Any]:
    """Return what a custom rule `returned` as a gradient for each leaf of `args`, checked."""
    # A single argument's gradient may come bare, or, if that is an array, in a tuple or list.
    is_listed = isinstance(returned, tuple | list) and not isinstance(args[0], _nest.CONTAINERS)
    gradients = [returned] if len(args) == 1 and not is_listed else returned
    if not isinstance(gradients, tuple | list) or len(gradients) != len(args):
        raise ValueError(
            f"the gradient function of {name} must return a gradient, or None, for each of the "
            f"{len(args)} positional arguments, got {returned!r:.80}"
        )
    found: list[Any] = []
    for arg, gradient in zip(args, gradients, strict=True):
        count = len(_nest.leaves(arg))
        if gradient is None or all(x is None for x in shapes[len(found) :][:count]):
            found += [None] * count
        elif _nest.flat_dict(gradient).keys() == _nest.flat_dict(arg).keys():
            found += map(_nest.flat_dict(gradient).get, _nest.flat_dict(arg))
        else:
            raise ValueError(
                f"the gradient function of {name} returned {gradient!r:.80}: expected a gradient "
                "in the form of its argument"
            )
    for i, (gradient, shape) in enumerate(zip(found, shapes, strict=True)):
        if gradient is not None and shape is not None:
            found[i] = np.array(gradient, None if is_float(gradient) else np.float64)[...]
            if found[i].shape != shape:
                raise ValueError(
                    f"the gradient function of {name} returned shape {found[i].shape} for an "
                    f"argument of shape {shape}: sum over the axes that were broadcast"
                )
    return found


def custom_gradient(fn: Callable[P, tuple[Any, Callable[..., Any]]]) -> Callable[P, Any]:
    """Decorate a function that returns its result and the function that gives its gradients.

    `fn` gets plain arrays, with variables read, and so may call anything. The gradient function
    takes the gradient of each result, and returns one for each positional argument, or None. It
    runs in the scope that `fn` ran in.

    >>> @custom_gradient
    ... def rounded(x):
    ...     return np.rint(x), lambda upstream: upstream  # a straight-through estimator
    >>> w = autocast.Variable(1.4)
    >>> print(*value_and_grad(lambda: rounded(w) ** 2, w)())
    1.0 2.0
    """
    name = getattr(fn, "__qualname__", repr(fn))

    @functools.wraps(fn)
    def decorated(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _nest.substitute(read, (args, kwargs))
        operands = _nest.leaves(args)
        pair = fn(*_nest.substitute(_read_only if live_in(args) else value_of, args), **kwargs)
        if not (isinstance(pair, tuple) and len(pair) == 2 and callable(pair[1])):
            raise TypeError(f"{name} must return (result, gradient function), got {pair!r:.80}")
        result, gradient_function = _nest.substitute(read, pair[0]), pair[1]
        if live_in(result, kwargs):
            raise TypeError(
                f"{name} uses a traced value or variable that its gradient function cannot answer "
                "for: pass that as a positional argument"
            )
        if not any(map(is_live, operands)):
            return result
        shapes, frame = [shape_of(x) if is_live(x) else None for x in operands], SCOPE.get()
        forms = _nest.map_leaves(lambda _: None, (args, result))

        def pullback(upstream: list[Any]) -> list[Any]:
            remaining = (x if x is None else wrap(x.copy()) for x in upstream)
            given = _nest.map_leaves(lambda _: next(remaining), forms[1])
            with setting(SCOPE, frame):
                returned = gradient_function(*given if isinstance(given, tuple | list) else [given])
            return _by_operand(name, forms[0], shapes, returned)

        # Copies, because the results may be views of the arguments, or buffers that are reused.
        values = [
            np.float64(x) if type(x) is float else x.copy() if is_float(x) else x
            for x in _nest.leaves(values_of(result))
        ]
        if not any(map(is_float, values)):
            raise TypeError(
                f"{name} must return float arrays, or a nest of them, got {result!r:.80}: the "
                "gradient would be dropped"
            )
        traced = iter(record_jointly(values, operands, pullback))
        return _nest.map_leaves(lambda _: next(traced), result)

    return decorated
