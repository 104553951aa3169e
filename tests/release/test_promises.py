"""What a release has promised: its names and arguments stay, and its files open."""

from pathlib import Path

import numpy as np
import public_api
import pytest
from support import assert_same

import autocast
from autocast import layers, train

CHECKPOINT = Path(__file__).with_name("weights_v1.safetensors")  # written by 0.1.0: never replace
SAVED = Path(__file__).with_name("saved_by_0_1.safetensors")  # likewise, by `save`
# These were written by 0.2.0: never replace them.
TRAINING = Path(__file__).with_name("weights_v1_from_0_2.safetensors")
STATE = Path(__file__).with_name("optimizer_state_from_0_2.safetensors")
QUANTIZED = Path(__file__).with_name("quantized_v1.safetensors")  # never replace


def test_public_names_and_signatures():
    """A line of the record may gain optional arguments. None may go, or change otherwise."""
    assert public_api.listing() == public_api.RECORD.read_text().splitlines()


@pytest.mark.parametrize(
    ("optimizer", "slots"),
    [
        (train.SGD(momentum=0.5), "velocity"),
        (train.RMSprop(momentum=0.5, centered=True), "square mean velocity"),
        (train.Adam(amsgrad=True), "mean square largest_square"),
    ],
)
def test_the_order_of_an_optimizers_state(optimizer, slots):
    """`autocast.save` names the items of a list by their places."""
    optimizer = train.LossScaleOptimizer(optimizer)
    optimizer.build(weights := autocast.as_variables({"w": np.ones(1), "b": np.ones(1)}))
    scale = "scale min_scale growth_steps good_steps skipped_steps skipped_at_floor".split()
    state = [f"{name}.{slot}" for name in weights for slot in slots.split()]
    assert [x.name for x in optimizer.variables] == [*scale, "iterations", *state]
    assert [x.name for x in train.LossScale().variables] == scale
    fixed = train.LossScale(dynamic=False, initial_scale=8)
    assert [x.name for x in fixed.variables] == scale[-2:]


def test_a_file_that_0_1_saved_opens_whole():
    names = """
        bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64
        complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
        float4_e2m1fn
    """.split()
    expected = {f"dtypes.{name}": np.array([[1, 2], [4, 1]]).astype(name) for name in names} | {
        "h.0.w": np.float32([1.001, -0.0, np.inf, np.nan]),
        "step": np.array(7),
        "rate": np.array(0.1),
        "empty": np.ones((0, 3), np.float32),
        "é\n": np.array(3, np.float16),
    }
    assert autocast.load_metadata(SAVED) == {"step": "7", "é": '"<b>"\n', "": ""}
    loaded, nest = autocast.load(SAVED), {k: np.zeros_like(x) for k, x in expected.items()}
    autocast.restore(SAVED, nest)
    assert loaded.keys() == expected.keys()
    for name, array in expected.items():
        assert_same(loaded[name], array)
        assert nest[name].tobytes() == array.tobytes()


def test_quantized_arrays_of_format_1_open_whole():
    """Beside each, the file has the values that gguf and ml_dtypes decode it to."""
    formats = """
        float16 bfloat16 q8_0 q5_0 q4_0 iq4_nl mxfp4 e4m3 e4m3_32 q5_1 q4_1 q6_k q5_k q4_k
    """.split()
    expected = {name: (name, 1) for name in formats}
    expected |= {"tied": ("q8_0", 1), "columns": ("q4_0", 0), "turned": ("q4_0", 2)}
    loaded = autocast.load(QUANTIZED)
    assert loaded["tied"] is loaded["q8_0"]
    for name, (format, axis) in expected.items():
        q = loaded.pop(name)
        assert (q.format, q.axis) == (format, axis)
        assert_same(q.dequantize(), loaded.pop(f"values.{name}"))
    assert {name: x.tolist() for name, x in loaded.items()} == {"bias": [1, 2]}
    assert autocast.load_metadata(QUANTIZED) == {"step": "7"}


class Everything(train.Model):
    """Has each kind of entry, and each layer whose weights or tables have paths of their own."""

    def __init__(self):
        super().__init__(dtype="float32")
        self.words = layers.StringLookup(output_mode="tf_idf")
        self.ids, self.bins = layers.IntegerLookup(mask_token=0), layers.Discretization(num_bins=3)
        self.table = layers.Embedding(6, 2)
        self.on_steps = [
            layers.Conv1D(1, 1),
            layers.Conv1DTranspose(1, 1),
            layers.SeparableConv1D(1, 1),
            layers.LocallyConnected1D(1, 1),
            layers.TimeDistributed(layers.Dense(1)),
            layers.PReLU(),
            layers.BatchNormalization(renorm=True),
            layers.LayerNormalization(),
            layers.SimpleRNN(1),
            layers.GRU(1),
            layers.LSTM(1, dropout=0.5),
        ]
        self.on_images = {"depthwise": layers.DepthwiseConv2D(1), "lstm": layers.ConvLSTM2D(1, 1)}
        self.attention = (
            layers.Attention(use_scale=True, score_mode="concat"),
            layers.AdditiveAttention(),
        )
        self.heads = layers.MultiHeadAttention(1, 1, dropout=0.5)
        self.top = train.Sequential([layers.Dropout(0.5), layers.Dense(1, dtype="mixed_float16")])

    def call(self, inputs):
        x = self.table(np.hstack([self.ids(inputs["ids"]), self.bins(inputs["sizes"])]))
        parts = [
            self.words(inputs["words"]),
            *(layer(x) for layer in self.on_steps),
            self.on_images["depthwise"](x[:, None]),
            self.on_images["lstm"](x[:, None, None]),
            *(layer([x, x]) for layer in self.attention),
            self.heads(x, x),
        ]
        return self.top(np.hstack([part.reshape(len(x), -1) for part in parts]))


INPUTS = {
    "words": np.array([["été", "sun"], ["sun", "sun"], ["rain", "?"]]),
    "ids": np.array([[7], [2049], [7]]),
    "sizes": np.array([[0.5], [1000.1], [3.0]]),
}


def compiled():
    model = Everything()
    model.compile(train.Adam(amsgrad=True), "mse")
    model.words.adapt([["a", "b", "c", "d"]])
    model.ids.adapt([1])
    model.bins.adapt([0.0])
    model(INPUTS)
    return model


def test_a_checkpoint_of_format_1_opens_whole(tmp_path):
    model = compiled()
    model.load_weights(CHECKPOINT)
    assert model.words.get_vocabulary() == ["[UNK]", "sun", "été", "rain", "?"]
    assert model.ids.get_vocabulary() == [0, -1, 7, 2049]
    assert model.bins.bin_boundaries == [0.5, 3.0]
    assert (model.optimizer.iterations, model.optimizer.learning_rate) == (7, 0.01)
    predictions = model.predict(INPUTS, verbose=0).ravel().tolist()
    assert predictions == pytest.approx([0.5151, 0.1376, 0.1558], 2e-3)

    model.save_weights(again := tmp_path / "again", include_optimizer=True)
    assert autocast.load_metadata(again) == autocast.load_metadata(CHECKPOINT)
    found, expected = autocast.load(again), autocast.load(CHECKPOINT)
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert_same(found[name], array)


class Summing(train.Optimizer):
    def initial_slots(self):
        return {"total": 0.5}

    def compute_step(self, gradient, weight, slots, learning_rate):
        slots["total"] = slots["total"] + 1
        return learning_rate * gradient


class TwoOptimizers(train.Model):
    """Has the entries and the layers that are new in 0.2."""

    def __init__(self):
        super().__init__()
        self.scale, self.both = layers.Normalization(), layers.Bidirectional(layers.GRU(1))
        self.other = Summing(0.125)
        self(STEPS)
        self.compile(train.SGD(0.25), "mse")

    def call(self, x):
        return self.both(self.scale(x))

    def train_step(self, data):
        self.other.minimize(lambda: self(data[0]).sum(), self.trainable_weights)
        return super().train_step(data) | {"flat_loss": 1.0}

    def run(self, *more, **epochs):
        watching = [
            train.callbacks.ReduceLROnPlateau("flat_loss", factor=0.5, patience=2),
            train.callbacks.EarlyStopping("flat_loss", patience=5),
        ]
        return self.fit(STEPS, np.ones((2, 2)), callbacks=[*watching, *more], verbose=0, **epochs)


STEPS = np.arange(6.0).reshape(2, 3, 1)


def test_the_training_state_of_0_2_opens_whole():
    """The run had taken four epochs, and so had halved its rate once and waited since."""
    model, stored = TwoOptimizers(), autocast.load(TRAINING)
    model.load_weights(TRAINING)
    weights = [x.tolist() for name, x in stored.items() if name.startswith("weights.")]
    assert sorted(map(str, weights)) == sorted(str(x.tolist()) for x in model.get_weights())
    assert model.scale(STEPS).ravel() == pytest.approx((np.arange(6) - 2.5) / np.arange(6).std())
    assert (model.optimizer.learning_rate, model.other.iterations) == (0.125, 4)
    assert all((slot == 4.5).all() for slot in model.other.variables[1:])
    assert model.run(initial_epoch=4, epochs=9).epoch == [4, 5]
    assert model.optimizer.learning_rate == 0.0625


def test_an_optimizer_s_state_of_0_2_opens_whole():
    """It is that of one step, at a rate of 0.5 and a scale of 64, with gradients of 2."""
    weights = autocast.as_variables({"h": [{"w": np.ones(2)}]})
    optimizer = train.LossScaleOptimizer(train.Adam(beta_1=0.5, beta_2=0.75))
    autocast.restore(STATE, state := optimizer.state(weights))
    assert (optimizer.iterations, optimizer.learning_rate, optimizer.loss_scale) == (1, 0.5, 64)
    assert [state["Adam"][x]["h.0.w"].tolist() for x in ("mean", "square")] == [[1, 1]] * 2
