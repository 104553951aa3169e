"""Variables as Python objects: making, copying, printing."""

import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    COPIERS,
    F16,
    F32,
    F64,
    as_array,
    assert_same,
    astype,
    plain_arrays,
    quiet,
    scope,
    scope_dtypes,
    wrapper,
)

import autocast
from autocast import AutoCastVariable, Variable, as_variables, create_autocast_variable


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1.0, "float32"),
        ([1, 2.5], "float32"),
        (1, "int64"),
        ([2**31], "int64"),
        (True, "bool"),
        (np.float64(1), "float64"),
        (np.ones(2, ">i2"), "int16"),
        (np.ones(2, BF16), "bfloat16"),
        (lambda: np.ones(2, F16), "float16"),
    ],
)
def test_inferred_dtype(value, dtype):
    assert Variable(value).dtype == dtype


def test_options_are_delegated():
    plain = Variable(1.0, name="w", constraint=abs, synchronization="ON_READ", aggregation="Mean")
    plain.note = "kept"
    for v in (plain, AutoCastVariable(plain), AutoCastVariable(AutoCastVariable(plain))):
        assert isinstance(v, Variable)
        assert (v.name, v.trainable, v.constraint, v.device) == ("w", False, abs, "cpu")
        assert (v.synchronization, v.aggregation, v.note) == ("on_read", "mean", "kept")
        assert "note" in dir(v)
        with pytest.raises(AttributeError):
            v.name = "other"
        with pytest.raises(AttributeError, match="missing"):
            _ = v.missing
    v.note = "changed"
    assert plain.note == "changed"
    del v.note
    assert not hasattr(plain, "note")
    assert (Variable(1).name, Variable(1).trainable) == ("Variable", True)


@pytest.mark.parametrize(
    ("error", "make"),
    [
        (ValueError, lambda: Variable()),
        (ValueError, lambda: Variable(1.0, constraint=1)),
        (ValueError, lambda: Variable(1.0, aggregation="median")),
        (ValueError, lambda: Variable(1.0, synchronization=None)),
        (ValueError, lambda: Variable([[1], [1, 2]])),
        (TypeError, lambda: Variable("1")),
        (TypeError, lambda: Variable(1, dtype="U3")),
        (TypeError, lambda: Variable(1.0, name=3)),
        (ValueError, lambda: AutoCastVariable(np.ones(1))),
        (ValueError, lambda: create_autocast_variable(1.0)),
        (ValueError, lambda: wrapper(1)),
        (ValueError, lambda: wrapper(1j)),
    ],
)
def test_bad_arguments(error, make):
    with pytest.raises(error):
        make()


def test_set_shape_only_checks():
    v = wrapper(np.ones((2, 3)))
    assert v.set_shape([None, 3]) is None
    for shape in ([2], [2, 4]):
        with pytest.raises(ValueError, match=r"\(2, 3\)"):
            v.set_shape(shape)
    assert v.get_shape() == (2, 3)


@given(
    plain_arrays(st.sampled_from([F32, F64, BF16])),
    scope_dtypes,
    st.sampled_from(COPIERS),
    st.booleans(),
)
@quiet
def test_copies_are_independent_and_of_the_same_kind(master, dtype, copier, wrapped):
    v = (wrapper if wrapped else Variable)(master, name="w", trainable=False)
    with scope(dtype):
        v.read_value()
        duplicate = copier(v)
    assert (type(duplicate), duplicate.name, duplicate.trainable) == (type(v), "w", False)
    assert_same(duplicate.numpy(), master)
    with scope(F16):
        assert_same(duplicate.read_value(), astype(master, F16) if wrapped else master)
    duplicate[...] = 7
    assert_same(v.numpy(), master)


class Model:
    def __init__(self):
        self.plain = Variable([[1.0, 2.0]], constraint=self.constrain)  # a cycle
        self.w, self.twin = AutoCastVariable(self.plain), AutoCastVariable(self.plain)
        self.transposed = self.w.T

    def constrain(self, value):
        return value


@pytest.mark.parametrize("copier", COPIERS[1:])
def test_a_copied_model_shares_what_the_original_shares(copier):
    model = Model()
    duplicate = copier(model.w).constraint.__self__
    duplicate.w.assign([[3, 4]])
    with scope(F16):
        assert_same(duplicate.transposed.read_value(), np.array([[3], [4]], F16))
    assert duplicate.twin.tolist() == duplicate.plain.tolist() == [[3, 4]]
    assert model.w.tolist() == [[1, 2]]


@given(st.floats(-1e4, 1e4, width=32), scope_dtypes.filter(lambda d: d is None or d.itemsize > 1))
def test_number_protocols(number, dtype):
    v, seen = wrapper(number), float(astype(number, F32 if dtype is None else dtype))
    with scope(dtype):
        assert (bool(v), float(v), int(v), round(v)) == (bool(seen), seen, int(seen), round(seen))
        assert (complex(v), f"{v:.3f}") == (seen, f"{seen:.3f}")


def test_length_truth_and_hash_are_those_of_arrays():
    v = wrapper([1.0, 2.0])
    assert len(v) == 2
    for error, use in [
        (TypeError, hash),
        (ValueError, bool),
        (TypeError, lambda v: len(v.reshape(2)[0])),
    ]:
        with pytest.raises(error):
            use(v)
    with pytest.raises(TypeError):
        len(wrapper(1.0))
    with pytest.raises(IndexError):
        v[2]


def test_refs_are_keys():
    plain = Variable(1.0)
    v = AutoCastVariable(plain)
    assert {v.ref(): 1}[v.experimental_ref()] == 1
    assert v.ref() != plain.ref()
    assert v.ref().deref() is v


def test_repr():
    v = wrapper(1.0, name="x")
    with scope(F16):
        assert (
            repr(v)
            == str(v)
            == f"{v}"
            == (
                "<AutoCastVariable 'x' shape=() dtype=float32 dtype_to_cast_to=float16, "
                "numpy=np.float16(1.0)>"
            )
        )
        assert "numpy=\narray([[inf],\n" in repr(wrapper([[1e6], [1.0]]))
    assert "dtype_to_cast_to=float32" in repr(v)
    assert repr(Variable(1.0, name="x")) == "<Variable 'x' shape=() dtype=float32, numpy=1.0>"


def test_as_variables():
    tied, ids, plain = np.ones(2), np.arange(2), Variable(1.0, name="own")
    nest = {"h": [{"w": tied}, (as_array([2], BF16), ids)], "head": tied, "v": plain, "eps": 1e-5}
    made = as_variables(nest)
    w, b = made["h"][0]["w"], made["h"][1][0]
    assert [(type(v), v.name, v.dtype) for v in (w, b, made["v"])] == [
        (AutoCastVariable, name, F32) for name in ("h.0.w", "h.1.0", "own")
    ]
    assert made["head"] is w
    assert made["h"][1][1] is ids
    assert made["eps"] == 1e-5
    assert nest["head"] is tied
    assert as_variables(made)["head"] is w
    assert as_variables(tied, dtype="bf16").dtype == BF16


def test_as_variables_never_quietly_does_nothing():
    made = as_variables(types.MappingProxyType({"w": np.ones(1)}))
    assert isinstance(made["w"], AutoCastVariable)
    with pytest.raises(TypeError, match=r"SimpleNamespace.*wrap_weights\(model\)"):
        as_variables(types.SimpleNamespace(w=np.ones(1)))


def test_a_wrapper_of_a_wrapper_has_the_master_of_both():
    plain = Variable([1.001])
    twice = AutoCastVariable(AutoCastVariable(plain))
    with scope(F16):
        _, gradient = autocast.value_and_grad(lambda: twice.sum(), plain)()
    assert gradient.tolist() == [1]


def test_a_wrapper_does_not_borrow_protocols():
    """NumPy would take this one before `__array__`, and so hand out memory that is no snapshot."""

    class Exposed(Variable):
        @property
        def __array_interface__(self):
            return master.__array_interface__

    master = np.float32([1.001])
    with scope(F16):
        assert not np.shares_memory(np.asarray(AutoCastVariable(Exposed(master))), master)


@pytest.mark.parametrize(
    "name", [x for x in dir(Variable) if x.startswith(("assign", "scatter", "batch_scatter"))]
)
def test_each_write_goes_to_a_subclasss_own_method(name):
    calls = []
    logged = type("Logged", (Variable,), {name: lambda self, *args: calls.append(args) or self})
    v = AutoCastVariable(logged(1.0))
    assert getattr(v, name)("delta") is v
    assert calls == [("delta",)]
