"""The preprocessing layers. tests/train/test_strategies.py has them under each strategy."""

import pickle
import sys

import numpy as np
import pandas
import pytest
from support import F16, F32, assert_same

from autocast import layers, train
from autocast.layers import CategoryEncoding, Discretization, Hashing, IntegerLookup, StringLookup

HALF = {"dtype": "mixed_float16"}
FORMS = [
    list,
    np.array,
    lambda x: np.array(x, object),
    lambda x: np.array(x, np.dtypes.StringDType()),
    lambda x: np.array([word.encode() for word in x]),
    lambda x: [word.encode() if i % 2 else word for i, word in enumerate(x)],
]


def test_category_encoding():
    x = np.array([[1, 2, 3, 1], [0, 3, 1, 0]])
    count = CategoryEncoding(6, "count", **HALF)
    assert_same(count(x), np.array([[0, 2, 1, 1, 0, 0], [2, 1, 0, 1, 0, 0]], F16))
    assert count(x, count_weights=x / 2).tolist() == [[0, 1, 1, 1.5, 0, 0], [0, 0.5, 0, 1.5, 0, 0]]
    assert_same(CategoryEncoding(3)([0, 2, 2]), np.array([1, 0, 1], F32))
    one_hot = CategoryEncoding(3, "one_hot")
    assert one_hot([2]).tolist() == one_hot([[2]]).tolist() == [[0, 0, 1]]
    assert CategoryEncoding(2050, **HALF)(np.array([2049], F32)).argmax() == 2049


def test_discretization():
    layer = Discretization([1000.1], **HALF)
    for dtype in (np.float32, np.float64):
        x = np.array([np.nextafter(dtype(1000.1), dtype(0)), 1000.1, np.nan, -np.inf], dtype)
        assert_same(layer(x), np.array([0, 1, 1, 0], np.int64))
    assert layer.compute_output_shape((None, None)) == (None, None)
    assert Discretization([0], output_mode="one_hot")([5, -5]).tolist() == [[0, 1], [1, 0]]
    for data in (np.arange(100), list(range(100)), iter([np.arange(100.0), [np.nan]])):
        (layer := Discretization(num_bins=4)).adapt(data)
        assert layer.bin_boundaries == [24, 49, 74]


@pytest.mark.parametrize("form", FORMS)
def test_hashing(form):
    letters = form(list("ABCDE"))
    assert Hashing(3)(letters).tolist() == [1, 0, 1, 1, 2]
    assert Hashing(3, salt=[133, 137])(letters).tolist() == [1, 2, 1, 0, 2]
    assert Hashing(3, salt=133)(letters).tolist() == [0, 0, 2, 1, 0]
    assert Hashing(4, mask_value="A")(letters).tolist() == [0, 1, 2, 2, 3]
    prints = {"": 0x9AE16A3B2F90404F, "é": 0x099E89E5ECBB4CC1, "x" * 100: 0x5B7616B854568A1F}
    assert Hashing(2**62)(form(list(prints))).tolist() == [x % 2**62 for x in prints.values()]
    assert Hashing(1000)([1, -5, 42]).tolist() == [849, 816, 736]


@pytest.mark.parametrize("form", FORMS)
def test_string_lookup(form):
    layer = StringLookup(mask_token="")
    layer.adapt(form(["a", "é", "é", "B", "b", "", "[UNK]"]))
    assert layer.get_vocabulary() == ["", "[UNK]", "é", "b", "a", "B"]
    assert_same(layer(form(["a", "", "é", "new"])), np.array([4, 0, 2, 1], np.int64))
    back = StringLookup(mask_token="", vocabulary=form(layer.get_vocabulary()), invert=True)
    assert back([[4, 0, 99, -1]]).tolist() == [["a", "", "[UNK]", "[UNK]"]]
    assert pickle.loads(pickle.dumps(layer))("b") == 3


def test_slots_limits_and_modes():
    (layer := StringLookup(dtype="int32")).adapt([["a"], ["b"], ["c"]], batch_size=2, steps=1)
    assert_same(layer(["a", "b", "c"]), np.int32([2, 1, 0]))
    assert StringLookup(vocabulary=pandas.DataFrame({"s": ["a"]})).get_vocabulary(False) == ["a"]
    (layer := IntegerLookup(5, 2, 7)).adapt([0, 9, 10, 7, 7])
    assert (layer.get_vocabulary(), layer.vocabulary_size()) == ([7, -1, -1, 10, 9], 5)
    assert layer([7, 10, 0, -3]).tolist() == [0, 3, 1, 2]
    assert StringLookup(num_oov_indices=3, vocabulary=["z"])(list("ABCDEz")).tolist() == [
        1,
        0,
        1,
        1,
        2,
        3,
    ]
    options = {"mask_token": "", "vocabulary": ["a", "b"], "output_mode": "multi_hot"}
    assert StringLookup(**options)([["a", ""], ["?", "b"]]).tolist() == [[0, 1, 0], [1, 0, 1]]
    assert StringLookup(5, pad_to_max_tokens=True, **options)(["b"]).tolist() == [0, 0, 1, 0, 0]
    (layer := StringLookup(output_mode="tf_idf")).adapt([["a", "a", "b"], ["a"]])
    a, b = np.log(1 + 2 / 3), np.log(1 + 2 / 2)
    np.testing.assert_allclose(layer([["a", "a", "b", "?"]]), [[(a + b) / 2, 2 * a, b]], rtol=1e-6)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("final", [0, 1, 2])
def test_a_vocabulary_file_in_any_spelling(encoding, newline, final, tmp_path):
    path = tmp_path / "vocabulary.txt"
    for cls, tokens in ((StringLookup, ["é", " two words", "a\u2028b"]), (IntegerLookup, [12, -5])):
        path.write_bytes((newline.join(map(str, tokens)) + newline * final).encode(encoding))
        assert cls(vocabulary=path).get_vocabulary(False) == tokens
        assert cls(vocabulary=str(path))(tokens[:2]).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("cls", "content", "text"),
    [
        (StringLookup, b"a\n\nb", "line 2 .* blank"),
        (StringLookup, b"caf\xe9", "encoding="),
        (StringLookup, "ab".encode("utf-16-le"), "UTF-8"),
        (StringLookup, b"\n", "empty"),
        (IntegerLookup, b"1\n2.5", "line 2"),
    ],
)
def test_a_faulty_vocabulary_file(cls, content, text, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=text):
        cls(vocabulary=tmp_path / "file")


@pytest.mark.parametrize(
    ("make", "x"),
    [
        (
            lambda: [StringLookup(), layers.Embedding(9, 2)],
            [["é", b"\xff", "a\0"], ["é", "é", "?"]],
        ),
        (lambda: [StringLookup(output_mode="tf_idf"), layers.Dense(2)], [["a", "b"], ["b", "b"]]),
        (lambda: [IntegerLookup(output_mode="count"), layers.Dense(2)], [[2**60, 1], [1, 1]]),
        (lambda: [Discretization(num_bins=3)], [[0.1, 0.7], [0.3, 0.4]]),
    ],
)
def test_tables_are_saved_with_the_weights(make, x, tmp_path):
    shape = (len(x[0]),)
    saved, loaded = (train.Sequential([layers.InputLayer(shape), *make()]) for _ in range(2))
    saved.layers[0].adapt(x)
    expected = saved(x)
    saved.save_weights(tmp_path / "model")
    loaded.load_weights(tmp_path / "model")
    assert_same(loaded.predict(x, verbose=0), expected)


def test_tables_that_do_not_fit_change_nothing(tmp_path):
    def model(words, size=3, **options):
        lookup = StringLookup(vocabulary=words, **options)
        return train.Sequential(
            [layers.InputLayer((1,), dtype=str), lookup, layers.Embedding(size, 1)]
        )

    model(["a"]).save_weights(tmp_path / "model")
    for other in (model(["b"], mask_token="", num_oov_indices=0), model(["b"], 4)):
        with pytest.raises(ValueError, match="like the one that was saved"):
            other.load_weights(tmp_path / "model")
        assert other.layers[0].get_vocabulary(False) == ["b"]


@pytest.mark.parametrize(
    ("error", "text", "call"),
    [
        (ValueError, "num_tokens", CategoryEncoding),
        (ValueError, "num_tokens", lambda: CategoryEncoding(0)),
        (ValueError, "0 to 2, got 3", lambda: CategoryEncoding(3)([3])),
        (ValueError, "whole numbers", lambda: CategoryEncoding(3)([1.5])),
        (ValueError, r"\(None, 1\)", lambda: CategoryEncoding(3, "one_hot")([[0, 1]])),
        (ValueError, "count_weights", lambda: CategoryEncoding(3)([0], count_weights=[1])),
        (ValueError, "sparse", lambda: CategoryEncoding(3, sparse=True)),
        (ValueError, "rising", lambda: Discretization([1, 0])),
        (ValueError, "one of them", lambda: Discretization([1], 2)),
        (ValueError, "adapt", lambda: Discretization(num_bins=2)([1.0])),
        (ValueError, "num_bins", lambda: Hashing(0)),
        (TypeError, "integers", lambda: Hashing(2)([1.0])),
        (ValueError, "adapt", lambda: StringLookup()(["a"])),
        (ValueError, "max_tokens", lambda: StringLookup(1)),
        (ValueError, "max_tokens", lambda: StringLookup(2, vocabulary=["a", "b"])),
        (ValueError, "'a' more than once", lambda: StringLookup(vocabulary=["a", b"a"])),
        (ValueError, "special", lambda: StringLookup(mask_token="", vocabulary=["a", ""])),
        (ValueError, "'b'", lambda: StringLookup(num_oov_indices=0, vocabulary=["a"])(["b"])),
        (ValueError, "idf_weights", lambda: StringLookup(vocabulary=["a"], output_mode="tf_idf")),
        (
            TypeError,
            "strings, got nan",
            lambda: StringLookup(vocabulary=["a"])(np.array([np.nan], object)),
        ),
        (TypeError, "columns", lambda: StringLookup().adapt({"column": ["a"]})),
        (ValueError, "int8", lambda: Hashing(200, dtype="int8")(["a"])),
        (TypeError, "no order", lambda: StringLookup(vocabulary={"a"})),
        (TypeError, "numbers", lambda: IntegerLookup(vocabulary=[1])(["1"])),
    ],
)
def test_errors(error, text, call):
    with pytest.raises(error, match=text):
        call()


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "farmhash", None)
    with pytest.raises(ImportError, match="pip install pyfarmhash"):
        Hashing(2)


def test_blanks_at_the_end_of_a_line_are_kept_with_a_warning(tmp_path):
    (tmp_path / "file").write_text(" \nword \n")
    with pytest.warns(UserWarning, match="line 2"):
        assert StringLookup(vocabulary=tmp_path / "file").get_vocabulary(False) == [" ", "word "]
