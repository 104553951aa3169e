"""The gradient checker. Its reference is the same function on plain float64 arrays."""

import numpy as np

import autocast

STEP = 1e-6


def weighted_sum(results, seed=1):
    """Reduce any results to one number, with weights that every format holds exactly."""
    rng = np.random.default_rng(seed)
    parts = results if isinstance(results, list | tuple) else [results]
    return sum(
        np.sum(part.astype(np.float64) * rng.choice([-2, -1, -0.5, 0.5, 1, 2], np.shape(part)))
        for part in parts
    )


def dense(gradient, like):
    return np.zeros(like.shape) if gradient is None else np.asarray(gradient).astype(np.float64)


def traced_gradients(function, arrays):
    variables = [autocast.Variable(array) for array in arrays]
    value, gradients = autocast.value_and_grad(
        lambda: weighted_sum(function(*(v.read_value() for v in variables))), variables
    )()
    for gradient, variable in zip(gradients, variables, strict=True):
        assert gradient is None or (gradient.dtype, gradient.shape) == (
            variable.dtype,
            variable.shape,
        )
    return value, [*map(dense, gradients, variables)]


def assert_slopes(loss, arrays, gradients, tolerance=1e-6):
    """Check each gradient along a random direction. `loss` takes a list like `arrays`."""
    rng = np.random.default_rng(2)
    for i, (array, gradient) in enumerate(zip(arrays, gradients, strict=True)):
        direction = rng.normal(size=array.shape)
        high, low = (
            loss([*arrays[:i], np.asarray(array + step * direction), *arrays[i + 1 :]])
            for step in (STEP, -STEP)
        )
        slope, claimed = (high - low) / (2 * STEP), np.sum(gradient * direction)
        scale = 1 + abs(high) / 100 + np.sum(abs(gradient * direction))
        assert abs(slope - claimed) <= tolerance * scale, f"operand {i}: {claimed} is not {slope}"


def check_gradients(function, *arrays):
    def loss(arrays):
        return weighted_sum(function(*arrays))

    arrays = [np.asarray(array, np.float64) for array in arrays]
    value, gradients = traced_gradients(function, arrays)
    assert value == loss(arrays)
    assert_slopes(loss, arrays, gradients)
