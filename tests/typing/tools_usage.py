"""A user's script with files, an audit, calibration and a strategy. It passes ``mypy --strict``.

Each line of `mistakes` must be an error, or mypy reports its ``ignore`` as unused.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import numpy.typing as npt

import autocast
from autocast import distribute, layers

Floats = npt.NDArray[np.float64]

rng = np.random.default_rng(0)
params = autocast.as_variables({"w": rng.normal(size=(64, 8))})
batches: list[Floats] = [rng.normal(size=(9, 64)) for _ in range(5)]


def model(x: Floats) -> Floats:
    y: Floats = np.tanh(x @ params["w"] / 8)
    return y


def largest_error(output: Floats, reference: Floats) -> float:
    return float(np.max(np.abs(output - reference)))


def use_files(path: Path) -> None:
    autocast.save(path, params, metadata={"step": "7"})
    autocast.restore(str(path), params, partial=True)
    assert int(autocast.load_metadata(path)["step"]) == 7
    assert autocast.load(path, dtype=np.float16, mmap=True)["w"].shape == (64, 8)
    assert autocast.load(path, dtype="bfloat16", weights={"w": "q8_0"})["w"].format == "q8_0"


def use_an_audit() -> None:
    report: autocast.Report = autocast.audit(np.square, np.full(4, 300.0), tolerance=0.05)
    overflows: list[autocast.Finding] = [x for x in report.findings if x.kind == "overflow"]
    assert overflows[0].count == 4 and "overflow" in json.dumps(report.to_dict())
    report = autocast.audit(model, batches[0], dtype="bfloat16", weights="q8_0")
    assert report.relative_error is not None and report.relative_error < report.tolerance
    assert [x.name for x in report.variables] == ["w"]
    assert not autocast.audit(layers.Dense(2), batches[0], dtype=report.dtype).findings
    assert not autocast.audit(lambda: model(batches[0])).findings


def use_calibration() -> None:
    result: autocast.Calibration = autocast.calibrate(model, params, batches, bits=6, error="kl")
    assert result.bits <= 6 and result.weights["w"].format == result.choices[0].format
    result = autocast.calibrate(model, params, np.stack(batches), tolerance=1, error=largest_error)
    with autocast.enable_auto_cast_variables("bfloat16", weights=result.formats):
        assert model(batches[0]).shape == (9, 8)


def step(x: Floats, rows: distribute.SyncOnReadVariable) -> Floats:
    replica = distribute.get_replica_context()
    assert replica is not None
    rows.assign_add(len(x))
    mean: Floats = replica.all_reduce("sum", x.sum(0)) / len(replica.all_gather(x, axis=0))
    return x - mean


def use_a_strategy(strategy: distribute.Strategy) -> None:
    with strategy.scope():
        rows = distribute.SyncOnReadVariable(0, aggregation="sum")
    for x in strategy.distribute_dataset(batches):
        y: distribute.PerReplica = strategy.run(step, (x, rows))
        assert len(strategy.local_results(y)) == strategy.num_replicas_in_sync
        assert strategy.gather(y, axis=0).shape == (9, 64)
        assert np.allclose(strategy.reduce("mean", y, axis=0), 0)
    assert int(rows) == 45


def draw(report: autocast.Report, result: autocast.Calibration) -> None:
    report.plot().savefig("magnitudes.png")
    result.plot().savefig("errors.png")


def mistakes(report: autocast.Report, strategy: distribute.Strategy) -> None:
    autocast.save("a.safetensors", params, metadata={"step": 7})  # type: ignore[dict-item]
    autocast.load("a.safetensors", dtype=16)  # type: ignore[arg-type]
    autocast.audit(model)  # type: ignore[arg-type]
    autocast.audit(model, "text")  # type: ignore[arg-type]
    print(report.findings[0].kind == "overflows")  # type: ignore[comparison-overlap]
    report.plot().save("magnitudes.png")  # type: ignore[attr-defined]
    autocast.calibrate(model, params, ["text"], bits=5)  # type: ignore[arg-type]
    autocast.calibrate(model, params, batches, bits=5, error="mse")  # type: ignore[arg-type]
    strategy.reduce("max", 1.0)  # type: ignore[arg-type]
    distribute.MPIStrategy("bfloat16")  # type: ignore[arg-type]
    distribute.MirroredVariable(0.0, aggregation="max")  # type: ignore[arg-type]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        use_files(Path(folder, "model.safetensors"))
    use_an_audit()
    use_calibration()
    use_a_strategy(distribute.MirroredStrategy(2))
