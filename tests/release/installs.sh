#!/usr/bin/env bash
# Installs the last commit in each way that a user can, and runs it elsewhere: first with no
# extras, and then GPT-2, whose perplexity must be right.
set -euo pipefail
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$repository" clone
export PATH=$repository/.venv/bin:$PATH
(python -m build --outdir dist clone && auditwheel repair --wheel-dir dist dist/*.whl) \
    >build.log 2>&1 || (cat build.log && false)
cp clone/tests/release/main_job.py clone/examples/gpt2.py .
rm -rf clone

check() { # what it is, the kernels that it should get, and what to install
    python -m venv --clear environment
    # Without the usual PATH, no compiler can be found.
    local run=(env "PATH=${ONLY_PATH:-$PATH}" "$scratch/environment/bin/python")
    "${run[@]}" -m pip install --quiet --no-cache-dir "$3"
    "${run[@]}" main_job.py "$2"
    if [[ $2 == native ]]; then
        "${run[@]}" -m pip install --quiet huggingface_hub tokenizers
        "${run[@]}" gpt2.py --weights q8_0 --tokens 12 | tee gpt2.log | tail -n 4
        for row in 'float32 .* 20.4' 'bfloat16 .* 20.[34]' 'q8_0 .* 21.[01]'; do
            grep --quiet "^$row" gpt2.log
        done
    fi
    echo "$1: runs on the $2 kernels"
}
ONLY_PATH=/nowhere check "$(basename dist/*manylinux*.whl), with no compiler" native dist/*manylinux*.whl
check sdist native dist/*.tar.gz
check "git URL" native "git+file://$repository"
ONLY_PATH=/nowhere check "sdist, with no compiler" numpy dist/*.tar.gz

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
