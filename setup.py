"""Builds the C extension. Everything else about the package is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from glob import glob

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = "autocast/_numerics/csrc"


class ParallelBuild(build_ext):
    """Compiles on all cores. setuptools would take one extension's files one by one."""

    def build_extensions(self):
        compile_files = self.compiler.compile

        def compile_each(sources, **options):
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
                parts = pool.map(lambda source: compile_files([source], **options), sources)
                return [path for part in parts for path in part]

        self.compiler.compile = compile_each
        super().build_extensions()


setup(
    cmdclass={"build_ext": ParallelBuild},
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
    ],
)
