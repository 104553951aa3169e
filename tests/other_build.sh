#!/usr/bin/env bash
# Builds a copy of the tree in build/, and runs the tests of the C code there.
#
#   sanitized  with gcc's AddressSanitizer and UndefinedBehaviorSanitizer
#   arm        for 64-bit Arm, under emulation; needs Debian's gcc-aarch64-linux-gnu, mmdebstrap
#              and qemu-user
#
# Further arguments go to pytest, in place of the usual list of tests.
set -euo pipefail
cd "$(dirname "$0")/.."
kind=$1 && shift
python=$PWD/.venv/bin/python copy=$PWD/build/$kind
rm -rf "$copy" && mkdir -p "$copy"
cp -r autocast tests pyproject.toml "$copy"
rm -f "$copy"/autocast/_numerics/*.so

case $kind in
sanitized)
    compiler=(gcc -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all)
    # Python frees little at exit, so leaks have a test of their own.
    run=(env LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)"
        ASAN_OPTIONS=detect_leaks=0 "$python")
    ;;
arm)
    root=$PWD/build/arm-root
    if [[ ! -x $root/python ]]; then
        rm -rf "$root"
        mmdebstrap --quiet --variant=extract --architectures=arm64 \
            --include=python3,libpython3-dev,libstdc++6 bookworm "$root"
        "$python" -m pip install --quiet --target "$root/wheels" --only-binary=:all: \
            --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
            numpy ml_dtypes safetensors threadpoolctl tqdm hypothesis pytest pytest-xdist scipy gguf
        # The script names itself as the interpreter, so that child processes are emulated too.
        cat >"$root/python" <<END
#!/bin/sh
export PYTHONHOME='$root/usr' PYTHONPATH='$root/wheels'
exec qemu-aarch64 -cpu neoverse-n1 -L '$root' -0 "\$0" '$root/usr/bin/python3' "\$@"
END
        chmod +x "$root/python"
    fi
    compiler=(aarch64-linux-gnu-gcc -O3 -idirafter "$root/usr/include")
    run=("$root/python")
    # qemu itself aborts when a child that was forked beside other threads starts one.
    export AUTOCAST_KERNELS=neon PYTEST_ADDOPTS="-k 'not forking_while'"
    ;;
*)
    echo "expected sanitized or arm, got $kind" >&2 && exit 2
    ;;
esac

cd "$copy"
find autocast/_numerics/csrc -name '*.c' | xargs -P "$(nproc)" -I {} \
    "${compiler[@]}" -std=gnu11 -ffp-contract=off -Wall -Wno-psabi -Werror -fPIC -pthread \
    -isystem "$("${run[@]}" -c 'import numpy; print(numpy.get_include())')" \
    -isystem "$("${run[@]}" -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
    -I autocast/_numerics/csrc -c {} -o {}.o
"${compiler[@]}" -shared -pthread $(find autocast -name '*.o') -lm -o autocast/_numerics/_native.so
(($#)) || set -- tests/{values,nn,variables,quantized} tests/test_{kernels,fast_paths}.py
"${run[@]}" -m pytest --quiet --numprocesses=auto --maxprocesses=4 "$@"
