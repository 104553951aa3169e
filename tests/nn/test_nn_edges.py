"""`autocast.nn` at the ends of the range, in the dtypes' rules, in memory, and on bad input."""

import tracemalloc

import numpy as np
import pytest
from scipy import special
from support import (
    BF16,
    F16,
    F32,
    F64,
    adopt,
    as_array,
    assert_rounded,
    assert_same,
    astype,
    every_value,
    peak_bytes,
    quiet,
    scope,
)

import autocast
from autocast import nn

ONES = np.ones((2, 3, 4, 5), F32)


def gradient_of(function, x):
    v = autocast.Variable(x)
    return np.asarray(autocast.value_and_grad(lambda: function(v.read_value()).sum(), v)()[1])


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize(
    ("function", "gate"),
    [
        (nn.sigmoid, special.expit),
        (nn.silu, special.expit),
        (lambda x: nn.gelu(x, False), special.ndtr),
        (nn.gelu, lambda x: special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3))),
    ],
)
@quiet
def test_activations_of_every_value(function, gate, dtype):
    codes = every_value(dtype)
    h = adopt(codes[~np.isnan(codes)])
    x = astype(h, F64)
    exact = gate(x) * (1 if function is nn.sigmoid else np.maximum(x, -1e30))
    # A tail's exponent has float32's rounding, and its gate may be subnormal.
    slack = abs(exact) * 1e-6 * (1 + np.minimum(x * x, 100) * (x < 0)) + 2e-43
    assert_rounded(function(h), exact, dtype, np.nan_to_num(slack, posinf=0))
    assert np.isnan(function(as_array([np.nan], dtype))).all()
    assert np.isfinite(gradient_of(function, h)).all()


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("size", [1e-30, 1, 1e20, 1e38])
def test_norms_keep_their_range(dtype, size):
    x = autocast.cast(np.array([[3, -3, 3, -3]]) * float(size), dtype)
    for norm in (nn.layer_norm, nn.rms_norm):
        np.testing.assert_allclose(norm(x, 4, eps=0), [[1, -1, 1, -1]], 1e-6)


def test_the_default_eps_goes_by_what_a_variable_reads_as():
    v = autocast.as_variables(np.full(2, 1e-8), dtype=F64)
    with scope(F32):
        np.testing.assert_allclose(nn.rms_norm(v, 2), 1e-8 / np.sqrt(2.0**-23), 1e-6)
    np.testing.assert_allclose(nn.rms_norm(v, 2), 1e-8 / np.sqrt(1e-16 + 2.0**-52), 1e-12)


def test_a_norm_of_values_that_lie_close_together():
    x = (2**23 + np.arange(1000) % 2).astype(F32)
    np.testing.assert_allclose(nn.layer_norm(x, 1000, eps=0), np.tile([-1, 1], 500), 1e-6)


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
def test_softmax_and_its_kin_at_the_ends(dtype):
    inf = np.inf
    x = autocast.cast(
        np.array([[6e4, -6e4], [0, -inf], [-inf, -inf], [inf, 0], [np.nan, 0]]), dtype
    )
    np.testing.assert_array_equal(nn.softmax(x), [[1, 0], [1, 0], *[[np.nan] * 2] * 3])
    np.testing.assert_array_equal(nn.logsumexp(x, 1), [x[0, 0], 0, -inf, inf, np.nan])
    nothing = np.zeros(2, bool)
    assert not np.any(nn.softmax(x, where=nothing))
    assert not gradient_of(lambda x: nn.softmax(x, where=nothing), x).any()
    assert np.isneginf(nn.log_softmax(x, where=nothing)).all()
    assert np.isneginf(nn.logsumexp(x, 1, where=nothing)).all()


def test_a_confident_prediction_keeps_its_loss_and_its_gradient():
    x, exact = np.array([[30, 0, -np.inf]], F32), np.exp(-30)
    np.testing.assert_allclose(nn.cross_entropy(x, [0]), exact, 1e-6)
    np.testing.assert_allclose(nn.log_softmax(x)[0, 0], -exact, 1e-6)
    np.testing.assert_allclose(
        gradient_of(lambda x: nn.cross_entropy(x, [0]), x), [[-exact, exact, 0]], 1e-6
    )
    np.testing.assert_allclose(nn.cross_entropy(x, np.array([[1.0, 0, 0]])), exact, 1e-6)


def test_ignored_targets_count_for_nothing():
    x = np.array([[np.nan, 1], [0, 0]], F32)
    assert nn.cross_entropy(x, [-100, 1]) == np.log(F32.type(2))
    assert nn.cross_entropy(x, np.array([1, 1], np.uint8), ignore_index=1) == 0
    assert gradient_of(lambda x: nn.cross_entropy(x, [-100, 1]), x).tolist() == [
        [0, 0],
        [0.5, -0.5],
    ]
    assert nn.cross_entropy(x[1], 0) == np.log(F32.type(2))


@pytest.mark.parametrize("row", [[np.nan, 1], [0, -np.inf], [-np.inf, -np.inf], [np.inf, 0]])
def test_ignored_targets_count_for_nothing_with_smoothing(row):
    def loss(x):
        return nn.cross_entropy(x, [-100, 1], label_smoothing=0.5)

    x = np.array([row, [0, 0]], F32)
    assert loss(x) == np.log(F32.type(2))
    assert gradient_of(loss, x).tolist() == [[0, 0], [0.25, -0.25]]


@pytest.mark.parametrize(
    "options", [{"keepdims": True}, {"return_sign": True, "axis": 0}, {"axis": 1}]
)
@pytest.mark.parametrize("b", [None, np.array([[2, 0, -0.5], [1, 3, -1]], F32)])
@quiet
def test_logsumexp_has_scipys_arguments(options, b):
    a = np.array([[1000, 0, 3], [-5, 9, 2]], F32)
    found, expected = (f(a, b=b, **options) for f in (nn.logsumexp, special.logsumexp))
    np.testing.assert_allclose(found, expected, 1e-6, strict=True)


def test_logsumexp_with_factors_does_not_overflow_beside_infinity():
    with np.errstate(over="raise"):
        assert nn.logsumexp(np.array([np.inf, 1000], F32), b=2) == np.inf
        assert nn.logsumexp([np.inf, 1000], b=[-1, 1], return_sign=True) == (np.inf, -1)


def test_scores_beyond_float16_and_float32():
    for dtype, size in ((F16, 6e4), (BF16, 1e30)):
        q = as_array(np.array([size, -size]).reshape(2, 1, 1), dtype)
        assert_same(nn.dot_product_attention(q, q, q), q)


def test_a_query_that_sees_no_key_gives_zero():
    for bias, mask in ((np.full(3, -np.inf, F32), None), (None, np.zeros(3, bool))):
        assert not nn.dot_product_attention(ONES, ONES, ONES, bias, mask).any()
    assert not nn.dot_product_attention(ONES, ONES[:, :0], ONES[:, :0]).any()


@pytest.mark.parametrize("bias", [0.5, np.float64(0.5), np.float32(0.5), 1])
def test_a_number_as_bias_changes_nothing(bias):
    h = as_array(ONES, F16)
    with scope(F16):
        assert_same(nn.dot_product_attention(h, h, h, bias), h)
        found = gradient_of(lambda v: nn.dot_product_attention(h, h, v, bias), ONES)
    assert_same(found, ONES)


def test_empty_and_single_values():
    empty = as_array(np.ones((0, 3, 4, 5)), F16)
    for function in (
        nn.softmax,
        nn.gelu,
        lambda x: nn.rms_norm(x, 5),
        lambda x: nn.dot_product_attention(x, x, x),
    ):
        assert_same(function(empty), empty)
        assert gradient_of(function, empty).shape == empty.shape
    assert nn.conv(empty, as_array(ONES, F16)).shape == (0, 2, 1, 1)
    assert nn.cross_entropy(np.ones((0, 3), F32), np.ones(0, int)) == 0
    assert nn.sigmoid(0) == nn.sigmoid(0.0) == nn.sigmoid(as_array(0, F16)) == 0.5
    assert nn.softmax([1, 1]).tolist() == [0.5, 0.5]


def test_windows_that_lie_wholly_in_the_padding():
    x, w = np.ones((1, 1, 4)), np.ones((1, 1, 1))
    assert nn.conv(x, w, stride=9, padding=2).tolist() == [[[0]]]
    assert not gradient_of(lambda x: nn.conv(x, w, stride=9, padding=2), x).any()
    # This is long enough to be cut into blocks, of which the last begins past the input's end.
    y = nn.conv(x, np.ones((1024, 1, 1)), padding=800)
    assert np.array_equal(y[0, 0], np.pad(x[0, 0], 800))


def test_only_products_narrow_a_plain_array():
    h, w = as_array(ONES, BF16), autocast.as_variables(np.full(5, 1.001))
    with scope(BF16):
        assert nn.rms_norm(h, 5, w).dtype == BF16
        assert nn.rms_norm(h, 5, ONES[0, 0, 0]).dtype == F32
        assert_same(nn.rms_norm(ONES, 5, w, 0), ONES * F32.type(1.001))  # by the master
        assert nn.conv(ONES.astype(F64), h).dtype == BF16
        assert nn.dot_product_attention(h, h, h, np.zeros(3)).dtype == BF16
        assert nn.softmax(ONES).dtype == F32
        with pytest.raises(ValueError, match="would round the master"):
            w.assign(nn.silu(w))


def test_an_overflow_in_the_rounding_obeys_errstate():
    h = as_array(np.full((1, 2, 3), 6e4), F16)
    for work in (lambda: nn.conv(h, h), lambda: nn.layer_norm(h * [1, 0, 0], 3, h[0, 0])):
        with np.errstate(over="raise"), pytest.raises(FloatingPointError):
            work()
        assert autocast.audit(work).findings[0].kind == "overflow"


def test_attention_holds_no_matrix_of_scores():
    x = autocast.as_variables(np.ones((1, 3000, 1, 8)))
    step = autocast.value_and_grad(lambda: nn.dot_product_attention(x, x, x).sum(), x)
    assert peak_bytes(scope(BF16)(step)) < 3000 * 3000


@pytest.mark.parametrize(
    "function",
    [
        nn.gelu,
        nn.softmax,
        lambda x: nn.layer_norm(x, 64),
        lambda x: nn.dot_product_attention(x, x, x),
        lambda x: nn.conv(x, x[:, :, :1, :1]),
        lambda x: nn.cross_entropy(x.reshape(-1, 64), np.zeros(2048, int), reduction="none"),
    ],
)
def test_a_gradient_saves_little_more_than_its_inputs(function):
    x = autocast.Variable(as_array(np.ones((2, 512, 2, 64)), F16))

    def forward():
        return function(x.read_value()).mean(), tracemalloc.get_traced_memory()[0]

    forward()
    tracemalloc.start()
    try:
        (_, held), _ = autocast.value_and_grad(forward, x, has_aux=True)()
    finally:
        tracemalloc.stop()
    assert held < x.nbytes / 4


@pytest.mark.parametrize(
    ("wrong", "message", "right"),
    [
        (
            lambda: nn.gelu(ONES * 1j),
            "real numbers, got complex64",
            lambda: nn.gelu(abs(ONES * 1j)),
        ),
        (lambda: nn.gelu(ONES, "tanh"), "True or False", lambda: nn.gelu(ONES, True)),
        (lambda: nn.softmax(ONES, 4), "out of bounds", lambda: nn.softmax(ONES, 3)),
        (
            lambda: nn.softmax(ONES, where=ONES),
            r"\(where != 0\)",
            lambda: nn.softmax(ONES, where=ONES != 0),
        ),
        (
            lambda: nn.softmax(ONES, where=np.ones(4, bool)),
            "with a length of 1",
            lambda: nn.softmax(ONES, where=np.ones((4, 1), bool)),
        ),
        (
            lambda: nn.dot_product_attention(ONES, ONES, ONES, mask=[0, 0, -np.inf]),
            r"zeros and -inf write mask=\(mask == 0\)",
            lambda: nn.dot_product_attention(ONES, ONES, ONES, mask=np.r_[0, 0, -np.inf] == 0),
        ),
        (
            lambda: nn.dot_product_attention(ONES, ONES, ONES, np.tri(3, dtype=bool)),
            "pass them as mask=",
            lambda: nn.dot_product_attention(ONES, ONES, ONES, mask=np.tri(3, dtype=bool)),
        ),
        (
            lambda: nn.softmax(ONES, where=np.ma.masked_all(5, bool)),
            "masked array",
            lambda: nn.softmax(ONES, where=np.ma.masked_all(5, bool).filled(False)),
        ),
        (
            lambda: nn.cross_entropy(ONES[0, 0], np.ma.masked_equal([0, 1, 2, 3], 0)),
            "masked array",
            lambda: nn.cross_entropy(ONES[0, 0], np.ma.masked_equal([0, 1, 2, 3], 0).filled(-100)),
        ),
        (lambda: nn.layer_norm(ONES, 4), r"input.shape\[-1\]", lambda: nn.layer_norm(ONES, 5)),
        (
            lambda: nn.rms_norm(ONES, 5, ONES),
            r"shape \(5,\)",
            lambda: nn.rms_norm(ONES, 5, ONES[0, 0, 0]),
        ),
        (
            lambda: nn.layer_norm(ONES, 5, eps=-1.0),
            "eps must be in",
            lambda: nn.layer_norm(ONES, 5, eps=1),
        ),
        (
            lambda: nn.dot_product_attention(ONES, ONES[:, :, :3], ONES[:, :, :3]),
            "a multiple of the keys'",
            lambda: nn.dot_product_attention(ONES, ONES[:, :, :2], ONES[:, :, :2]),
        ),
        (
            lambda: nn.dot_product_attention(ONES, ONES, ONES, key_value_seq_lengths=[1]),
            "must be 2 integers",
            lambda: nn.dot_product_attention(ONES, ONES, ONES, key_value_seq_lengths=[1, 2]),
        ),
        (
            lambda: nn.conv(ONES, np.ones((1, 5, 1, 1))),
            "np.moveaxis",
            lambda: nn.conv(np.moveaxis(ONES, -1, 1), np.ones((1, 5, 1, 1))),
        ),
        (
            lambda: nn.conv(ONES, ONES, dilation=2),
            "add padding",
            lambda: nn.conv(ONES, ONES, None, 1, 2, 2),
        ),
        (
            lambda: nn.cross_entropy(ONES[0, 0], [0, 1, 2, -1]),
            r"in \[0, 5\), got -1.*ignore_index",
            lambda: nn.cross_entropy(ONES[0, 0], [0, 1, 2, -1], ignore_index=-1),
        ),
        (
            lambda: nn.cross_entropy(ONES[0], np.zeros((3, 4), int)),
            "reshape both to rows",
            lambda: nn.cross_entropy(ONES[0].reshape(12, 5), np.zeros(12, int)),
        ),
    ],
)
def test_bad_input_gets_advice_that_works(wrong, message, right):
    with pytest.raises((TypeError, ValueError), match=message):
        wrong()
    assert np.isfinite(right()).all()


def test_wide_logits_meet_the_masters_of_their_weights():
    weight, x = autocast.as_variables(np.full(2, 1.001)), np.zeros((1, 2), F32)
    with scope(BF16):
        found = nn.cross_entropy(x, [0], weight, reduction="sum")
    np.testing.assert_allclose(found, 1.001 * np.log(2), 1e-6)


def test_a_convolutions_bias_keeps_a_gradient_that_bfloat16_would_round():
    x, w = as_array(np.ones((1, 1, 257)), BF16), as_array([[[1]]], BF16)
    bias = autocast.Variable(np.zeros(1, F32))
    with scope(BF16):
        _, gradient = autocast.value_and_grad(lambda: nn.conv(x, w, bias).sum(), bias)()
    assert_same(gradient, np.float32([257]))
