# qpack, qrun and qinfo. docs/development.md lists the targets.

SANITIZED_CFLAGS := -O1 -g1 -w -DPLAIN_LOOPS -fsanitize=address,undefined -fno-sanitize-recover=all
ifdef SANITIZE # with no warnings, since the sanitizers cause false ones; with fused multiply-adds, as at -O2
BUILD  ?= build/sanitized
CFLAGS := $(SANITIZED_CFLAGS) -fexpensive-optimizations
NVCC   :=
endif

BUILD  ?= build
PREFIX ?= /usr/local
CFLAGS ?= -O2 -g
JOBS   ?= $(shell nproc)
# sudo hides nvcc, so an install goes by the one that made the build.
NVCC   ?= $(or $(shell command -v nvcc),$(if $(filter install,$(MAKECMDGOALS)),$(file <$(BUILD)/obj/cuda.back-end)))
MAKEFLAGS += $(if $(filter 0,$(MAKELEVEL)),-j$(JOBS)) --no-print-directory

# Checked only when something is compiled, so that an install under sudo need not find the compiler.
OLDEST_GCC := 16
GCC_FITS := $(shell [ "$$(echo __GNUC__ | $(CC) -E -P - 2>/dev/null)" -ge $(OLDEST_GCC) ] 2>/dev/null && echo yes)
CHECKED_CC = $(if $(GCC_FITS),$(CC),$(error qpack needs GCC $(OLDEST_GCC) or newer, which '$(CC)' is not; name one with CC=))

WARNINGS := -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wformat=2 -Wundef -Wvla -Wcast-qual $(if $(WERROR),-Werror)
C_WARNINGS := $(WARNINGS) -Wstrict-prototypes -Wmissing-prototypes
# SPEC.md rounds each product and each sum by itself. Only the kernels turn contraction back on.
LANGUAGE := -std=c23 -D_GNU_SOURCE -I. -fopenmp -ffp-contract=off -fno-math-errno -fno-trapping-math
COMPILE = $(CHECKED_CC) $(LANGUAGE) $(C_WARNINGS) $(CPPFLAGS) $(CFLAGS) $(EXTRA_FLAGS) -MMD -MP
LIBRARIES := -Wl,--as-needed -lcjson -lzstd -lxxhash -lpcre2-8 -lutf8proc -lzip -ledit -ldl -lm
LINK = $(CHECKED_CC) -fopenmp $(CFLAGS) $(LDFLAGS)

announce = @mkdir -p $(@D); echo "  $(1) $@"
objects = $(patsubst %,$(BUILD)/obj/%.o,$(basename $(1)))
sources = $(filter-out %_main.c %_tmpl.c,$(wildcard $(addsuffix /*.c,$(1))))

.PHONY: all deps demo clean
$(V).SILENT: # make V=1 shows the commands
.DELETE_ON_ERROR:
.SUFFIXES:

PROGRAMS := $(addprefix $(BUILD)/bin/,qpack qrun qinfo)

all: $(PROGRAMS)
	@echo "Built $(BUILD)/bin/{qpack,qrun,qinfo} $(if $(NVCC),with the CUDA back end,for the CPU only: nvcc was not found)."

# The CPU kernels are one source, compiled once for each instruction set.
ISAS := $(if $(filter x86_64%,$(shell $(CC) -dumpmachine 2>/dev/null)),sse2 avx2 avx512,neon neon-dot)
ISA_FLAGS_avx2     := -mavx2 -mfma -mf16c
ISA_FLAGS_avx512   := $(ISA_FLAGS_avx2) -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni
ISA_FLAGS_neon-dot := -march=armv8.2-a+dotprod
# On AArch64, GCC's early scheduling loads so far ahead that the sums lose their registers.
KERNEL_FLAGS := -ffp-contract=fast $(if $(filter neon,$(ISAS)),-fno-schedule-insns)
KERNEL_OBJECTS := $(ISAS:%=$(BUILD)/obj/runtime/cpu/kernels_%.o)

$(KERNEL_OBJECTS): $(BUILD)/obj/runtime/cpu/kernels_%.o: runtime/cpu/kernels_tmpl.c
	$(call announce,CC)
	$(COMPILE) $(KERNEL_FLAGS) $(ISA_FLAGS_$*) -DSIMD_HEADER='"runtime/cpu/simd_$(*:-dot=).h"' -c $< -o $@

# Below -O3, GCC leaves loops of unknown length scalar.
VECTOR_SOURCES := awq_scales clip codebook covariance feedback gptq gradient_attention gradient_rows input_stats method \
	product sqnr_search stream survey tape import/coded_matrix import/keep import/packing
$(call objects,common/half.c format/rotation.c $(VECTOR_SOURCES:%=quantize/%.c)): EXTRA_FLAGS += -O3

$(BUILD)/obj/%.o: %.c
	$(call announce,CC)
	$(COMPILE) -c $< -o $@

# Defines CUDA_OBJECTS and CUDA_LIBRARIES: the back end, or its stub without nvcc.
include runtime/cuda/cuda.mk

# One archive a layer. Each list below holds a layer and those under it, in link order.
COMMON   := $(BUILD)/lib/common.a
FORMAT   := $(BUILD)/lib/format.a $(COMMON)
RUNTIME  := $(BUILD)/lib/runtime.a $(FORMAT)
QUANTIZE := $(BUILD)/lib/quantize.a $(RUNTIME)

$(BUILD)/lib/common.a: $(call objects,$(call sources,common))
$(BUILD)/lib/format.a: $(call objects,$(call sources,format format/export))
$(BUILD)/lib/runtime.a: $(call objects,$(call sources,runtime runtime/cpu runtime/template runtime/tokenizer))
$(BUILD)/lib/runtime.a: $(KERNEL_OBJECTS)
$(BUILD)/lib/quantize.a: $(call objects,$(call sources,quantize quantize/import))

$(BUILD)/lib/%.a:
	@mkdir -p $(@D)
	@rm -f $@
	$(AR) rcs $@ $^

QRUN_OBJECTS := $(call objects,$(wildcard runtime/cli/*.c))

$(BUILD)/bin/qpack: $(call objects,quantize/qpack_main.c) $(QUANTIZE)
$(BUILD)/bin/qinfo: $(call objects,format/qinfo_main.c) $(FORMAT)
$(BUILD)/bin/qrun: $(QRUN_OBJECTS) $(CUDA_OBJECTS) $(RUNTIME)
$(BUILD)/bin/qrun: LIBRARIES += $(CUDA_LIBRARIES)

# Links qrun again when nvcc comes or goes.
$(BUILD)/bin/qrun: $(BUILD)/obj/$(if $(NVCC),cuda,cpu).back-end
$(BUILD)/obj/%.back-end:
	@mkdir -p $(@D)
	rm -f $(@D)/*.back-end
	echo $(NVCC) >$@

$(PROGRAMS):
	$(call announce,LINK)
	$(LINK) $(filter %.o %.a,$^) $(LIBRARIES) -o $@

# GCC and CMake are not in these lists, because Debian's may be too old.
BUILD_PACKAGES := binutils libc6-dev libcjson-dev libedit-dev liblapacke-dev libopenblas-dev libpcre2-dev \
	libutf8proc-dev libxxhash-dev libzip-dev libzstd-dev
TEST_PACKAGES := libcmocka-dev libsimde-dev
APT := $(if $(filter 0,$(shell id -u)),,sudo) env DEBIAN_FRONTEND=noninteractive apt-get -qq

define install_missing
	@command -v dpkg-query >/dev/null || { echo "Without apt, install what Debian calls: $(1)"; exit; }; \
	missing=$$(for name in $(1); do \
	    dpkg-query -W -f '$${Status}' $$name 2>/dev/null | grep -q 'ok installed' || echo $$name; done | xargs); \
	[ -n "$$missing" ] || { echo "No package is missing."; exit; }; \
	echo "Installing $$missing"; $(APT) update && $(APT) install --no-install-recommends $$missing >/dev/null
endef

deps:
	$(call install_missing,$(BUILD_PACKAGES) $(TEST_PACKAGES))

HF_ENDPOINT ?= https://huggingface.co
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_FOLDER := $(BUILD)/$(notdir $(DEMO_MODEL))
DEMO_FILES := config.json generation_config.json model.safetensors tokenizer.json tokenizer_config.json
DEMO_PROMPT := What is the capital of France, and what is it famous for?

$(DEMO_FOLDER)/%:
	$(call announce,DOWNLOAD)
	curl --fail --silent --show-error --location --retry 3 -o $@.partial $(HF_ENDPOINT)/$(DEMO_MODEL)/resolve/main/$*
	mv $@.partial $@

demo:
	$(call install_missing,$(BUILD_PACKAGES) ca-certificates curl)
	$(MAKE) all $(addprefix $(DEMO_FOLDER)/,$(DEMO_FILES))
	$(BUILD)/bin/qpack $(DEMO_FOLDER) $(BUILD)/smol.qm
	printf '\n> %s\n' '$(DEMO_PROMPT)'
	$(BUILD)/bin/qrun $(BUILD)/smol.qm --prompt '$(DEMO_PROMPT)' --max-new-tokens 120

clean:
	rm -rf $(BUILD)

include common/release.mk
include tests/tests.mk

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
