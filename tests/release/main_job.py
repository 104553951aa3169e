"""Infers, trains, saves and audits with an installed autocast. Takes the kernels to expect."""

import contextlib
import io
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

with warnings.catch_warnings(record=True) as at_import:
    warnings.simplefilter("always")
    import autocast
    from autocast import distribute, layers, train
warnings.simplefilter("error")

with contextlib.redirect_stdout(io.StringIO()) as config:
    autocast.show_config()
assert config.getvalue().split()[1].startswith(sys.argv[1]), config.getvalue()
assert len(at_import) == (sys.argv[1] == "numpy")
assert "site-packages" in autocast.__file__ and Path(autocast.__path__[0], "py.typed").exists()

w = autocast.as_variables(np.ones((4096, 64)))
with autocast.enable_auto_cast_variables("bfloat16"):
    y = np.ones((1, 4096)) @ w
    w -= 1e-4
assert y.dtype == "bfloat16" and (y == 4096).all() and (w.numpy() == np.float32(0.9999)).all()
assert autocast.audit(lambda: np.sum(w * w)).findings[0].kind == "overflow"

x = np.random.default_rng(0).normal(size=(64, 4))
with distribute.MirroredStrategy(2).scope():
    model = train.Sequential([layers.Dense(1, dtype="mixed_float16")])
    model.compile(train.SGD(0.1), "mse")
model.fit(x, x.sum(1), epochs=40, verbose=0)
with tempfile.TemporaryDirectory() as folder:
    model.save_weights(path := Path(folder, "weights"))
    assert np.allclose(autocast.load(path)["weights.layers.0.kernel"], 1, atol=0.01)
