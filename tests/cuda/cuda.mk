# The CUDA back end on the host stand-in, and the bundle for a real GPU (docs/cuda.md). Included by tests/tests.mk.

STANDIN := $(BUILD)/standin
STANDIN_HEADERS := tests/cuda/standin/include
TIDY_FLAGS_CUDA := -I$(STANDIN_HEADERS)

# The stand-in's folder comes first, so that its ptx.cuh hides the real one.
STANDIN_CXX = $(CXX) -std=c++17 -x c++ -iquote $(STANDIN_HEADERS) -I$(STANDIN_HEADERS) -I. -fopenmp-simd \
	-ffp-contract=off -fno-strict-aliasing -fno-math-errno -fno-trapping-math \
	$(filter-out -Wpedantic,$(WARNINGS)) -Wno-unknown-pragmas $(CPPFLAGS) -MMD -MP
STANDIN_LINK = $(LINK) $(filter %.o,$^) $(filter %.a,$^) $(LIBRARIES) -lstdc++
STANDIN_SANITIZERS ?= -fsanitize=address,alignment,shift,bounds,integer-divide-by-zero -fno-sanitize-recover=all

STANDIN_MACHINE := $(patsubst %.cpp,$(STANDIN)/obj/%.o,$(wildcard tests/cuda/standin/*.cpp))

$(STANDIN_MACHINE): $(STANDIN)/obj/%.o: %.cpp
	@mkdir -p $(@D)
	$(STANDIN_CXX) -O2 -g -c $< -o $@

# The back end is compiled twice for it: checked, for the tests, and fast, for real models.
define standin_flavor
$(STANDIN)/$(1)/%.o: %.c
	@mkdir -p $$(@D)
	$$(COMPILE) -I$(STANDIN_HEADERS) $(2) -c $$< -o $$@

$(STANDIN)/$(1)/%.o: %.cu
	@mkdir -p $$(@D)
	$$(STANDIN_CXX) $(2) -c $$< -o $$@
endef
$(eval $(call standin_flavor,checked,-O1 -g1 $$(STANDIN_SANITIZERS)))
$(eval $(call standin_flavor,fast,-O2))

on_standin = $(patsubst %,$(STANDIN)/$(1)/%.o,$(basename $(CUDA_SOURCES))) $(STANDIN_MACHINE)

STANDIN_TESTS := $(patsubst %,$(BUILD)/%,$(basename $(wildcard tests/cuda/test_*.c tests/cuda/test_*.cu)))
CUDA_TESTS += $(STANDIN_TESTS)

$(STANDIN_TESTS): $(BUILD)/%: $(STANDIN)/checked/%.o $(call on_standin,checked) $(SUPPORT) $(QUANTIZE)
	@mkdir -p $(@D)
	$(STANDIN_LINK) $(STANDIN_SANITIZERS) -lcmocka -o $@

$(STANDIN)/bin/qrun: $(call objects,runtime/cli/qrun_main.c) $(call on_standin,fast) $(RUNTIME)
	@mkdir -p $(@D)
	$(STANDIN_LINK) -o $@

.PHONY: test-cuda qrun-standin

test-cuda: $(STANDIN_TESTS)
	@for test in $^; do $$test || exit; done

qrun-standin: $(STANDIN)/bin/qrun

-include $(shell find $(STANDIN) -name '*.d' 2>/dev/null)
