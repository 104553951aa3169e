"""Builds the C extension. Everything else about the package is in pyproject.toml."""

from glob import glob

import numpy
from setuptools import Extension, setup

SOURCES = "autocast/_numerics/csrc"

setup(
    ext_modules=[
        Extension(
            "autocast._numerics._native",
            sources=sorted(glob(f"{SOURCES}/**/*.c", recursive=True)),
            depends=sorted(glob(f"{SOURCES}/**/*.h", recursive=True)),
            include_dirs=[SOURCES, numpy.get_include()],
            libraries=["m", "dl"],
            # No -march: the instruction set is chosen at run time. No contraction: the source says
            # which products are fused with a sum. No debug information, which is slow to make for
            # loops that are inlined so often.
            extra_compile_args=[
                "-std=gnu11",
                "-O3",
                "-g0",
                "-ffp-contract=off",
                "-fvisibility=hidden",
                "-Wno-psabi",  # Only inlined functions take vectors wider than a register.
            ],
            extra_link_args=["-pthread"],
            optional=True,  # without a compiler, the reference implementations serve
        )
    ]
)
