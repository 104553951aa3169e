"""A user's annotated program, which must run, and pass ``mypy --strict`` with no cast or ignore.

The ignores are all in `mistakes`. In strict mode an unused one is an error, so each shows that
mypy catches its line.
"""

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import autocast

Floats = NDArray[np.float32]
Params = dict[str, autocast.AutoCastVariable]


def model(params: Params, x: Floats) -> NDArray[Any]:
    return np.tanh(x @ params["w"] + params["b"])


def from_the_left(params: Params, x: Floats) -> Floats:
    return 0.5 * params["w"] @ x + params["b"]


def embed(params: Params, ids: NDArray[np.int64]) -> Floats:
    return (params["w"][ids] + params["w"][: len(ids)]) @ params["w"].T


def penalty(w: autocast.Variable) -> NDArray[Any]:
    return w.reshape(-1, 2).astype(np.float32).T.copy().ravel()


def total(w: autocast.Variable) -> NDArray[Any]:
    return w.sum(axis=0, dtype=np.float32, keepdims=True)


def made(arrays: dict[str, NDArray[Any]]) -> Params:
    return autocast.as_variables(arrays)


def narrowed(x: NDArray[Any], params: Params) -> NDArray[Any]:
    h = autocast.cast(x, "bfloat16", saturate=True)
    return np.tanh(h @ params["w"] * 2).reshape(2, -1).astype(np.float32)


def in_any_dtype(x: NDArray[Any], dtype: str) -> NDArray[Any]:
    return autocast.cast(x, dtype, rounding="stochastic", rng=np.random.default_rng(0))


def quantized(w: autocast.AutoCastVariable, x: Floats) -> Floats:
    q = autocast.quantize(w, "q8_0", axis=0)
    return x @ q.T + q[0] + q.dequantize()


@autocast.full_precision
def rms_norm(x: Floats, epsilon: float = 1e-6) -> Floats:
    scale: Floats = np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + epsilon)
    return x / scale


@autocast.full_precision(cast_back=False)
def loss(y: NDArray[Any]) -> float:
    return float(y.sum())


@autocast.enable_auto_cast_variables("float16", weights={"w": "q8_0", "b": None})
def outputs(params: Params, x: Floats) -> Iterator[NDArray[Any]]:
    yield model(params, x)


def update(params: Params, step: Floats) -> autocast.AutoCastVariable:
    w = params["w"]
    w -= step
    params["w"] *= 0.5
    w[0] = 1.0
    w[1:] += step[1:]
    return w.assign(w.numpy()).scatter_add(autocast.IndexedSlices(step[:1], [0]))


class Model:
    def __init__(self) -> None:
        self.w, self.mask = np.eye(2), np.tri(2)


def main() -> None:
    x = np.ones((4, 4), np.float32)
    params = made({"w": np.eye(4), "b": np.zeros(4)})
    with autocast.enable_auto_cast_variables(ml_dtypes.bfloat16):
        h = rms_norm(autocast.cast(model(params, x), "bf16"), epsilon=1e-5)
        print(h.sum(), h.reshape(-1).astype(np.float32), loss(h), autocast.current_dtype())
        print(from_the_left(params, x), embed(params, np.arange(2)), narrowed(x, params))
        print(penalty(params["w"]), total(params["w"]), quantized(params["w"], x))
        print(autocast.cast(x, h.dtype), autocast.is_floating(h.dtype), in_any_dtype(x, "e4m3"))
        print(autocast.convert_to_array(params["b"], params["b"].cast_dtype))
    print(update(params, x).name, next(outputs(params, x)))

    nested = autocast.as_variables({"blocks": [{"w": x}], "heads": 2})
    small = autocast.quantize(nested, {"*.w": "q4_0"})
    print(small["blocks"][0]["w"].format, autocast.cast(params, "f16")["w"].shape)
    print(autocast.wrap_weights(Model(), where=lambda path, array: array.ndim > 1)["w"].shape)

    steps = autocast.Variable(0, name="steps", aggregation="only_first_replica")
    print({steps.ref(): int(steps.assign_add(1))})
    policy = autocast.Policy("mixed_float16")
    with policy.scope():
        print(policy.cast_to_compute(x) @ autocast.create_autocast_variable(autocast.Variable(x)))


def mistakes(params: Params, x: Floats) -> None:
    w = params["w"]
    w.asign(x)  # type: ignore[attr-defined]
    w.assign(None)  # type: ignore[arg-type]
    w.scatter_add(x)  # type: ignore[arg-type]
    w.sum(axes=0)  # type: ignore[call-arg]
    w -= params  # type: ignore[arg-type]
    autocast.cast(x, "bf16", rounding="up")  # type: ignore[call-overload]
    autocast.cast(x, "bf16", saturated=True)  # type: ignore[call-overload]
    autocast.cast(x, 16)  # type: ignore[call-overload]
    autocast.quantize(x, "q8_0").dequantise()  # type: ignore[attr-defined]
    autocast.as_variables({"w": x})["w"].nunpy()  # type: ignore[attr-defined]
    autocast.as_variables(x, aggregation="average")  # type: ignore[call-overload]
    autocast.create_autocast_variable(x)  # type: ignore[arg-type]
    autocast.enable_auto_cast_variables(autocast.Policy("float32"))  # type: ignore[arg-type]
    rms_norm(x, eps=1e-5)  # type: ignore[call-arg]
    outputs(x, params)  # type: ignore[arg-type]


if __name__ == "__main__":
    main()
