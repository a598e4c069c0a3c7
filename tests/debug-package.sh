#!/bin/bash
# Puts a tree's Python package round its debug build, in a folder for PYTHONPATH. A wheel takes minutes to optimise.
set -euo pipefail
[ $# = 3 ] || { echo "usage: debug-package.sh TREE BUILD FOLDER" >&2; exit 1; }
tree=$1 build=$2 folder=$3

mkdir -p "$folder"
cp -r "$tree/python/crossdock" "$folder"
# An older release has none.
[ ! -d "$tree/python/_crossdock_torch" ] || cp -r "$tree/python/_crossdock_torch" "$folder"
cp "$build/lib_native.so" "$folder/crossdock/_native.abi3.so"
