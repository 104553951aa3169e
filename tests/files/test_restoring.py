"""`restore` into arrays, numbers, tied weights and views: everything, or nothing."""

import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, E4M3, F16, F32, F64, as_array, assert_same, lay_out, layouts, wrapper

from autocast import Variable, as_variables, restore, save
from autocast.distribute import DistributedVariable

VALUES = np.arange(6.0).reshape(2, 3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights"


def read_only(array):
    array.flags.writeable = False
    return array


@given(st.sampled_from([F16, BF16, E4M3, F32, F64, np.int8, np.uint64]), layouts)
def test_arrays_are_filled_in_place(tmp_path_factory, dtype, layout):
    path = tmp_path_factory.getbasetemp() / "filled"
    save(path, {"m": VALUES.astype(int) if dtype in (np.int8, np.uint64) else VALUES})
    array = lay_out(np.zeros((2, 3), dtype), layout)
    restore(path, {"m": array})
    assert array.astype(F64).tolist() == VALUES.tolist()


def test_every_kind_of_writeable_array_is_filled(path):
    save(path, {"narrow": VALUES, "mapped": VALUES, "step": 7, "halves": [*VALUES]})
    whole = np.zeros((2, 3))
    nest = {
        "narrow": as_array(whole, BF16),
        "mapped": np.memmap(path.with_name("map"), F32, "w+", shape=(2, 3)),
        "step": np.array(0),
        "halves": tuple(whole),
    }
    restore(path, nest)
    assert_same(nest["narrow"], VALUES.astype(BF16))
    assert (nest["step"], nest["mapped"].tolist(), whole.tolist()) == (7, *[VALUES.tolist()] * 2)


def test_what_cannot_be_changed_may_equal_the_file_or_be_absent_from_it(path):
    settings = {
        "heads": 12,
        "rate": 0.1,
        "best": np.nan,
        "causal": True,
        "eps": np.float32(1e-5),
        "single": as_array([3], BF16)[0],
        "ids": read_only(np.arange(3)),
        "sizes": range(2),
    }
    save(path, {"w": 1.0} | settings)
    restore(path, {"w": (w := wrapper(0.0)), "name": "gpt", "act": np.tanh, "n": 2} | settings)
    assert w == 1


@pytest.mark.parametrize(
    ("saved", "leaf"),
    [
        (7, 0),
        (0.5, 0.0),
        (True, False),
        (7, np.int64(0)),
        (7.0, as_array([0], BF16)[0]),
        (VALUES, read_only(np.zeros((2, 3)))),
        (VALUES, np.ma.zeros((2, 3))),
        (VALUES, 0.0),
        (7, "7"),
        (7, object()),
    ],
    ids=lambda x: type(x).__name__,
)
def test_what_cannot_be_changed_and_differs_is_refused(path, saved, leaf):
    save(path, {"w": 1.0, "m": 1.0, "step": saved})
    nest = {"w": wrapper(0.0), "m": np.zeros(())}
    advice = "Put a Variable or a writeable array there, or leave it out and pass partial=True"
    with pytest.raises(ValueError, match=rf"(?s)'step' is.*in the file.*{advice}"):
        restore(path, nest | {"step": leaf})
    assert nest == {"w": 0, "m": 0}
    restore(path, nest, partial=True)
    assert nest == {"w": 1, "m": 1}
    for mended in (np.zeros_like(saved), Variable(np.zeros_like(saved))):
        restore(path, nest | {"step": mended})
        assert np.all(mended == saved)


SHARED = np.zeros(2)


@pytest.mark.parametrize(
    ("saved", "leaves", "message", "mended"),
    [
        ({"m": np.ones(3)}, {"m": np.zeros(2)}, r"'m' has shape \(3,\)", {"m": np.zeros(3)}),
        ({"m": 1.5}, {"m": np.array(0)}, "'m' is float64 in the file", {"m": np.array(0.0)}),
        ({"m": 300}, {"m": np.array(0, np.int8)}, "fit int8.*wider", {"m": np.array(0)}),
        ({"m": 1e6}, {"m": np.zeros((), F16)}, "fit float16.*wider", {"m": np.zeros((), F32)}),
        ({"m": 1e6}, {"m": wrapper(0.0, F16)}, "'m' must fit float16", {"m": wrapper(0.0)}),
        ({"m": 1e300}, {"m": wrapper(0.0)}, "fit float32.*wider", {"m": wrapper(0.0, F64)}),
        ({"m": -np.inf}, {"m": wrapper(0.0, E4M3)}, "fit float8.*wider", {"m": wrapper(0.0)}),
        (
            {"m": [1.0, 1.0], "n": np.array([2.0, 3.0])},
            {"m": [SHARED[0, ...], SHARED[1, ...]], "n": SHARED},
            "'m.0' shares memory.*copy",
            {"m": [SHARED[0, ...].copy(), SHARED[1, ...].copy()], "n": SHARED.copy()},
        ),
    ],
)
@pytest.mark.parametrize("overflow", ["ignore", "raise"])
def test_what_does_not_fit_changes_nothing(path, saved, leaves, message, mended, overflow):
    save(path, {"w": 1.0, "a": 1.0} | saved)
    nest = {"w": wrapper(0.0), "a": np.zeros(())}
    with np.errstate(over=overflow), pytest.raises(ValueError, match=message):
        restore(path, nest | leaves)
    assert nest == {"w": 0, "a": 0} and not any(np.any(x) for x in leaves.values())
    restore(path, nest | mended)
    assert nest == {"w": 1, "a": 1} and np.all(np.equal(mended["m"], saved["m"]))


def test_an_array_that_the_file_lacks_is_left_alone_only_when_asked(path):
    save(path, {"w": 1.0})
    nest = {"w": wrapper(0.0), "m": np.array(5.0)}
    with pytest.raises(ValueError, match=r"'m' is missing from the file \(partial=True"):
        restore(path, nest)
    restore(path, nest, partial=True)
    assert nest == {"w": 1, "m": 5}


def test_a_partial_restore_that_would_restore_nothing_is_refused(path):
    save(path, {"w": 1.0})
    nest = {"params": {"w": np.zeros(())}}
    with pytest.raises(ValueError, match=r"none of the nest's paths.*\['w'\]"):
        restore(path, nest, partial=True)
    restore(path, nest["params"], partial=True)
    assert nest["params"]["w"] == 1


@pytest.mark.parametrize("partial", [False, True])
def test_an_object_that_holds_weights_is_not_skipped(path, partial):
    save(path, {"w": 1.0, "layer": {"w": 2.0}})
    layer = types.SimpleNamespace(w=wrapper(0.0))
    with pytest.raises(ValueError, match=r"'layer\.w' would go inside a SimpleNamespace.*dict"):
        restore(path, {"w": wrapper(0.0), "layer": layer}, partial=partial)
    restore(path, {"w": wrapper(0.0), "layer": vars(layer)}, partial=partial)
    assert layer.w == 2


def test_arrays_are_put_back_if_a_variable_refuses(path):
    class Frozen(DistributedVariable):
        def assign(self, value):
            raise PermissionError

    save(path, [VALUES, VALUES, 1.0])
    nest = [np.zeros((2, 3)), as_array(np.zeros((2, 3)), BF16), Frozen([Variable(0.0)])]
    with pytest.raises(PermissionError):
        restore(path, nest)
    assert not any(x.any() for x in nest)


@pytest.mark.parametrize("convert", [as_variables, dict])
@pytest.mark.parametrize("view", [np.asarray, np.transpose, np.ravel])
@pytest.mark.parametrize("stored", ["e", "h", "eh"])
def test_tied_weights_need_one_of_their_names(path, convert, view, stored):
    whole, zeros = {"e": VALUES, "h": view(VALUES)}, np.zeros((2, 3))
    save(path, {name: whole[name] for name in stored})
    restore(path, nest := convert({"h": view(zeros), "e": zeros}))
    assert [nest[x].tolist() for x in "eh"] == [whole[x].tolist() for x in "eh"]


def test_a_view_alone_restores_its_variable(path):
    save(path, {"h": VALUES.T.ravel()})
    restore(path, {"h": (w := wrapper(np.zeros((2, 3)))).T.reshape(6)})
    assert w.tolist() == VALUES.tolist()


@pytest.mark.parametrize("view", [lambda w: w, np.transpose])
def test_ties_that_the_file_does_not_have_are_refused(path, view):
    save(path, {"e": VALUES, "h": view(VALUES + 1)})
    w, own = wrapper(np.zeros((2, 3))), wrapper(view(np.zeros((2, 3))))
    with pytest.raises(ValueError, match="Give each a variable of its own"):
        restore(path, {"e": w, "h": view(w)})
    with pytest.raises(ValueError, match="'x' is missing"):
        restore(path, {"x": w, "y": view(w)}, partial=True)
    assert not w.any()
    restore(path, {"e": w, "h": own})
    assert (w.sum(), own.sum()) == (15, 21)
