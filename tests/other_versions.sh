#!/usr/bin/env bash
# Runs the tests on another Python and NumPy, in a copy of the tree with an environment of its own.
#
#   other_versions.sh NAME PYTHON WHAT-PIP-IS-TO-INSTALL-FOR-NUMPY...
#
# A library that does not install is a failure, so no test is left out unseen. PYTEST_ADDOPTS
# chooses among the tests.
set -euo pipefail
cd "$(dirname "$0")/.."
place=$PWD/build/versions/$1 python=$2 && shift 2
rm -rf "$place" && mkdir -p "$place/tree"
git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$place/tree"
"$python" -m venv "$place/environment"

cd "$place/tree"
python=$place/environment/bin/python
# NumPy goes first, so that --pre holds for it alone. The pin keeps other libraries from changing it.
"$python" -m pip install --quiet "$@"
version=$("$python" -c 'import numpy; print(numpy.__version__)')
# The tests only read events with TensorBoard. Its server needs grpcio, which has no wheels for some
# Pythons and is very slow to build.
sed -i 's/^    "tensorboard",$/    "absl-py",/' pyproject.toml
"$python" -m pip install --quiet --editable '.[test]' "numpy==$version"
"$python" -m pip install --quiet --no-deps tensorboard
# The extension is optional at install, so a failed build would otherwise pass.
AUTOCAST_KERNELS= "$python" -c 'import autocast, autocast._numerics._native; autocast.show_config()'
AUTOCAST_KERNELS= "$python" -m pytest --quiet --numprocesses=auto --maxprocesses=4 --dist=worksteal
