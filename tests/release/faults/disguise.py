"""Faults in what other people's code sees and holds, for mutants.py."""

FAULTS = {
    "_numerics/disguise.py": (
        "values/test_disguise.py",
        ("a write to the float32 copy is lost", "wide.flags.writeable = False", "pass"),
        ("as_strided reads past the end", " or start + high * narrow.itemsize > end", ""),
        ("as_strided reads before the start", "start + low * narrow.itemsize < first or ", ""),
        ("strides are the narrow ones", "step * _FLOAT32.itemsize", "step * narrow.itemsize"),
        ("a shuffle repeats rows", "other.copy(), row.copy()", "other, row"),
        ("pandas takes an Array for an ndarray", '("pandas.", "numpy.ma.",', '("numpy.ma.",'),
    ),
    "_numerics/formats/format.py": (
        "values/test_dtypes.py values/test_disguise.py",
        ("a Format hashes as itself", "hash(self.storage)", "id(self)"),
    ),
    "_variables/wrap_weights.py": (
        "variables/test_wrap_weights.py",
        ("where must choose each tied name", "any(where(", "all(where("),
        ("scalars are wrapped", " and not is_scalar(x)", ""),
        (
            "overlapping weights come apart",
            "elif np.shares_memory(",
            "elif False and np.shares_memory(",
        ),
        ("the deepest path names a weight", "nearest_first=True", "nearest_first=False"),
    ),
    "_objects.py": (
        "variables/test_wrap_weights.py",
        ("a failed wrapping is half done", "undo.callback(place.put, place.value)", "pass"),
        ("a base's slots are missed", "reversed(kind.__mro__)", "[kind]"),
    ),
}
