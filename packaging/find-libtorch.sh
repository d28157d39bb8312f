#!/bin/sh
# find-libtorch.sh RELEASE PYTHON [FOLDER]
# Prints the libtorch in FOLDER, or else in PYTHON. The wrong release would end in pages of C++ errors.
set -eu
release=$1 python=$2 folder=${3:-}

fail() {
    echo "error: $1" >&2
    exit 1
}

if [ -z "$folder" ]; then
    folder=$("$python" -c 'import importlib.util as u; s = u.find_spec("torch"); print(s and s.origin or "")')
    [ -n "$folder" ] || fail "$python has no PyTorch; install torch==$release there, or leave PYTHON out"
    folder=${folder%/*}
fi
[ -f "$folder/lib/libtorch_cpu.so" ] ||
    fail "$folder has no lib/libtorch_cpu.so; set LIBTORCH to the folder that holds include/ and lib/"

# Releases differ in which of these holds the numbers.
found=$(cat "$folder/include/torch/headeronly/version.h" \
    "$folder/include/torch/csrc/api/include/torch/version.h" 2>/dev/null |
    sed -nE 's/^#define TORCH_VERSION_(MAJOR|MINOR) //p' | paste -sd .)
[ -n "$found" ] || fail "$folder has no headers in include/; use a PyTorch wheel or a libtorch archive"
[ "$found" = "$release" ] ||
    fail "expected PyTorch $release in $folder, found $found; add TORCH=$found, or name another PyTorch"
realpath "$folder"
