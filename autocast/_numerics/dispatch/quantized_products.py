"""Products with a QuantizedArray, which never hold all of it wide."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from autocast._context import OBSERVER
from autocast._numerics.dispatch import products
from autocast._numerics.dispatch.labels import Labels, of_matmul, of_product
from autocast._numerics.dispatch.operands import as_plain, is_float
from autocast._numerics.dispatch.operation import Operation
from autocast._numerics.dispatch.plan import Plan
from autocast._numerics.dispatch.quantized import QuantizedArray
from autocast._numerics.dispatch.rounding import round_to
from autocast._numerics.formats import FLOAT32, NARROW, DType, NDArray
from autocast._numerics.kernels.backend import NATIVE, native
from autocast._numerics.kernels.tiles import spans

Factor = NDArray | QuantizedArray

_PANEL = 1 << 18  # values that the reference implementation decodes at a time


def _sizes_of(
    factors: Sequence[Factor], terms: Sequence[Labels], result: Labels
) -> dict[Hashable, int]:
    """Return each label's length, or raise ValueError. Only the result's axes may broadcast."""
    sizes: dict[Hashable, int] = {}
    for factor, term in zip(factors, terms, strict=True):
        for label, length in zip(term, factor.shape, strict=True):
            known = sizes.setdefault(label, length)
            if known != length and not (1 in (known, length) and label in result):
                raise ValueError(label)
            sizes[label] = known if length == 1 else length
    return sizes


def _by_panels(
    name: str, factors: Sequence[Factor], terms: Sequence[Labels], result: Labels, wide: DType
) -> NDArray:
    """The reference implementation, which cuts the largest QuantizedArray across its blocks."""
    sizes = _sizes_of(factors, terms, result)
    pairs: list[tuple[Any, Labels]] = [*zip(factors, terms, strict=True)]
    q, own = max((p for p in pairs if type(p[0]) is QuantizedArray), key=lambda p: p[0].size)
    across = [x for x, n in zip(own, q.shape, strict=True) if x != own[q.axis] and n == sizes[x]]
    cut = max(across, key=sizes.__getitem__, default=None)
    length, number = sizes.get(cut, 1), {label: i for i, label in enumerate(sizes)}

    def part_of(x: Any, term: Labels, span: slice) -> NDArray:
        cuts = (label == cut and n == length for label, n in zip(term, x.shape, strict=True))
        place = tuple(span if is_cut else slice(None) for is_cut in cuts)
        part = x._part(place) if type(x) is QuantizedArray else x[(*place, ...)]
        return round_to(part, wide, name) if is_float(part) else part.astype(wide)

    pairs = [
        (x, term) if cut in term else (part_of(x, term, slice(None)), term) for x, term in pairs
    ]
    total: Any = np.zeros([sizes[label] for label in result], wide)
    for span in spans(length, max(1, _PANEL * length // max(q.size, 1))):
        arguments: list[Any] = []
        for x, term in pairs:
            arguments += part_of(x, term, span), [number[label] for label in term]
        product = NotImplemented
        if len(pairs) == 2:  # On BLAS, and with NumPy's reports of overflow, which einsum lacks.
            product = products.contract(arguments[0], terms[0], arguments[2], terms[1], result)
        if product is NotImplemented:
            labels = [number[label] for label in result]
            product = np.einsum(*arguments, labels, optimize=len(pairs) > 2)
        total[(*(span if label == cut else slice(None) for label in result), ...)] += product
    return np.asarray(total)


def _on_kernel(
    name: str, factors: Sequence[Factor], terms: Sequence[Labels], result: Labels, final: DType
) -> Any:
    if not NATIVE or len(factors) != 2:
        return NotImplemented
    rounds = products.may_round(final)
    if (terms, result) == of_matmul(*(max(1, x.ndim) for x in factors)):
        return native.product(name, factors[0], factors[1], final, rounds)
    if (plan := products.contraction_of(name, terms[0], terms[1], result)) is None:
        return NotImplemented
    a, b = factors[0].transpose(*plan.left), factors[1].transpose(*plan.right)
    product = native.product(name, a, b, final, rounds, plan.groups)
    return (
        product.transpose(plan.order) if plan.order and product is not NotImplemented else product
    )


def _contract(
    name: str,
    factors: Sequence[Factor],
    terms: Sequence[Labels],
    result: Labels,
    wide: DType,
    final: DType,
) -> NDArray:
    """Return a sum of products, computed in `wide`, in `final`. During an audit, it stays wide."""
    final = final if OBSERVER.get() is None else wide  # An audit judges a result as a whole.
    product = _on_kernel(name, factors, terms, result, final) if wide == FLOAT32 else NotImplemented
    if product is NotImplemented:
        product = round_to(_by_panels(name, factors, terms, result, wide), final, name)
    return np.asarray(product)


def matmul(name: str, a: Factor, b: Factor, wide: DType, final: DType) -> NDArray:
    """As `products.matmul`, where at least one is a QuantizedArray."""
    return _contract(name, (a, b), *of_matmul(a.ndim, b.ndim), wide, final)


def multiply(operation: Operation, kwargs: dict[str, Any], promoted: DType | None) -> Any:
    """Return a product as a plain array or scalar.

    What is unusual or wrong gives NotImplemented, so that NumPy answers for the decoded values.
    """
    options = dict(kwargs)
    try:
        if (found := of_product(operation.name, operation.args, options)) is None:
            return NotImplemented
        operands, terms, result = found
        factors = [x if type(x) is QuantizedArray else as_plain(x) for x in operands]
        sizes = _sizes_of(factors, terms, result)
        shape = tuple(sizes[label] for label in result)
    except (LookupError, TypeError, ValueError):
        return NotImplemented
    others = [x for x in factors if type(x) is not QuantizedArray]
    if not all(map(products.is_factor, others)) or len({*result}) < len(result):
        return NotImplemented
    plan = Plan.make(operation.name, promoted or np.result_type(FLOAT32, *others), options)
    out = options.pop("out", None)
    out = out[0] if type(out) is tuple else out
    fits = out is None or (is_float(out) and out.shape == shape and out.flags.writeable)
    if (
        options.keys() - {"dtype"}
        or plan.compute is None
        or plan.compute.type in NARROW
        or not fits
    ):
        return NotImplemented
    final = plan.result if plan.result is not None and out is None else plan.compute
    product = _contract(operation.name, factors, terms, result, plan.compute, final)
    if out is not None:
        return plan.deliver(product, out)
    return plan.leave(product if operation.name == "tensordot" else product[()])
