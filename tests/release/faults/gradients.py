"""Faults in recompute and in the functions of autocast.nn, for mutants.py."""

FAULTS = {
    "_autodiff/recompute.py": (
        "gradients/test_recompute.py",
        ("a second run may differ", "is_frozen(array) or checksum(array)", "True"),
        (
            "a second run may stop short",
            "next(self._expected, None)) is not None",
            "None) is not None",
        ),
        ("a second run has the later scope", "self._context.copy()", "contextvars.copy_context()"),
        ("a second run sees a changed argument", 'copy = leaf.copy("K")', "copy = leaf"),
    ),
    "_variables/journal.py": (
        "gradients/test_recompute.py",
        ("a second run writes again", "variable.ref() not in self._first.writes", "True"),
        ("a second run misses its own writes", "self.writes[key]", "0"),
    ),
    "nn/_attention.py": (
        "nn/test_nn_values.py",
        ("grouped heads interleave", "head * k.shape[2] // heads", "head % k.shape[2]"),
        ("a masked row of scores is NaN", "np.where(top == -np.inf, 0, top)", "top"),
        ("a window's sides swap", "min(sides[0], queries)", "min(sides[-1], queries)"),
    ),
    "nn/_norms.py": (
        "nn/test_nn_edges.py",
        (
            "rms_norm has one epsilon for all dtypes",
            "FLOAT64 if dtype_of(read(input)) == FLOAT64 else ",
            "",
        ),
    ),
    "nn/_losses.py": (
        "nn/test_nn_values.py",
        ("a weighted mean counts rows", "own.sum()", "(labels >= 0).sum()"),
        ("smoothing ignores the weights", "logs * factors", "logs"),
    ),
    "nn/_softmax.py": (
        "nn/test_nn_values.py",
        (
            "softmax leaves its axes moved",
            "np.moveaxis(result, ends, axes)",
            "np.moveaxis(result, axes, ends)",
        ),
    ),
    "nn/_convolution.py": (
        "nn/test_nn_edges.py",
        ("conv drops the bias's float32 sum", ", dtype=accumulator_of(g.dtype))", ")"),
    ),
}
