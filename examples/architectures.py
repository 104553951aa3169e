"""A CNN, an LSTM and an attention model learn scikit-learn's digits under three policies."""

import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import autocast
from autocast import layers, train

POLICIES = ("float32", "mixed_float16", "mixed_bfloat16")


def cnn():
    return [
        layers.Reshape((8, 8, 1)),
        layers.Conv2D(16, 3, padding="same", activation="relu"),
        layers.MaxPool2D(),
        layers.Conv2D(32, 3, activation="relu"),
        layers.Flatten(),
    ]


def lstm():
    return [layers.LSTM(64)]  # which reads an image a row at a time


class Block(layers.Layer):
    """Self-attention over the rows of an image."""

    def __init__(self):
        super().__init__()
        self.positions = self.add_weight("positions", (8, 32))
        self.attention, self.norm = layers.MultiHeadAttention(4, 8), layers.LayerNormalization()

    def call(self, inputs):
        x = inputs + self.positions
        return self.norm(x + self.attention(x, x))


def attention():
    return [layers.Dense(32, activation="gelu"), Block(), layers.Flatten()]


def accuracy(make_layers, policy, epochs=16):
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(
        images.reshape(-1, 8, 8) / 16, labels, test_size=0.25, random_state=0
    )
    np.random.seed(0)  # noqa: NPY002 (layers with no seed of their own draw from it)
    autocast.set_global_policy(policy)
    model = train.Sequential([*make_layers(), layers.Dense(10, activation="softmax")])
    autocast.set_global_policy(None)
    steps = epochs * np.ceil(len(x) / 64)
    optimizer = train.Adam(lambda step: 0.02 * (1 - step / steps))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(x, y, batch_size=64, epochs=epochs, verbose=0)
    return model.evaluate(x_test, y_test, batch_size=256, verbose=0)[1]


def main():
    for make_layers in (cnn, lstm, attention):
        for policy in POLICIES:
            start = time.perf_counter()
            found, seconds = accuracy(make_layers, policy), time.perf_counter() - start
            print(f"{make_layers.__name__:<10} {policy:<15} accuracy {found:.1%} ({seconds:.1f} s)")


if __name__ == "__main__":
    main()
