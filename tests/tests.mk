# Tests, checks and benchmarks (docs/development.md). Included by the Makefile.

SUPPORT := $(BUILD)/lib/support.a
UNIT_TESTS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/unit/test_*.c))
TOOLS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/tools/*.c))

$(SUPPORT): $(call objects,$(call sources,tests/support))

$(UNIT_TESTS) $(TOOLS): $(BUILD)/tests/%: $(BUILD)/obj/tests/%.o $(SUPPORT) $(QUANTIZE)
	$(call announce,LINK)
	$(LINK) $(filter %.o,$^) $(filter %.a,$^) $(filter-out -ledit,$(LIBRARIES)) -lcmocka -o $@

# Emulated vectors are too wide to inline and unroll in reasonable time.
$(BUILD)/tests/unit/test_cpu: $(if $(filter avx512,$(ISAS)),$(BUILD)/obj/tests/kernels_emulated.o)
$(BUILD)/obj/tests/kernels_emulated.o: runtime/cpu/kernels_tmpl.c
	$(call announce,CC)
	$(COMPILE) -O1 -g0 -Wno-psabi -DSIMD_HEADER='"runtime/cpu/simd_avx512.h"' \
	    -DAVX512_INTRINSICS='"tests/support/emulated_avx512.h"' -DPLAIN_LOOPS -c $< -o $@

# Defines STANDIN_TESTS, which run the CUDA kernels on the host, and the target gpu-bundle.
include tests/cuda/cuda.mk
include tests/fuzz/fuzz.mk

.PHONY: test test-aarch64 test-reference bench bench-limits bench-schemes bench-quality bench-gguf bench-awq lint format

export QPACK_BUILD := $(BUILD)

test: deps
	$(MAKE) all $(UNIT_TESTS) $(STANDIN_TESTS)
	tests/run.sh $(UNIT_TESTS) $(STANDIN_TESTS)

# The CPU kernels and whole tiny models, cross-compiled and run on an emulated AArch64 CPU with dot products.
AARCH64 := $(BUILD)/aarch64
AARCH64_ROOT := $(abspath $(AARCH64))/root
# libzip has libraries of its own. Naming its run-time package fetches them, and an old-style run path finds them.
AARCH64_PACKAGES := $(filter lib%,$(filter-out libc6-dev libedit-dev libopenblas-dev,$(BUILD_PACKAGES))) libcmocka-dev '^libzip[0-9]+(t64)?$$'
AARCH64_TESTS := $(addprefix $(AARCH64)/tests/unit/test_,cpu methods model)
# Debian's cross compiler has no C23, and conda-forge's may be one release behind the native one.
AARCH64_OLDEST_GCC := 15
AARCH64_TOOLCHAIN := $(abspath $(AARCH64))/toolchain
AARCH64_TOOLS := $(AARCH64_TOOLCHAIN)/bin/aarch64-conda-linux-gnu-
AARCH64_EMULATOR := qemu-aarch64 -cpu neoverse-n1 -L $(AARCH64_TOOLCHAIN)/aarch64-conda-linux-gnu/sysroot

AARCH64_LIBRARIES := $(addprefix $(AARCH64_ROOT)/,usr/lib/aarch64-linux-gnu lib/aarch64-linux-gnu)
# The compiler's own folder holds libgomp. The shell finds it, since it may not exist yet when make reads this.
AARCH64_LDFLAGS := -Wl,--disable-new-dtags,-rpath,$$(dirname $$($(AARCH64_TOOLS)gcc -print-libgcc-file-name)) \
	$(foreach folder,$(AARCH64_LIBRARIES),-L$(folder) -Wl,-rpath,$(folder),-rpath-link,$(folder))

$(AARCH64_TOOLS)gcc:
	command -v micromamba >/dev/null || { echo "The cross compiler is installed with micromamba, which was not found." >&2; exit 1; }
	echo "Installing a cross compiler in $(AARCH64_TOOLCHAIN)"
	rm -rf $(AARCH64_TOOLCHAIN)
	micromamba create --quiet --yes --prefix $(AARCH64_TOOLCHAIN) --override-channels --channel conda-forge \
	    'gcc_impl_linux-aarch64>=$(AARCH64_OLDEST_GCC)' 'sysroot_linux-aarch64>=2.34'

$(AARCH64_ROOT):
	tests/unpack_arm64_packages.sh $@ $(AARCH64_PACKAGES)

test-aarch64:
	$(call install_missing,qemu-user)
	$(MAKE) $(AARCH64_TOOLS)gcc $(AARCH64_ROOT)
	$(MAKE) $(AARCH64_TESTS) BUILD=$(AARCH64) CC=$(AARCH64_TOOLS)gcc AR=$(AARCH64_TOOLS)ar NVCC= \
	    OLDEST_GCC=$(AARCH64_OLDEST_GCC) CPPFLAGS='-isystem $(AARCH64_ROOT)/usr/include' LDFLAGS="$(AARCH64_LDFLAGS)"
	EMULATOR='$(AARCH64_EMULATOR)' tests/run.sh $(AARCH64_TESTS)

# One Python environment, to which each target adds what it needs.
VENV ?= $(BUILD)/venv
PYTHON_PACKAGES := python3 python3-venv

$(VENV)/bin/pip:
	python3 -m venv $(VENV)

$(VENV)/%.installed: tests/requirements/%.txt | $(VENV)/bin/pip
	$(call announce,PIP)
	$(VENV)/bin/pip install --quiet --no-compile --requirement $<
	touch $@

test-reference:
	$(call install_missing,$(BUILD_PACKAGES) $(TEST_PACKAGES) $(PYTHON_PACKAGES))
	$(MAKE) all $(TOOLS) $(VENV)/reference.installed
	$(VENV)/bin/pytest --quiet tests/reference $(PYTEST_FLAGS)

LLAMA_CPP ?= $(BUILD)/llama.cpp/bin

$(BUILD)/llama.cpp/bin/llama-bench: | $(VENV)/bench.installed
	CC='$(CHECKED_CC)' CXX='$(CXX)' tests/bench/build_llama_cpp.sh $(VENV) $(BUILD)/llama.cpp

bench:
	$(call install_missing,$(BUILD_PACKAGES) $(TEST_PACKAGES) $(PYTHON_PACKAGES) time)
	$(MAKE) all $(TOOLS) $(VENV)/reference.installed
	$(MAKE) $(VENV)/bench.installed $(LLAMA_CPP)/llama-bench
	PYTHONPATH=tests/pylib $(VENV)/bin/python tests/bench/bench.py --build $(BUILD) --llama-cpp $(LLAMA_CPP) $(BENCH_FLAGS)

bench-schemes:
	$(call install_missing,$(BUILD_PACKAGES) $(TEST_PACKAGES) $(PYTHON_PACKAGES))
	$(MAKE) all $(TOOLS) $(VENV)/bench.installed
	PYTHONPATH=tests/pylib $(VENV)/bin/python tests/bench/decoding.py --build $(BUILD) $(BENCH_FLAGS)

bench-limits:
	$(call install_missing,$(BUILD_PACKAGES) $(PYTHON_PACKAGES) time)
	$(MAKE) all $(VENV)/reference.installed
	PYTHONPATH=tests/pylib $(VENV)/bin/python tests/bench/limits.py --build $(BUILD)

define bench_on_real_text
	$(if $(QPACK_TEST_DATA),,$(error QPACK_TEST_DATA must name a folder with WikiText-2; see docs/development.md))
	$(call install_missing,$(BUILD_PACKAGES) $(PYTHON_PACKAGES))
	+$(MAKE) all $(VENV)/$(2).installed
	PYTHONPATH=tests/pylib $(VENV)/bin/python $(1) --build $(BUILD) --data $(QPACK_TEST_DATA) $(3) $(BENCH_FLAGS)
endef

bench-quality:
	$(call bench_on_real_text,tests/bench/quality.py,bench)

bench-gguf:
	$(call install_missing,$(BUILD_PACKAGES) $(PYTHON_PACKAGES))
	$(MAKE) $(VENV)/reference.installed
	$(MAKE) $(LLAMA_CPP)/llama-bench
	$(call bench_on_real_text,tests/bench/versus_gguf.py,bench,--llama-cpp $(LLAMA_CPP) --work $(BUILD)/versus-gguf)

bench-awq:
	$(call bench_on_real_text,tests/bench/compare_awq.py,awq_peer)

source_files = $(sort $(shell find common format quantize runtime tests -type f \( $(1:%=-name '*.%' -o) -false \)))
TIDY_TARGETS = $(addprefix tidy/,$(call source_files,c))
TIDY_FLAGS := -std=c23 -D_GNU_SOURCE -I. -fopenmp $(TIDY_FLAGS_CUDA) -DSIMD_HEADER='"runtime/cpu/simd_$(firstword $(ISAS)).h"'
# Clang's analyzer does not know C23's va_start, and would take every va_list for uninitialized.
TIDY_FLAGS += -D__builtin_c23_va_start=__builtin_va_start
# The most states that the analyzer visits in one function. Its own default is 225000.
TIDY_FLAGS += $(if $(ANALYZER_STATES),-Xclang -analyzer-config -Xclang max-nodes=$(ANALYZER_STATES))

tidy/%:
	clang-tidy-22 --quiet $* -- $(TIDY_FLAGS) 2>/dev/null

lint:
	$(call install_missing,$(BUILD_PACKAGES) $(TEST_PACKAGES) $(PYTHON_PACKAGES) clang-format-22 clang-tidy-22 libomp-22-dev)
	clang-format-22 --dry-run -Werror $(call source_files,c h cu cuh cpp)
	$(MAKE) $(VENV)/lint.installed $(TIDY_TARGETS)
	$(VENV)/bin/ruff check tests
	$(VENV)/bin/ruff format --check tests

format: $(VENV)/lint.installed
	$(call install_missing,clang-format-22)
	clang-format-22 -i $(call source_files,c h cu cuh cpp)
	$(VENV)/bin/ruff format tests
