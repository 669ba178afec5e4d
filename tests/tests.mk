# Tests, checks and benchmarks. Included by the Makefile.

SUPPORT := $(BUILD)/lib/support.a
UNIT_TESTS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/unit/test_*.c))

$(SUPPORT): $(call objects,$(call sources,tests/support))

$(UNIT_TESTS): $(BUILD)/tests/%: $(BUILD)/obj/tests/%.o $(SUPPORT) $(QUANTIZE)
	@mkdir -p $(@D)
	$(LINK) $(filter %.o,$^) $(filter %.a,$^) $(LIBRARIES) -lcmocka -o $@

# Adds the CUDA kernels' tests on the host stand-in to CUDA_TESTS, and the target gpu-bundle.
-include tests/cuda/cuda.mk
