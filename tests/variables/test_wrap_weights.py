"""`wrap_weights` finds each array of a model, and it and `as_variables` keep ties."""

import collections
import dataclasses
import logging
import types

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, F16, F32, F64, as_array, assert_same, filled_shapes, lay_out, scope

import autocast
from autocast import AutoCastVariable, Variable, as_variables, value_and_grad, wrap_weights

Pair = collections.namedtuple("Pair", "a b")


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("a", "unset")


class MoreSlotted(Slotted):
    __slots__ = ("b",)

    def __init__(self, a, b):
        self.a, self.b = a, b


@dataclasses.dataclass(frozen=True)
class Frozen:
    a: object
    b: object


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenSlotted:
    a: object
    b: object


BY_NAME = [Plain, MoreSlotted, Frozen, FrozenSlotted, Pair, types.SimpleNamespace, dict]
BY_INDEX = [list, tuple, collections.deque]
plans = st.recursive(
    st.integers(-2, 3),
    lambda inner: st.tuples(st.sampled_from(BY_NAME + BY_INDEX), inner, inner),
    max_leaves=12,
)


def build(plan, leaves, path, record):
    """Make the model of a plan, and record the number of the leaf at each path."""
    if isinstance(plan, int):
        record[path] = plan
        return leaves[plan]
    kind, *children = plan
    keys = "ab" if kind in BY_NAME else "01"
    a, b = (build(x, leaves, f"{path}.{k}", record) for k, x in zip(keys, children, strict=True))
    return kind(a=a, b=b) if kind in BY_NAME else kind([a, b])


def follow(x, path):
    for key in path.split("."):
        x = x[int(key)] if key.isdigit() else x[key] if isinstance(x, dict) else getattr(x, key)
    return x


@given(plans, st.sets(st.integers(0, 3)))
def test_each_chosen_array_becomes_one_variable(plan, unwanted):
    arrays = [np.full(2, i, dtype) for i, dtype in enumerate([F16, F32, F64])]
    leaves, record = [*arrays, as_array([3, 3], BF16), np.arange(2), np.float64(0.5)], {}
    model = Plain(root=build(plan, leaves, "root", record))

    def where(path, array):
        return record[path] not in unwanted

    weights, names = wrap_weights(model, where=where), {}
    for path, number in record.items():
        found = follow(model, path)
        if number < 0 or number in unwanted:
            assert found is leaves[number]
        else:
            assert isinstance(found, AutoCastVariable)
            assert found is weights[found.name] and found.name == names.setdefault(number, path)
            assert_same(found.numpy(), np.full(2, number, F32))
    assert list(weights) == list(names.values())
    root, again = model.root, wrap_weights(model, where=where)
    assert list(again) == list(weights) and all(again[k] is weights[k] for k in weights)
    assert model.root is root


def test_links_between_layers_do_not_lengthen_paths():
    model = Plain(layers=[Plain(next=None, w=np.ones(1)) for _ in range(3)], last=np.ones(1))
    for layer, following in zip(model.layers, [*model.layers[1:], model], strict=True):
        layer.next = following
    assert list(wrap_weights(model)) == ["layers.0.w", "layers.1.w", "layers.2.w", "last"]


@pytest.mark.parametrize("link", [lambda x: Plain(a=x), lambda x: (x,)])
def test_a_deep_chain(link):
    chain = np.ones(1)
    for _ in range(5000):
        chain = link(chain)
    ((path, variable),) = wrap_weights(model := [chain]).items()
    assert follow(model, path) is variable


def test_a_shared_tuple_is_rebuilt_once():
    pair = Pair(np.ones(1), 2)
    model = Plain(a=pair, b=[(pair,)])
    assert wrap_weights(model)["a.a"] is model.a.a
    assert model.a is model.b[0][0] and type(model.a) is Pair


def test_what_is_not_the_models_is_left_alone():
    class Net(Plain):
        table = np.ones(1)

        @property
        def costly(self):
            raise AssertionError

    module, function, record = types.ModuleType("m"), lambda: 0, logging.makeLogRecord({})
    module.w = function.w = record.w = array = np.ones(1)
    sparse, layer = scipy.sparse.csr_matrix(np.eye(2)), autocast.layers.Dense(1)
    layer(np.ones((1, 1)))
    others = [module, function, record, Net, sparse, layer]
    assert list(wrap_weights(Net(w=np.ones(1), others=others))) == ["w"]
    assert wrap_weights(others) == {}
    assert module.w is function.w is record.w is array
    assert type(Net.table) is type(sparse.data) is np.ndarray


def test_a_model_from_a_library_is_searched():
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    model = make_pipeline(StandardScaler()).fit(np.eye(2))
    assert "steps.0.1.mean_" in wrap_weights(model)
    assert wrap_weights(Plain(scaler=StandardScaler().fit(np.eye(2)))) == {}


class ReadOnly(dict):
    def __setitem__(self, key, value):
        raise RuntimeError("frozen")


WHOLE = np.ones((2, 4))


@pytest.mark.parametrize(
    ("error", "message", "bad"),
    [
        (TypeError, "'bad.w'.*ReadOnly", ReadOnly(w=np.ones(1))),
        (TypeError, "'bad'.*MaskedArray", np.ma.ones(1)),
        (ValueError, "'bad.0' shares memory with 'bad.1'", [WHOLE[:, 1:3], WHOLE]),
        (ValueError, "path 'bad.1'", {1: np.ones(1), "1": np.ones(1)}),
        (FloatingPointError, "overflow", np.array([1e300])),
    ],
)
def test_all_or_nothing(error, message, bad):
    model = Plain(w=np.ones(1), pair=(np.ones(1),), bad=bad)
    before = dict(vars(model))
    with np.errstate(over="raise"), pytest.raises(error, match=message):
        wrap_weights(model)
    assert all(vars(model)[name] is value for name, value in before.items())
    assert len(wrap_weights(model, where=lambda path, _: not path.startswith("bad"))) == 2


def test_slices_that_share_no_element_are_weights_of_their_own():
    assert len(wrap_weights(np.split(WHOLE, 4, axis=1))) == 4


def test_bad_calls():
    for model in (np.ones(1), Plain, np, lambda: 0, 1.0, None, "a", autocast.layers.Dense(1)):
        with pytest.raises(TypeError, match="pass an instance"):
            wrap_weights(model)
    with pytest.raises(TypeError, match="as_variables"):
        wrap_weights((np.ones(1),))
    with pytest.raises(TypeError, match="where must be a function"):
        wrap_weights({}, where="w")


@st.composite
def rearrangements(draw, array):
    """Transposes and reshapes of `array`, which may have had to copy it."""
    for _ in range(draw(st.integers(0, 3))):
        array = array.transpose(draw(st.permutations(range(array.ndim))))
        if draw(st.booleans()):
            shape = draw(st.permutations([*array.shape, 1]))
            array = array.reshape(draw(st.sampled_from([shape, [shape[0], -1], [-1]])))
    return array.view()


def wrapped(nest):
    wrap_weights(nest)
    return nest


@given(
    st.data(),
    filled_shapes,
    st.sampled_from(["C", "F", "reversed", "strided"]),
    st.sampled_from([as_variables, wrapped]),
)
def test_a_write_reaches_what_it_would_in_numpy(data, shape, layout, convert):
    original = lay_out(np.arange(np.prod(shape), dtype=F32).reshape(shape).copy(), layout)
    arrays = [original, *(data.draw(rearrangements(original)) for _ in range(2))]
    arrays = data.draw(st.permutations(arrays))
    made = convert(list(arrays))
    for array, x in zip(arrays, made, strict=True):
        if isinstance(x, Variable):
            x.assign(x.numpy() * 2 + 1)
            array[...] = array * 2 + 1
        for expected, found in zip(arrays, made, strict=True):
            with scope(F16):
                assert_same(found.read_value(), expected.astype(F16))


@pytest.mark.parametrize("convert", [as_variables, wrapped])
@pytest.mark.parametrize("keys", ["eh", "he"])
@pytest.mark.parametrize("view", [np.transpose, np.ravel])
def test_a_nest_with_a_view_trains_and_is_saved(convert, keys, view, tmp_path):
    def make(array):
        return convert({key: array if key == "e" else view(array) for key in keys})

    def loss():
        return np.sum(p["e"] * 2) + np.sum(p["h"] * view(factors))

    p, factors = make(np.ones((2, 3))), np.arange(6, dtype=F32).reshape(2, 3)
    assert p["e"].name == "e"
    gradients = value_and_grad(loss, p)()[1]
    assert gradients["h"] is None
    assert_same(gradients["e"], factors + 2)
    autocast.train.SGD(1.0).minimize(loss, p)
    autocast.save(tmp_path / "tied", p)
    autocast.restore(tmp_path / "tied", other := make(np.zeros((2, 3))))
    assert_same(other["h"].numpy(), view(-1 - factors))

    autocast.save(tmp_path / "untied", {"e": factors, "h": view(factors + 1)})
    with pytest.raises(ValueError, match="'h' is a view of 'e'"):
        autocast.restore(tmp_path / "untied", other)
    assert_same(other["e"].numpy(), -1 - factors)
    with pytest.raises(TypeError, match="pass the variable itself"):
        value_and_grad(loss, {"h": p["h"]})


def test_to_choose_a_view_is_to_choose_its_array():
    model = Plain(head=WHOLE.T, embed=WHOLE)
    for _ in range(2):
        ((name, variable),) = wrap_weights(model, where=lambda path, _: path == "head").items()
        assert name == "embed" and variable is model.embed


def test_narrow_arrays_tie_too():
    h = as_array(np.ones((2, 3)), BF16)
    made = as_variables([h.T, h])
    made[1].assign_add(np.ones((2, 3)))
    assert_same(made[0].numpy(), np.full((3, 2), 2, F32))


@pytest.mark.parametrize("convert", [as_variables, wrapped])
def test_a_view_of_a_plain_variable_is_cast_with_it(convert):
    v = Variable(np.ones((2, 3), F32))
    made = convert([v.T, v])
    v *= 2
    with scope(F16):
        assert_same(made[0].read_value(), np.full((3, 2), 2, F16))


def test_numpy_scalars_are_converted_and_not_tied():
    made = as_variables(dict.fromkeys("tu", np.float32(2)))
    made["t"] += 1
    assert [(v.name, v.numpy()) for v in made.values()] == [("t", 3), ("u", 2)]
    assert as_variables(np.float64(2)).dtype == F32
