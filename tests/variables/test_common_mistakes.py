"""Ordinary code on variables that gave wrong numbers in 0.1, with the right ones."""

import types

import numpy as np
import pytest
from support import BF16, E4M3, F16, F32, as_array, assert_same, scope, wrapper

from autocast import AutoCastVariable, Variable, as_variables, cast, value_and_grad, wrap_weights


@pytest.fixture(autouse=True)
def in_bfloat16(no_state_leaks):
    with scope(BF16):
        yield


def test_a_plain_arrays_dot_gets_the_master():
    w, x = wrapper(np.full((500, 500), 1.001, F32)), np.ones(500, F32)
    assert_same(x.dot(w), x.dot(w.numpy()))


def test_a_moving_average_converges():
    w, average = wrapper([1.001, 300.7]), np.zeros(2, F32)
    for _ in range(1500):
        average += 0.01 * (w - average)
    np.testing.assert_allclose(average, [1.001, 300.7], rtol=1e-5)


def test_a_total_of_losses_does_not_stall():
    w, total = wrapper([0.5, 0.5]), 0.0
    for _ in range(1000):
        total += value_and_grad(w.sum, w)()[0]
    assert total == sum(wrapper(np.ones(1000, F32))) == 1000


@pytest.mark.parametrize("times", [lambda a, b: a[:, None] * b, np.outer])
def test_rotary_angles(times):
    rates, positions = (1e4 ** -np.linspace(0, 1, 16)).astype(F32), np.arange(4096)
    expected = np.cos(times(positions.astype(F32), rates))
    assert_same(np.cos(times(positions, wrapper(rates))), expected)


def test_ids_keep_their_values():
    w, ids = wrapper([1.0, 1.0]), np.array([1001, 50257])
    for found in (np.column_stack([ids, w])[:, 0], np.where([True, True], ids, w), ids * w):
        assert_same(found, ids.astype(F32))


def test_a_product_with_float8_weights_has_the_scopes_dtype():
    with scope(F16):
        for w in (wrapper(np.ones((2, 2)), E4M3), Variable(np.ones((2, 2)), dtype=E4M3)):
            assert_same(np.ones(2, F32) @ w, as_array([2, 2], F16))


def test_a_round_trip_keeps_the_master():
    w = wrapper([1.001])
    for same in (Variable(w), w.assign(np.array(w))):
        assert_same(same.numpy(), np.float32([1.001]))


def test_weight_decay_is_exact():
    w, g = wrapper([1.001, 2.003]), np.float32([0.5, 0.25])
    expected = w.numpy() * 0.99 - 0.1 * g
    assert_same(w.assign(w * 0.99 - 0.1 * g).numpy(), expected)
    w[[1, 0]] = w[[1, 0]] - 0.1 * g
    assert_same(w.numpy(), expected - 0.1 * g[::-1])


@pytest.mark.parametrize("dtype", [None, BF16], ids=str)
def test_a_write_to_a_row_raises(dtype):
    w = wrapper(np.ones((2, 2)))
    with scope(dtype):
        with pytest.raises(ValueError, match="read-only"):
            w[0][0] = 5
        with pytest.raises(ValueError, match="read-only"):
            w[0].fill(7)
        with pytest.raises(ValueError, match="read-only"):
            np.add.at(w[0], [0], 1)
        row = w[0]
        with pytest.raises(ValueError, match="would not reach the variable"):
            row += 1


def test_transposes_stay_tied():
    table = np.ones((3, 2))
    tied = as_variables({"e": table, "h": table.T})
    kept = np.transpose(tied["e"])
    tied["e"] += 1
    assert kept.tolist() == tied["h"].tolist() == [[2] * 3] * 2


def test_numpy_scalars_are_converted():
    assert_same(as_variables({"t": np.float32(2)})["t"].read_value(), as_array(2, BF16))


def test_the_advice_for_an_object_reaches_all_its_weights():
    model = types.SimpleNamespace(blocks=[types.SimpleNamespace(q={"w": np.ones(2)})])
    for call in (as_variables, lambda model: value_and_grad(float, model)):
        with pytest.raises(TypeError, match="wrap_weights"):
            call(model)
    assert list(wrap_weights(model)) == ["blocks.0.q.w"]


@pytest.mark.peers
def test_a_torch_state_dict_is_converted():
    import torch

    table = torch.full((3, 2), 1.001)
    state = {"e": table, "h": table.T, "b": table[0].bfloat16(), "steps": torch.tensor(3)}
    variables = as_variables(state)
    assert_same(variables["e"].numpy(), table.numpy())
    assert_same(variables["b"].numpy(), np.ones(2, F32))
    assert_same(cast(state, F16)["e"], as_array(table.numpy(), F16))
    assert variables["steps"] is state["steps"]
    assert type(as_variables(table)) is AutoCastVariable
    variables["e"] += 1
    assert_same(variables["h"].numpy(), table.numpy().T + 1)
    with pytest.raises(TypeError, match="detach"):
        as_variables({"w": torch.ones(2, requires_grad=True)})


@pytest.mark.peers
def test_wrap_weights_converts_nothing_of_torch():
    import torch

    model = types.SimpleNamespace(layer=torch.nn.Linear(2, 2), table=torch.ones(2), w=np.ones(2))
    assert list(wrap_weights(model)) == ["w"]
    assert wrap_weights(model.layer) == {}
    assert type(model.table) is type(model.layer(model.table)) is torch.Tensor
