"""Faults in recompute and in the functions of autocast.nn, for mutants.py."""

FAULTS = {
    "_autodiff/recompute.py": (
        "gradients/test_recompute.py",
        ("a second run's large arrays may differ", "else checksum(array)", "else 0"),
        ("a second run's small arrays may differ", "array.tobytes() if", "0 if"),
        ("a second run's settings may differ", "return repr(value) if", "return 0 if"),
        (
            "a second run may stop short",
            "next(self._expected, None)) is not None",
            "None) is not None",
        ),
        ("a second run has the later scope", "self._context.copy()", "contextvars.copy_context()"),
    ),
    "_autodiff/arguments.py": (
        "gradients/test_recompute.py",
        ("a second run sees a changed argument", 'value.copy("K") if', "value.view() if"),
        ("a second run writes to an argument", "value.flags.writeable = False", "pass"),
        ("a second run assigns attributes again", "arrays + self._assigned", "arrays"),
        ("a second run sees later attributes", "type(before.get(name)) in _ARRAYS or ", ""),
        ("a second run loses masks", "originals[id(leaves[key])] = source", "pass"),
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
