"""What each error about Arrays advises does mend the call."""

import numpy as np
import pytest
from support import BF16, as_array, scope, wrapper

import autocast

# Each row has wrong code, its message's advice, and code that follows it and checks the result.
ADVICE = [
    ("autocast.Array([1])", "use autocast.cast", "assert cast(np.asarray([1.0]), BF16) == 1"),
    ("h.T.shape = 4", "use reshape", "assert h.T.reshape(4).tolist() == [1, 3, 2, 4]"),
    ("np.exp(0, out=h[0, 1])", r"with x\[...\]", "assert np.exp(0, out=h[0, 1][...]) == 1"),
    (
        "cast(h, BF16, rounding='up')",
        "'nearest' or 'stochastic'",
        "assert cast(h, BF16, rounding='nearest')[0, 1] == 2",
    ),
    (
        "cast(h, BF16, rng=rng)",
        "pass rounding='stochastic' too",
        "assert cast(h, BF16, rng=rng, rounding='stochastic')[0, 1] == 2",
    ),
    (
        "cast(h, BF16, rng=0, rounding='stochastic')",
        "pass np.random.default_rng",
        "assert cast(h, BF16, rng=np.random.default_rng(0), rounding='stochastic')[0, 1] == 2",
    ),
    (
        "(h / 2).astype(int, casting='same_value')",
        "use casting='unsafe'",
        "assert (h / 2).astype(int, casting='unsafe').tolist() == [[0, 1], [1, 2]]",
    ),
    (
        "autocast.Variable(np.ma.masked_equal([1.0], 1))",
        r"filled\(np.nan\)",
        "assert np.isnan(autocast.Variable(np.ma.masked_equal([1.0], 1).filled(np.nan)))",
    ),
    (
        "v.read_value()[0, 0] = 5",
        r"write to a copy, .* use v\[i, j\] = x or the variable's assign",
        "x = v.read_value().copy(); x[0, 0] = 5; assert x[0, 0] == 5",
        "v[0, 0] = 5; assert v[0, 0] == 5",
        "assert v.assign(np.zeros((2, 2)))[0, 0] == 0",
    ),
    (
        "np.copyto(h, np.zeros(2), 'safe')",
        "use 'same_kind'",
        "np.copyto(h, np.zeros(2), 'same_kind'); assert not h.any()",
    ),
    ("np.nextafter.reduce(h)", "in a loop", "assert np.nextafter(*h)[0] == 1 + 2**-7"),
    (
        "np.add(h, h, signature='ff->f')",
        "choose with dtype=",
        "assert np.add(h, h, dtype='f').dtype == np.float32",
    ),
    (
        "x = v[0]; x += 1",
        r"write v\[key\] \+= x with a plain array x, or change a copy",
        "v[0] += np.ones(2); assert v[0, 0] == 2",
        "x = v[1].copy(); x += 1; assert x[0] == 2",
    ),
    (
        "h.tobytes()",
        r"np.asarray\(x\) for float32, or np.asarray\(x, x.dtype.storage\)",
        "assert len(np.asarray(h).tobytes()) == 16",
        "assert len(np.asarray(h, h.dtype.storage).tobytes()) == 8",
    ),
    ("h @= h[0]", "use @", "assert (h @ h[0]).tolist() == [5, 11]"),
    (
        "np.asarray(h, copy=False)",
        "allow one, or ask for the narrow bits",
        "assert np.asarray(h).dtype == np.float32",
        "assert np.asarray(h, h.dtype.storage, copy=False).dtype == BF16",
    ),
    ("round(h)", "use np.round", "assert np.round(h / 4).tolist() == [[0, 0], [1, 1]]"),
    (
        "h.resize(5)",
        "use np.resize, or np.pad",
        "assert np.resize(h, 5).tolist() == [1, 2, 3, 4, 1]",
        "assert np.pad(h.ravel(), (0, 1)).tolist() == [1, 2, 3, 4, 0]",
    ),
    ("h.setfield(0, 'u2')", r"write to a view\(\)", "h.view('u2')[:] = 0; assert not h.any()"),
]


@pytest.mark.parametrize("row", ADVICE, ids=lambda row: row[0])
def test_advice_works(row):
    wrong, advice, *mended = row
    names = {"np": np, "autocast": autocast, "cast": autocast.cast, "BF16": BF16}
    names |= {"h": as_array([[1, 2], [3, 4]], BF16), "v": wrapper(np.ones((2, 2), np.float32))}
    names["rng"] = np.random.default_rng(0)
    with scope(BF16):
        with pytest.raises((AttributeError, TypeError, ValueError), match=advice):
            exec(wrong, names)
        for code in mended:
            exec(code, names)
