"""Faults in loading, saving and restoring, for mutants.py."""

FAULTS = {
    "_checkpoint/loading.py": (
        "files/test_quantized_files.py test_files.py",
        ("load casts a 0-d value", " if entry.shape else None", ""),
        (
            "an overflowing tensor is float32",
            "return file.read(name, None,",
            "return file.read(name, FLOAT32,",
        ),
        ("load ignores an unmatched pattern", "options.weights.require_matches(names)", "pass"),
        ("blocks are not mapped", "read_blocks(name, options.mmap)", "read_blocks(name, False)"),
        ("a tied transpose is not turned", "tensor.transpose(axes)", "tensor"),
    ),
    "_checkpoint/block_notes.py": (
        "files/test_quantized_files.py",
        ("a file loses the block axis", "format=format, axis=axis", "format=format"),
    ),
    "_checkpoint/scales.py": (
        "files/test_scales.py",
        ("weight_scale is not applied", '("_scale_inv", "_scale")', '("_scale_inv",)'),
        ("a stated block size is ignored", "*_stated_blocks(folder), inferred", "inferred,"),
        ("kept scales are rounded", " or not is_exact", ""),
    ),
    "_checkpoint/matching.py": (
        "files/test_scales.py",
        ("restore leaves the scales out", "dtype) if scale else", "dtype) if False else"),
    ),
    "_checkpoint/filling.py": (
        "files/test_restoring.py",
        ("a failed restore fills arrays", "as_plain(leaf).copy()", "as_plain(leaf)"),
    ),
    "_checkpoint/npz_file.py": (
        "files/test_npz.py",
        ("Fortran's order is mapped as C's", "is_whole and not is_fortran", "is_whole"),
    ),
}
