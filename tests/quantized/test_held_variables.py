"""Variables in a scope with ``weights=``."""

import pickle
import weakref

import gguf
import numpy as np
import pytest
from block_cases import decoded, ggml_type, written_formats
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    F16,
    F32,
    assert_same,
    astype,
    in_threads,
    peak_bytes,
    scope,
    seeds,
    wrapper,
)

import autocast
from autocast import quantize


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(0, 1, shape).astype(F32)


def held(x, name):
    return gguf.dequantize(gguf.quantize(x, ggml_type(name)), ggml_type(name))


X = normal((3, 64), 1)
USES = {
    "left": lambda w: X[:, :6] @ w,
    "transposed": lambda w: X @ w.T,
    "narrow": lambda w: autocast.cast(X, "bfloat16") @ np.transpose(w),
    "einsum": lambda w: np.einsum("ij,kj->ik", X, w),
    "reshaped": lambda w: X[:, :12] @ w.reshape(12, 32),
    "number": lambda w: w * 3,
    "plain": lambda w: w - X[0],
    "compared": lambda w: w > X[0],
    "sum": lambda w: w.sum(0),
    "asarray": np.asarray,
    "row": lambda w: w[2],
    "rows": lambda w: w[np.array([[4, 0]])],
    "slice": lambda w: w[1:3] + X[0],
    "take": lambda w: np.take(w, [1, 1], axis=0),
    "column": lambda w: w[:, 5],
    "of a view": lambda w: w.T[7],
    "item": lambda w: w[2, 3],
    "cast": lambda w: autocast.cast(w, "float16"),
}


@pytest.mark.parametrize("use", USES)
@given(written_formats, st.sampled_from([None, F16, BF16, F32]), seeds)
def test_a_variable_reads_as_its_quantized_master(use, name, dtype, seed):
    master = normal((6, 64), seed)
    w = wrapper(master)
    with scope(dtype, weights=name):
        for _ in range(2):  # The second use finds it in the cache.
            assert_same(USES[use](w), USES[use](quantize(master, name)))
        assert_same(w.read_value().dequantize(), decoded(quantize(master, name)))
        for copy in (
            w.numpy(),
            autocast.Variable(w).numpy(),
            pickle.loads(pickle.dumps(w)).numpy(),
        ):
            assert_same(copy, master)


WRITES = [
    lambda w, x: w.assign(x),
    lambda w, x: w.assign_add(x),
    lambda w, x: w.__setitem__(1, x[1]),
    lambda w, x: w.scatter_sub(autocast.IndexedSlices(x[:1], [3])),
    lambda w, x: autocast.create_autocast_variable(w).assign_sub(x),
    lambda w, x: w.clear_cache(),
    lambda w, x: None,
]


@given(st.lists(st.tuples(st.sampled_from(WRITES), st.sampled_from([None, "q8_0", "q4_0"]))))
def test_what_is_held_is_never_stale(steps):
    w, eye = wrapper(normal((32, 32))), autocast.cast(np.eye(32), "bfloat16")
    for i, (write, name) in enumerate(steps):
        with scope(BF16, weights=name):
            write(w, normal((32, 32), i + 1))
            expected = astype(held(w.numpy(), name) if name else w.numpy(), BF16)
            for _ in range(2):
                for found in (eye @ w, (eye @ w.T).T, +w, w[:], w[[*range(32)]]):
                    np.testing.assert_array_equal(astype(found, F32), astype(expected, F32))
                np.testing.assert_array_equal(astype(eye[3] @ w, F32), astype(expected[3], F32))


def test_it_is_cached_and_a_read_never_changes():
    w = wrapper(np.ones((2, 32), F32))
    with scope(BF16, weights="q4_0"):
        first = w.read_value()
    with scope(F16, weights={"*": "Q4_0"}):
        assert w.read_value() is first
        w[0] = 2
        assert_same(first.dequantize(), np.ones((2, 32), F32))


def test_threads_hold_one_variable_in_different_formats():
    w, x = wrapper(master := normal((64, 64))), autocast.cast(np.eye(64)[5], "float16")

    def job(name):
        expected = (held(master, name) if name else master)[5].astype(F16)
        with scope(F16, weights=name):
            return all(np.array_equal(astype(x @ w, F16), expected) for _ in range(150))

    assert all(in_threads(*(lambda name=name: job(name) for name in (None, "q8_0", "q4_0"))))


def test_patterns_go_by_names():
    master = normal((2, 32))
    nest = {
        "rope": {"inv_freq": master[0]},
        "wte": master,
        "mlp": [master + 0],
        "other": master + 0,
    }
    params = autocast.as_variables(nest | {"rope": {"inv_freq": master[0].copy()}})
    patterns = {"*.inv_freq": "float32", "wte": "q8_0", "mlp.*": "q4_0", "unused": "q4_0"}
    with scope(BF16):
        assert_same(+params["rope"]["inv_freq"], astype(master[0], BF16))
    with scope(BF16, weights=patterns):
        for _ in range(2):
            rates = params["rope"]["inv_freq"]
            assert rates.cast_dtype == F32
            assert_same(+rates, master[0])
            assert_same(rates[[1, 2]], master[0, 1:3])
            assert_same(np.asarray(params["wte"]), held(master, "q8_0"))
            assert_same(np.asarray(params["mlp"][0]), held(master, "q4_0"))
            assert_same(+params["other"], astype(master, BF16))


def test_a_bare_name_leaves_vectors_and_plain_variables_alone():
    master = normal((2, 32))
    with scope(F32, weights="q4_0"):
        assert_same(+wrapper(master[0]), master[0])
        assert_same(+autocast.Variable(master), master)


def test_narrow_weights_under_float32_work():
    master = normal((64, 5))
    with scope("float32", weights="bfloat16"):
        found = X @ wrapper(master)
    assert type(found) is np.ndarray and found.dtype == F32
    np.testing.assert_allclose(found, X @ astype(astype(master, BF16), F32), atol=1e-5)


def test_which_scopes_keep_the_weights():
    w = wrapper(master := normal((2, 32)))
    with scope(BF16, weights="q4_0") as _:
        with scope(BF16):
            assert_same(np.asarray(w), master)
        with autocast.Policy("mixed_float16").scope():
            assert_same(+w, astype(held(master, "q4_0"), F16))
        assert_same(autocast.full_precision(lambda: +w, cast_back=False)(), master)
    assert_same(scope(F32, weights="q8_0")(lambda: +w)(), held(master, "q8_0"))


def test_a_scope_prints_and_pickles_with_its_weights():
    copied = pickle.loads(pickle.dumps(scope("bf16", weights={"a.*": "Q4_0", "b": None})))
    assert repr(copied).endswith("('bfloat16', weights={'a.*': 'q4_0', 'b': None})")


def test_rows_cost_no_more_than_rows():
    table = wrapper(normal((20000, 64)))
    with scope(BF16, weights="q8_0"):
        assert peak_bytes(lambda: table[[1, 19999]]) < table.size / 20


def test_a_master_that_cannot_be_held_is_named_and_can_be_mended():
    w = wrapper(np.full((2, 32), np.nan, F32), name="mask")
    with scope(BF16, weights="q8_0"):
        with pytest.raises(ValueError, match="'mask' to q8_0"):
            X[:, :2] @ w
        assert "mask" in repr(w)
        w.assign(np.zeros((2, 32)))
        assert not (X[:, :2] @ w).any()


IDS = np.array([1, 3, 4])
ROUNDING = [
    lambda w, g: w.assign(w - 1e-3 * g),
    lambda w, g: w.assign(w * 0.999 - 1e-3 * g),
    lambda w, g: w.assign(np.asarray(w) + 1),
    lambda w, g: w.assign(w.read_value()),
    lambda w, g: w.__setitem__(IDS, w[IDS] - 1e-3 * g[IDS]),
    lambda w, g: w.scatter_update(autocast.IndexedSlices(w[IDS] - 1e-3 * g[IDS], IDS)),
]


@pytest.mark.parametrize("write", ROUNDING)
@pytest.mark.parametrize("name", ["q8_0", "q4_0", "bfloat16"])
@pytest.mark.parametrize("dtype", [F16, BF16, F32])
def test_held_values_cannot_replace_the_master(write, name, dtype):
    w = wrapper(master := normal((8, 64)))
    with scope(dtype, weights=name), pytest.raises(ValueError, match="would round the master"):
        write(w, normal((8, 64), 1))
    assert_same(w.numpy(), master)


def test_nor_can_rows_that_a_coarser_scope_has_rounded_again():
    w = wrapper(normal((8, 64)))
    with scope(BF16, weights="float16"), pytest.raises(ValueError, match="would round the master"):
        w[IDS] = w[IDS] - 1e-3 * normal((3, 64), 1)


@given(written_formats, st.sampled_from([F16, BF16, F32]), seeds)
def test_updates_land_in_the_master_unrounded(name, dtype, seed):
    w, step = wrapper(expected := normal((8, 64), seed)), 1e-3 * normal((8, 64), seed + 1)
    with scope(dtype, weights=name):
        for target in (w, expected):
            target -= step
            target[1:3] += step[:2]
            target[2] *= step[0] + 1
        w.assign(w.numpy() * 0.5 + step)
    assert_same(w.numpy(), expected * 0.5 + step)


def test_an_update_through_an_index_stays_exact_once_python_has_specialized_it():
    """The index of a float32 layer's weight is a Python function, whose call is then inlined."""
    layer = autocast.layers.Dense(32)
    layer.build((None, 4))
    w, expected = layer.kernel, layer.kernel.numpy()

    def update(target):
        for _ in range(40):
            target[1:3] += 1e-3
            target[[0, 3]] -= 1e-3
            target[0, 1] *= 1.01

    scope(F32, weights="q4_0")(update)(w)
    update(expected)
    assert_same(w.numpy(), expected)


@pytest.mark.parametrize("name", ["q4_0", "mxfp4", "bfloat16"])
def test_what_only_resembles_the_held_values_can_replace_the_master(name):
    master = normal((128, 128))
    for new in (np.where(abs(master) < 0.15, 0, master), master.round(1), master.clip(-2, 2)):
        with scope(F32, weights=name):
            assert_same(wrapper(master).assign(new).numpy(), new)


def test_clear_cache_frees_what_is_held():
    w = wrapper(X)
    with scope(F32, weights="q8_0"):
        cached = weakref.ref(w.read_value())
    assert cached() is not None
    w.clear_cache()
    assert cached() is None
