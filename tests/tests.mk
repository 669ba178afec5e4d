# Tests, checks and benchmarks. Included by the Makefile.

SUPPORT := $(BUILD)/lib/support.a
UNIT_TESTS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/unit/test_*.c))

$(SUPPORT): $(call objects,$(call sources,tests/support))

$(UNIT_TESTS): $(BUILD)/tests/%: $(BUILD)/obj/tests/%.o $(SUPPORT) $(QUANTIZE)
	@mkdir -p $(@D)
	$(LINK) $(filter %.o,$^) $(filter %.a,$^) $(LIBRARIES) -lcmocka -o $@

TOOLS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/tools/*.c))

$(TOOLS): $(BUILD)/tests/%: $(BUILD)/obj/tests/%.o $(SUPPORT) $(QUANTIZE)
	@mkdir -p $(@D)
	$(LINK) $^ $(LIBRARIES) -lcmocka -o $@

# Emulated vectors are too wide to inline and unroll in reasonable time.
$(BUILD)/tests/unit/test_cpu: $(BUILD)/obj/tests/kernels_emulated.o
$(BUILD)/obj/tests/kernels_emulated.o: runtime/cpu/kernels_tmpl.c
	@mkdir -p $(@D)
	$(COMPILE) -O1 -g0 -Wno-psabi -DSIMD_HEADER='"runtime/cpu/simd_avx512.h"' \
	    -DAVX512_INTRINSICS='"tests/support/emulated_avx512.h"' -DALWAYS_INLINE='static inline' -DUNROLLED= -c $< -o $@

# Adds the CUDA kernels' tests on the host stand-in to CUDA_TESTS, and the target gpu-bundle.
-include tests/cuda/cuda.mk
