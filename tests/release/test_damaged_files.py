"""A mutated file loads right or gives a clear error, in bounded time and memory."""

import contextlib
import json
import signal
import struct
import tracemalloc

import numpy as np
import pytest
import safetensors
import test_promises
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BF16, as_array, plain, quiet

import autocast

SECONDS, BYTES = 20, 20_000_000  # the caps, for files of under 50 kB
TENSORS = {"w": np.arange(6.0).reshape(2, 3), "h": as_array([1, 2], BF16), "n": np.int8(3)}
thorough = settings(max_examples=5 * settings().max_examples)

odd_numbers = st.sampled_from([-1, 0, 1, 2, 2**31, 2**62, 2**63, 2**64, 10**30, 0.5, 1e400])
odd_text = st.text(max_size=4) | st.sampled_from(
    ["F4", "BOOL", "F8_E4M3", "C64", "I64", "nan", "-1", "1e999", "9" * 5000, "\ud800", "a" * 300]
)
json_values = st.recursive(
    st.none() | st.booleans() | odd_numbers | odd_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(odd_text, inner, max_size=2),
    max_leaves=4,
)


@st.composite
def mutated_json(draw, value):
    """Replace, rename or remove one part of `value`."""
    if not (isinstance(value, dict | list) and value) or draw(st.integers(0, 9)) == 9:
        return draw(json_values)
    value = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    how = draw(st.sampled_from(["within", "within", "within", "remove", "rename"]))
    if how == "within":
        value[key] = draw(mutated_json(value[key]))
    elif (part := value.pop(key)) and how == "rename" and isinstance(value, dict):
        value[draw(odd_text)] = part
    return value


@st.composite
def mutated_bytes(draw, data):
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        new = draw(st.binary(max_size=8))
        data = data[:start] + new + data[start + draw(st.sampled_from([len(new), 0, 5])) :]
    return data


def split(data):
    end = 8 + struct.unpack("<Q", data[:8])[0]
    return json.loads(data[8:end]), data[end:]


def joined(header, values):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + values


def mutated_file(data):
    header, values = split(data)
    return mutated_bytes(data) | mutated_json(header).map(lambda x: joined(x, values))


@contextlib.contextmanager
def capped():
    def give_up(*_):
        pytest.fail(f"took over {SECONDS} s")

    handler = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(SECONDS)
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < BYTES
    finally:
        tracemalloc.stop()
        signal.alarm(0)
        signal.signal(signal.SIGALRM, handler)


def result_of(read, path, *args):
    """Return ``read(path)`` in a list, which is empty after an error that names the place."""
    with capped():
        try:
            return [read(path, *args)]
        except (ValueError, FileNotFoundError) as error:
            assert type(error) in (ValueError, FileNotFoundError) and str(path.parent) in str(error)
            return []


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damaged") / "model"
    folder.mkdir()
    autocast.save(folder / "whole", TENSORS, metadata={"step": "7"})
    autocast.save(folder.parent / "outside", {"w": -1.0, "h": -1.0})
    return folder


@thorough
@given(st.data())
@quiet
def test_tensor_files(folder, data):
    path = folder / "mutant"
    path.write_bytes(content := data.draw(mutated_file((folder / "whole").read_bytes())))
    result_of(autocast.load_metadata, path)
    result_of(lambda path: autocast.load(path, dtype="float16"), path)
    for arrays in result_of(autocast.load, path):
        expected = dict(safetensors.deserialize(content))
        assert arrays.keys() == expected.keys()
        for name, array in arrays.items():
            assert list(array.shape) == expected[name]["shape"]
            assert (
                expected[name]["dtype"] == "F4" or plain(array).tobytes() == expected[name]["data"]
            )
    nest = {name: autocast.Variable(np.zeros_like(array)) for name, array in TENSORS.items()}
    if not result_of(autocast.restore, path, nest):
        assert not any(variable.any() for variable in nest.values())


@thorough
@given(st.data())
def test_index_files(folder, data):
    index = {"metadata": {"total_size": 52}, "weight_map": {"w": "whole", "h": "whole"}}
    elsewhere = ["../outside", "..\\outside", str(folder.parent / "outside"), "index", "C:outside"]
    content = data.draw(
        mutated_bytes(json.dumps(index).encode())
        | mutated_json(index).map(lambda x: json.dumps(x).encode())
        | st.sampled_from(elsewhere).map(lambda x: json.dumps({"weight_map": {"w": x}}).encode())
    )
    (folder / "index").write_bytes(content)
    for arrays in result_of(autocast.load, folder / "index"):
        assert arrays.keys() == (TENSORS.keys() if json.loads(content)["weight_map"] else set())
        assert all(np.array_equal(array, TENSORS[name]) for name, array in arrays.items())


@pytest.fixture(scope="module")
def model():
    return test_promises.compiled()


def state_of(model, path):
    model.save_weights(path, include_optimizer=True)
    return autocast.load_metadata(path), {
        k: plain(x).tobytes() for k, x in autocast.load(path).items()
    }


@st.composite
def mutated_checkpoints(draw):
    header, values = split(test_promises.CHECKPOINT.read_bytes())
    if draw(st.booleans()):
        return joined(header | {"__metadata__": draw(mutated_json(header["__metadata__"]))}, values)
    others = [name for name in sorted(header) if not name.startswith(("__", "weights", "optim"))]
    name = draw(st.sampled_from([*others, "optimizer.iterations"]))
    start, end = header[name]["data_offsets"]
    changes = [
        ({}, draw(st.binary(min_size=end - start, max_size=end - start))),
        ({"shape": [1, *header[name]["shape"]]}, values[start:end]),
        ({"dtype": draw(st.sampled_from(["F64", "C64", "U64", "I32", "BOOL"]))}, values[start:end]),
    ]
    entry, part = draw(st.sampled_from(changes))
    return joined(header | {name: header[name] | entry}, values[:start] + part + values[end:])


@given(mutated_checkpoints())
def test_checkpoints(folder, model, content):
    (path := folder / "checkpoint").write_bytes(content)
    model.load_weights(test_promises.CHECKPOINT)
    expected = model.get_weights()
    model.set_weights([np.ones_like(weight) for weight in expected])
    before = state_of(model, folder / "state")
    if result_of(model.load_weights, path):
        assert all(map(np.array_equal, model.get_weights(), expected))
    else:
        assert state_of(model, folder / "state") == before


@pytest.mark.parametrize("dtype", ["complex64", "float64"])
def test_tables_of_another_dtype_or_of_nan_are_refused(folder, model, dtype):
    arrays = autocast.load(test_promises.CHECKPOINT)
    metadata = autocast.load_metadata(test_promises.CHECKPOINT)
    tables = [name for name in arrays if name.startswith("tables.")]
    assert len(tables) == 7
    for name in tables:
        damaged = np.full(arrays[name].shape, np.nan if dtype == "float64" else 1j, dtype)
        autocast.save(folder / "tables", arrays | {name: damaged}, metadata=metadata)
        assert not result_of(model.load_weights, folder / "tables"), name


def test_the_stated_limits(folder):
    path = folder / "large"
    with path.open("wb") as file:
        file.write(struct.pack("<Q", 100_000_001) + b"{")
        file.truncate(100_000_009)  # a sparse file
    with capped(), pytest.raises(ValueError, match="header too large"):
        autocast.load(path)
    path = path.rename(folder / "large.json")
    with path.open("r+b") as file:
        file.write(b'{"weight_map": {}}')
    with capped(), pytest.raises(ValueError, match="too large for an index"):
        autocast.load(path)

    def nested(depth):
        return "[" * depth + "]" * depth

    for depth in (101, 50_000):
        path.write_text(f'{{"weight_map": {{}}, "metadata": {nested(depth - 1)}}}')
        with capped(), pytest.raises(ValueError, match="nested more than 100 deep"):
            autocast.load(path)
        text = f'{{"w":{{"dtype":"U8","shape":[],"data_offsets":[0,1],"x":{nested(depth + 30)}}}}}'
        (folder / "deep").write_bytes(struct.pack("<Q", len(text)) + text.encode() + b"\0")
        with capped(), pytest.raises(ValueError, match=r"deep.*nested more than 100 deep"):
            autocast.load(folder / "deep")
    path.write_text(f'{{"weight_map": {{"[[": "whole"}}, "metadata": {nested(99)}}}')
    with pytest.raises(ValueError, match="lacks it"):
        autocast.load(path)


def test_a_nest_that_holds_itself_is_refused(folder):
    nest = {"w": np.ones(1)}
    nest["again"] = [nest]
    for use in (lambda: autocast.save(folder / "x", nest), lambda: autocast.as_variables(nest)):
        with pytest.raises(ValueError, match="more than 100 deep"):
            use()
