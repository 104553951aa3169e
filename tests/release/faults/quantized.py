"""Faults in quantizing, in held weights and in calibration, for mutants.py."""

FAULTS = {
    "_numerics/dispatch/quantizing.py": (
        "quantized/test_block_formats.py",
        ("underflow may lose a tenth", "_MOST_LOST**2", "_MOST_LOST"),
        ("a scale may overflow", "not math.isfinite(squares.lost)", "False"),
        (
            "only the last part is checked",
            "kernels.Squares(*map(operator.add, squares, found))",
            "found",
        ),
        (
            "requantizing ignores the axis",
            "(values.format, values.axis) == (format, axis)",
            "values.format == format",
        ),
        ("a tied array has one format", "(id(leaf), chosen.name)", "id(leaf)"),
    ),
    "_numerics/formats/weights.py": (
        "quantized/test_block_formats.py quantized/test_held_variables.py",
        ("a bare format takes vectors", "len(shape) > 1", "len(shape) > 0"),
        ("the last pattern wins", "for glob, x in self.rules", "for glob, x in self.rules[::-1]"),
    ),
    "_numerics/dispatch/quantized.py": (
        "quantized/test_quantized_uses.py",
        ("decoded rows are not rounded", "round_to(values, reading_dtype())", "values"),
        ("a write to decoded values is lost", "values.flags.writeable = False", "pass"),
        ("take ignores its mode", "indices, mode=mode)", "indices)"),
        (
            "a part has its block axis last",
            "np.moveaxis(values[..., place[axis]], -1, axis)",
            "values[..., place[axis]]",
        ),
    ),
    "_numerics/dispatch/quantized_products.py": (
        "quantized/test_quantized_uses.py",
        ("panels replace one another", "] += product", "] = product"),
        ("a product leaves out= unfilled", "plan.deliver(product, out)", "out"),
    ),
    "_variables/storage.py": (
        "quantized/test_held_variables.py",
        ("held values ignore the format", " and chosen[0] is weights", ""),
        (
            "held values are not cached",
            "self._make_room(format) or _Cast(",
            "self._make_room(None) or _Cast(",
        ),
        (
            "clear_cache keeps held values",
            "self.chosen, self.casts = None, None, ()",
            "self.casts = None, ()",
        ),
    ),
    "_variables/scope.py": (
        "quantized/test_held_variables.py",
        ("a policy drops the caller's weights", "frame.weights = frame.outer.weights", "pass"),
        (
            "a scope inherits weights",
            "SCOPE.get(), self._weights",
            "SCOPE.get(), self._weights or SCOPE.get().weights",
        ),
        ("a pickled scope loses its weights", "type(self), weights=weights", "type(self)"),
    ),
    "_variables/views.py": (
        "quantized/test_held_variables.py",
        (
            "+= on held rows rounds the master",
            "if is_indexed_to_update(",
            "if False and is_indexed_to_update(",
        ),
    ),
    "_calibration/calibrate.py": (
        "calibration/test_calibrate.py",
        ("held-out inputs are fitted", "fitted.pop(place)", "fitted[place]"),
        ("the size may pass the goal", '"right")) - 1', '"right"))'),
        ("constants count for nothing", "constant + frontier.sizes", "frontier.sizes"),
    ),
    "_calibration/job.py": (
        "calibration/test_calibrate.py",
        (
            "the error is that of fitted inputs",
            "x in self.held_out.values()",
            "x in self.fitted.values()",
        ),
    ),
    "_calibration/running.py": (
        "calibration/test_calibrate.py",
        ("calibrating keeps writes", "with writes_undone(), ", "with "),
    ),
    "_calibration/statistics.py": (
        "calibration/test_calibrated_uses.py calibration/test_calibrate.py",
        (
            "only the last input's moments count",
            "self.sums[key] += square",
            "self.sums[key] = square",
        ),
        ("the least used axis has the blocks", "max(sorted(self.work)", "min(sorted(self.work)"),
    ),
}
