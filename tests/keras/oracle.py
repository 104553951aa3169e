"""The catalogue's cases, run on tf_keras. As a script, it records their digests for `make test`.

PYTHONPATH=tests/layers .venv/bin/python tests/keras/oracle.py
"""

import json
from pathlib import Path

import catalogue
import numpy as np
import tensorflow as tf
import tf_keras

RECORD = Path(catalogue.__file__).with_name("keras_digests.json")


def results(case):
    """Return what `catalogue.results` does."""
    layer, inputs = case.make(tf_keras.layers), [tf.constant(x, "float32") for x in case.inputs()]
    case.call(layer, inputs, tf_keras.layers, training=False)
    layer.set_weights(catalogue.weights_like(layer.get_weights()))
    variables = inputs + layer.trainable_weights
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = case.call(layer, inputs, tf_keras.layers)
        total = sum(
            tf.reduce_sum(y * catalogue.values(y.shape, 5 + i)) for i, y in enumerate(outputs)
        )
    gradients = tape.gradient(total, variables, unconnected_gradients="zero")
    return [np.asarray(tf.convert_to_tensor(x)) for x in outputs + gradients] + layer.get_weights()


if __name__ == "__main__":
    digests = {
        str(x): [*map(catalogue.digest, results(x))] for x in catalogue.BASIC + catalogue.VARIED
    }
    rows = (f"{json.dumps(k)}: {json.dumps(x, separators=(',', ':'))}" for k, x in digests.items())
    RECORD.write_text("{\n" + ",\n".join(rows) + "\n}\n")
