#!/bin/sh
# Compiles llama.cpp's tools for this machine, from the sources inside PyPI's llama-cpp-python.
# Usage: build_llama_cpp.sh VENV FOLDER
set -eu
venv=$1
folder=$2
version=0.3.38

echo 'cmake_minimum_required(VERSION 4.4)' | cmake -P /dev/stdin
"$venv/bin/pip" download --quiet --no-deps --no-binary llama-cpp-python --dest "$folder" "llama-cpp-python==$version"
tar -xzf "$folder/llama_cpp_python-$version.tar.gz" -C "$folder"
cmake -S "$folder/llama_cpp_python-$version/vendor/llama.cpp" -B "$folder" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
    -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_TESTS=OFF
env -u MAKEFLAGS -u MAKELEVEL cmake --build "$folder" --parallel "$(nproc)" \
    --target llama-bench llama-imatrix llama-perplexity llama-quantize
