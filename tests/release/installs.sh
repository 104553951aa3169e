#!/usr/bin/env bash
# Installs the last commit in each way that a user can, with no extras, and runs it elsewhere.
set -euo pipefail
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$repository" clone
"$repository/.venv/bin/python" -m build --outdir dist clone >build.log 2>&1 || (cat build.log && false)
cp clone/tests/release/main_job.py .
rm -rf clone

check() { # what it is, the kernels that it should get, and what to install
    "$repository/.venv/bin/python" -m venv --clear environment
    environment/bin/python -m pip install --quiet --no-cache-dir "$3"
    environment/bin/python main_job.py "$2"
    echo "$1: runs on the $2 kernels"
}
check wheel native dist/*.whl
check sdist native dist/*.tar.gz
check "git URL" native "git+file://$repository"
CC=no-such-compiler check "no compiler" numpy dist/*.tar.gz

follow_advice() { # what it is, the folder to import autocast in, and what to install
    "$repository/.venv/bin/python" -m venv --clear environment
    export PATH=$scratch/environment/bin:$PATH PIP_CACHE_DIR=$scratch/cache PIP_QUIET=1
    CC=no-such-compiler pip install "$3"
    advice=$(cd "$2" && python -c 'import autocast' 2>&1 | grep -o '`pip install [^`]*' | tr -d '`')
    eval "${advice/SOURCE/$3}"
    (cd "$2" && python -W error -c 'import autocast')
    echo "$1: the warning's advice builds the extension"
}
git clone --quiet "$repository" clone
# pip caches the wheel that it builds from a commit.
follow_advice "git URL" . "git+file://$repository@$(git -C clone rev-parse HEAD)"
follow_advice "clone" . ./clone
follow_advice "inside a clone" clone ./clone
