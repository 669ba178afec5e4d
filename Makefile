# qpack, qrun and qinfo. README.md lists the targets.

BUILD  ?= build
PREFIX ?= /usr/local
CFLAGS ?= -O2 -g
NVCC   ?= $(shell command -v nvcc)
JOBS   ?= $(shell nproc)
MAKEFLAGS += -j$(JOBS) --no-print-directory

WARNINGS := -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wformat=2 -Wundef -Wvla -Wcast-qual $(if $(WERROR),-Werror)
C_WARNINGS := $(WARNINGS) -Wstrict-prototypes -Wmissing-prototypes
# Without contraction, packing and decoding round alike on every machine. The kernels turn it back on.
LANGUAGE := -std=c11 -D_GNU_SOURCE -I. -fopenmp -ffp-contract=off -fno-math-errno -fno-trapping-math
COMPILE = $(CC) $(LANGUAGE) $(C_WARNINGS) $(CPPFLAGS) $(CFLAGS) $(EXTRA_FLAGS) -MMD -MP
LIBRARIES := -Wl,--as-needed -lcjson -lzstd -lxxhash -lpcre2-8 -lutf8proc -ledit -lm
LINK = $(CC) -fopenmp $(CFLAGS) $(LDFLAGS)

objects = $(patsubst %,$(BUILD)/obj/%.o,$(basename $(1)))
sources = $(filter-out %_main.c %_tmpl.c,$(wildcard $(addsuffix /*.c,$(1))))

.PHONY: all deps install clean
.SECONDARY:
.DELETE_ON_ERROR:

PROGRAMS := $(addprefix $(BUILD)/bin/,qpack qrun qinfo)

all: $(PROGRAMS)
	@echo "Built $(BUILD)/bin/{qpack,qrun,qinfo} $(if $(NVCC),with the CUDA back end,for the CPU only: nvcc was not found)."

# The CPU kernels are one source, compiled once for each instruction set.
ISAS := portable $(if $(filter x86_64%,$(shell $(CC) -dumpmachine)),avx2 avx512)
ISA_FLAGS_avx2   := -mavx2 -mfma -mf16c
ISA_FLAGS_avx512 := $(ISA_FLAGS_avx2) -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni
KERNEL_FLAGS := -ffp-contract=fast
KERNEL_OBJECTS := $(ISAS:%=$(BUILD)/obj/runtime/cpu/kernels_%.o)

$(KERNEL_OBJECTS): $(BUILD)/obj/runtime/cpu/kernels_%.o: runtime/cpu/kernels_tmpl.c
	@mkdir -p $(@D)
	$(COMPILE) $(KERNEL_FLAGS) $(ISA_FLAGS_$*) -DSIMD_HEADER='"runtime/cpu/simd_$*.h"' -c $< -o $@

$(BUILD)/obj/%.o: %.c
	@mkdir -p $(@D)
	$(COMPILE) -c $< -o $@

# Defines CUDA_OBJECTS and CUDA_LIBRARIES: the back end, or its stub without nvcc.
-include runtime/cuda/cuda.mk

# One archive a layer. Each list below holds a layer and those under it, in link order.
COMMON   := $(BUILD)/lib/common.a
FORMAT   := $(BUILD)/lib/format.a $(COMMON)
RUNTIME  := $(BUILD)/lib/runtime.a $(FORMAT)
QUANTIZE := $(BUILD)/lib/quantize.a $(RUNTIME)

$(BUILD)/lib/common.a: $(call objects,$(call sources,common))
$(BUILD)/lib/format.a: $(call objects,$(call sources,format))
$(BUILD)/lib/runtime.a: $(call objects,$(call sources,runtime runtime/cli runtime/cpu runtime/template runtime/tokenizer))
$(BUILD)/lib/runtime.a: $(KERNEL_OBJECTS)
$(BUILD)/lib/quantize.a: $(call objects,$(call sources,quantize))

$(BUILD)/lib/%.a:
	@mkdir -p $(@D)
	@rm -f $@
	$(AR) rcs $@ $^

$(BUILD)/bin/qpack: $(call objects,quantize/qpack_main.c) $(QUANTIZE)
$(BUILD)/bin/qinfo: $(call objects,format/qinfo_main.c) $(FORMAT)
$(BUILD)/bin/qrun: $(call objects,runtime/cli/qrun_main.c) $(CUDA_OBJECTS) $(RUNTIME)
$(BUILD)/bin/qrun: LIBRARIES += $(CUDA_LIBRARIES)

$(PROGRAMS):
	@mkdir -p $(@D)
	$(LINK) $(filter %.o %.a,$^) $(LIBRARIES) -o $@

install: $(PROGRAMS)
	install -D -t "$(DESTDIR)$(PREFIX)/bin" $^

clean:
	rm -rf $(BUILD)

include tests/tests.mk

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
