"""A call of each layer, which can be made of autocast's and of Keras's."""

import dataclasses
import math

import numpy as np

import autocast

FLAT, STEPS = (4, 4), (4, 4, 4)
SPATIAL = {rank: (2, *[8] * rank, 3) for rank in (1, 2, 3)}


def values(shape, seed):
    """Return scattered values in [-1, 1], the same in any version of NumPy."""
    places = np.arange(math.prod(shape), dtype=np.int64) + 1000 * seed + 1
    return ((places * places * 7919 + places * 104729) % 20011 / 10005 - 1).reshape(shape)


@dataclasses.dataclass
class Case:
    name: str
    options: dict = dataclasses.field(default_factory=dict)
    shapes: tuple = (FLAT,)
    output: tuple = FLAT
    roundings: int = 1  # on the longest path from an input to an output
    call_options: dict = dataclasses.field(default_factory=dict)
    masked: tuple = ()  # the inputs that go through a Masking layer

    def __str__(self):
        extras = {**self.options, **self.call_options}
        words = (
            k if callable(x) or isinstance(x, np.ndarray) else f"{k}={x}" for k, x in extras.items()
        )
        return (
            f"{self.name}({', '.join(words)}{', masked' * bool(self.masked)}) of {len(self.shapes)}"
        )

    def make(self, library=autocast.layers, **options):
        options = self.options | options
        if self.name == "InputLayer":
            return library.InputLayer(FLAT[1:])
        if self.name == "Bidirectional":
            return bidirectional(library, **options)
        return getattr(library, self.name)(**options)

    def inputs(self, rows=None):
        shapes = [(shape[0] if rows is None else rows, *shape[1:]) for shape in self.shapes]
        arrays = [values(shape, i) for i, shape in enumerate(shapes)]
        for i in self.masked:  # padding at the end, at the start and in the middle
            for row in range(len(arrays[i])):
                arrays[i][row, (-row - i) % shapes[i][1]] *= row % 4 > 0
        return [np.floor(abs(x) * 3.9) for x in arrays] if self.name == "Embedding" else arrays

    def call(self, layer, inputs, library=autocast.layers, **options):
        """Return a list of the outputs."""
        inputs = [
            library.Masking(dtype=layer.dtype_policy.name)(x) if i in self.masked else x
            for i, x in enumerate(inputs)
        ]
        options = self.call_options | options
        if self.name.endswith("Cell"):
            outputs = layer(inputs[0], inputs[1:], **options)
            return [outputs[0], *outputs[1]]
        several = len(inputs) > 1 and self.name != "MultiHeadAttention"
        outputs = layer(inputs, **options) if several else layer(*inputs, **options)
        return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def bidirectional(library, layer, merge_mode="concat", backward_layer=None, **options):
    """The layers are given by their names, and get the other options."""
    backward = backward_layer and getattr(library, backward_layer)(go_backwards=True, **options)
    forward = getattr(library, layer)(**options)
    return library.Bidirectional(forward, merge_mode, backward_layer=backward)


def weights_like(arrays):
    """Return weights that keep outputs near one. Vectors are positive, as a variance must be."""
    return [
        values(x.shape, 9 + i) / math.sqrt(math.prod(x.shape[:-1]))
        if x.ndim > 1
        else (0.75 + values(x.shape, 9 + i) / 2).astype(int if x.dtype.kind == "i" else float)
        for i, x in enumerate(arrays)
    ]


def square(x):
    return x * x


def sides(rank, length, channels):
    return (2, *[length] * rank, channels)


def spatial(pattern, ranks, length, channels=3, roundings=1, **options):
    return [
        Case(
            pattern.format(rank),
            options,
            (SPATIAL[rank],),
            sides(rank, length, channels),
            roundings,
        )
        for rank in ranks
    ]


CONV, NOISE = {"filters": 4, "kernel_size": 3}, {"rate": 0.5}
SEQUENCES = {"units": 4, "return_sequences": True}

BASIC = [
    *map(Case, "BatchNormalization ELU Flatten InputLayer LayerNormalization LeakyReLU".split()),
    *map(Case, "ActivityRegularization Masking Normalization PReLU ReLU Softmax".split()),
    *(Case(name, NOISE, roundings=2) for name in ("AlphaDropout", "GaussianDropout")),
    Case("Activation", {"activation": "relu"}),
    Case("Dense", {"units": 4}, roundings=2),
    Case("GaussianNoise", {"stddev": 1.0}),
    Case("Lambda", {"function": square}),
    Case("ThresholdedReLU", {"theta": 0.3}),
    Case("Embedding", {"input_dim": 4, "output_dim": 2}, output=(4, 4, 2)),
    Case("RepeatVector", {"n": 3}, output=(4, 3, 4)),
    *(Case(x, {}, (FLAT, FLAT)) for x in "Add Average Maximum Minimum Multiply Subtract".split()),
    *(
        Case(f"{name}Cell", {"units": 4}, (FLAT,) * (2 + (name == "LSTM")), roundings=3)
        for name in ("GRU", "LSTM", "SimpleRNN")
    ),
    *(Case(name, SEQUENCES, (STEPS,), STEPS, 3) for name in ("GRU", "LSTM", "SimpleRNN")),
    Case("Bidirectional", {"layer": "LSTM", **SEQUENCES}, (STEPS,), (4, 4, 8), 3),
    Case("Dropout", NOISE, (STEPS,), STEPS),
    Case("Reshape", {"target_shape": (1, 1, 1, 4, 4)}, (STEPS,), (4, 1, 1, 1, 4, 4)),
    Case("Dot", {"axes": (1, 2)}, (STEPS,) * 2, STEPS),
    Case("MultiHeadAttention", {"num_heads": 2, "key_dim": 3}, (STEPS,) * 2, STEPS, 6),
    *(Case(name, {}, (STEPS,) * 3, STEPS, 2) for name in ("Attention", "AdditiveAttention")),
    Case("Concatenate", {}, ((4, 4, 4, 4),) * 2, (4, 4, 4, 8)),
    Case("Permute", {"dims": (3, 1, 2)}, ((4, 4, 4, 4),), (4, 4, 4, 4)),
    *spatial("Conv{}D", (1, 2, 3), 6, 4, 2, **CONV),
    *spatial("Conv{}DTranspose", (1, 2, 3), 10, 4, 2, **CONV),
    *spatial("SeparableConv{}D", (1, 2), 6, 4, 3, **CONV),
    *spatial("LocallyConnected{}D", (1, 2), 6, 4, 2, **CONV),
    *spatial("DepthwiseConv{}D", (2,), 6, 3, 2, kernel_size=3),
    Case("ConvLSTM2D", CONV, (SPATIAL[3],), (2, 6, 6, 4), 3),
    *spatial("AveragePooling{}D", (1, 2, 3), 4),
    *spatial("MaxPool{}D", (1, 2, 3), 4),
    *spatial("Cropping{}D", (1, 2, 3), 4, cropping=2),
    *(
        Case(f"Global{kind}{rank}D", {}, (SPATIAL[rank],), (2, 3))
        for kind in ("AveragePooling", "MaxPool")
        for rank in (1, 2, 3)
    ),
    *spatial("SpatialDropout{}D", (1, 2, 3), 8, **NOISE),
    *spatial("UpSampling{}D", (1, 2, 3), 16),
    *spatial("ZeroPadding{}D", (1, 2, 3), 10),
]

IMAGE, LONGER = (2, 7, 6, 4), (4, 5, 4)
STATES = {"units": 3, "return_state": True}
HEADS = {"num_heads": 2, "key_dim": 3}
SCORES = {"return_attention_scores": True}


def varied(name, *shapes, call=None, masked=(), **options):
    return Case(name, options, shapes, None, 8, call or {}, masked)


VARIED = [
    varied("Conv1D", LONGER, **CONV, padding="causal", dilation_rate=2, activation="gelu"),
    varied("Conv2D", IMAGE, **CONV, padding="same", strides=(2, 3), use_bias=False),
    varied("Conv2D", IMAGE, filters=6, kernel_size=(2, 1), groups=2, padding="same"),
    varied("Conv2DTranspose", IMAGE, filters=2, kernel_size=(4, 1), strides=2, padding="same"),
    varied("Conv2DTranspose", IMAGE, filters=2, kernel_size=2, strides=3),
    varied("Conv1DTranspose", LONGER, **CONV, strides=3, output_padding=1, padding="same"),
    varied("DepthwiseConv2D", IMAGE, kernel_size=2, depth_multiplier=2, strides=2, padding="same"),
    varied("SeparableConv1D", LONGER, **CONV, depth_multiplier=2, padding="causal"),
    varied("LocallyConnected2D", IMAGE, filters=2, kernel_size=(2, 3), strides=(3, 1)),
    varied("AveragePooling2D", IMAGE, pool_size=(3, 2), strides=(2, 1), padding="same"),
    varied("MaxPool2D", IMAGE, pool_size=3, strides=2, padding="same"),
    varied("GlobalAveragePooling1D", LONGER, keepdims=True, masked=(0,)),
    varied("UpSampling2D", IMAGE, size=(3, 2), interpolation="bilinear"),
    varied("Cropping2D", IMAGE, cropping=((1, 0), (0, 2))),
    varied("ZeroPadding1D", LONGER, padding=(0, 2)),
    varied("LSTM", LONGER, **STATES, return_sequences=True, masked=(0,)),
    varied("LSTM", LONGER, (4, 3), (4, 3), **STATES, go_backwards=True, activation="relu"),
    varied("GRU", LONGER, **STATES, reset_after=False, go_backwards=True, masked=(0,)),
    varied("GRU", LONGER, (4, 3), **STATES, use_bias=False, recurrent_activation="hard_sigmoid"),
    varied("SimpleRNN", LONGER, units=2, return_sequences=True, go_backwards=True, masked=(0,)),
    varied("ConvLSTM2D", (2, 3, 5, 4, 2), **CONV, strides=2, padding="same", return_state=True),
    varied("Bidirectional", LONGER, layer="GRU", **SEQUENCES, merge_mode=None, masked=(0,)),
    varied("Bidirectional", LONGER, *[(4, 3)] * 4, layer="LSTM", **STATES, merge_mode="ave"),
    varied("Bidirectional", LONGER, layer="GRU", **STATES, backward_layer="LSTM", masked=(0,)),
    varied("Bidirectional", LONGER, layer="GRU", **SEQUENCES, merge_mode="sum", go_backwards=True),
    varied("Bidirectional", (2, 2, 4, 3, 2), layer="ConvLSTM2D", **CONV, merge_mode="mul"),
    varied("Attention", STEPS, LONGER, use_scale=True, call=SCORES, masked=(0, 1)),
    varied("Attention", STEPS, STEPS, score_mode="concat", call={"use_causal_mask": True}),
    varied("AdditiveAttention", STEPS, (4, 5, 2), LONGER, use_scale=False, masked=(1,)),
    varied("MultiHeadAttention", STEPS, LONGER, **HEADS, call=SCORES, masked=(1,)),
    varied("MultiHeadAttention", STEPS, STEPS, **HEADS, call={"use_causal_mask": True}),
    varied(
        "MultiHeadAttention",
        *(STEPS, (4, 5, 2), LONGER),
        **HEADS,
        value_dim=2,
        output_shape=(2, 3),
        use_bias=False,
        call={"attention_mask": np.tri(4, 5, 1, dtype=bool)[None].repeat(4, 0)},
    ),
    varied("MultiHeadAttention", IMAGE, (2, 2, 3, 4), **HEADS, call=SCORES),
    varied("MultiHeadAttention", IMAGE, (2, 3, 6, 4), **HEADS, attention_axes=1, call=SCORES),
    varied("Dot", FLAT, STEPS, axes=-1, normalize=True),
    varied("Dot", FLAT, FLAT, axes=1),
    varied("Multiply", STEPS, FLAT, (4, 4, 1)),
    varied("Concatenate", STEPS, LONGER, axis=1, masked=(0, 1)),
    varied("LayerNormalization", IMAGE, axis=[1, 3], center=False),
    varied("BatchNormalization", IMAGE, axis=1, call={"training": True}),
    varied("BatchNormalization", STEPS, renorm=True, scale=False, call={"training": True}),
    varied("Normalization", IMAGE, axis=None),
    varied("Normalization", LONGER, axis=1, invert=True),
    varied("Normalization", LONGER, axis=[2, 1], mean=values((5, 4), 2), variance=[1, 2, 3, 0.5]),
    varied("PReLU", IMAGE, shared_axes=[1, 2]),
    varied("ReLU", IMAGE, max_value=0.8, negative_slope=0.1, threshold=0.2),
    varied("Softmax", STEPS, axis=[1, 2], call={"mask": np.tri(4, dtype=bool)}),
    varied("Reshape", IMAGE, target_shape=(-1, 3)),
]


def built(case, policy="float32", **options):
    layer = case.make(dtype=policy, **options)
    case.call(layer, case.inputs(), training=False)
    return layer


def projection(outputs):
    """Return a number that depends on every output."""
    return sum((y.astype(float) * values(y.shape, 5 + i)).sum() for i, y in enumerate(outputs))


def results(case):
    """Return autocast's outputs, the gradients of their projection, and the weights afterwards."""
    layer = built(case)
    layer.set_weights(weights_like(layer.get_weights()))
    inputs = [autocast.Variable(x, dtype="float32") for x in case.inputs()]
    variables = inputs + layer.trainable_weights

    def forward():
        outputs = case.call(layer, inputs)
        return projection(outputs), outputs

    (_, outputs), gradients = autocast.value_and_grad(forward, variables, has_aux=True)()
    pairs = zip(gradients, variables, strict=True)
    dense = [np.zeros(v.shape) if g is None else np.asarray(g) for g, v in pairs]
    return outputs + dense + layer.get_weights()


def digest(array):
    """Return an array's shape, four of its values, and a weighted mean of them all."""
    picks = array.ravel()[np.linspace(0, array.size - 1, 4).astype(int)]
    mean = np.sum(array * values(array.shape, 3)) / math.sqrt(array.size)
    return [*array.shape, *(float(f"{x:.6g}") for x in (*picks, mean))]
