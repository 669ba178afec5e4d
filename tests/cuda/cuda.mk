# The CUDA back end on the host stand-in, and the bundle for a real GPU (docs/cuda.md). Included by tests/tests.mk.

STANDIN := $(BUILD)/standin
STANDIN_HEADERS := tests/cuda/standin/include
TIDY_FLAGS_CUDA := -I$(STANDIN_HEADERS)

# The stand-in's folder comes first, so that its ptx.cuh hides the real one.
STANDIN_CXX = $(CXX) -std=c++23 -x c++ -iquote $(STANDIN_HEADERS) -I$(STANDIN_HEADERS) -I. -fopenmp-simd \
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
	$$(call announce,CC)
	$$(COMPILE) -I$(STANDIN_HEADERS) $(2) -c $$< -o $$@

$(STANDIN)/$(1)/%.o: %.cu
	$$(call announce,CC)
	$$(STANDIN_CXX) $(2) -c $$< -o $$@
endef
$(eval $(call standin_flavor,checked,-O1 -g1 $$(STANDIN_SANITIZERS)))
$(eval $(call standin_flavor,fast,-O2))

on_standin = $(patsubst %,$(STANDIN)/$(1)/%.o,$(basename $(CUDA_SOURCES))) $(STANDIN_MACHINE)

STANDIN_TESTS := $(patsubst %,$(BUILD)/%,$(basename $(wildcard tests/cuda/test_*.c tests/cuda/test_*.cu)))

$(STANDIN_TESTS): $(BUILD)/%: $(STANDIN)/checked/%.o $(call on_standin,checked) $(SUPPORT) $(QUANTIZE)
	@mkdir -p $(@D)
	$(STANDIN_LINK) $(STANDIN_SANITIZERS) -lcmocka -o $@

$(STANDIN)/bin/qrun: $(QRUN_OBJECTS) $(call on_standin,fast) $(RUNTIME)
	@mkdir -p $(@D)
	$(STANDIN_LINK) -o $@

.PHONY: test-cuda qrun-standin gpu-bundle

test-cuda: $(STANDIN_TESTS)
	tests/run.sh $^

qrun-standin: $(STANDIN)/bin/qrun

BUNDLE := $(BUILD)/gpu-bundle
BUNDLE_MAX_BYTES := 50000000
BUNDLE_SCRIPTS := tests/cuda/gpu_checks.py tests/cuda/torch_peers.py tests/pylib/checkpoints.py tests/pylib/programs.py
GPU_PROGRAMS := $(addprefix $(BUILD)/tests/gpu/,test_kernels test_models test_pick time_variants)
GLIBC_LIBRARIES := /(libc|libm|libmvec|libdl|librt|libpthread)\.so

$(BUILD)/obj/tests/cuda/%.o: EXTRA_FLAGS += $(CUDA_INCLUDES)

$(GPU_PROGRAMS): $(BUILD)/tests/gpu/%: $(BUILD)/obj/tests/cuda/%.o $(CUDA_OBJECTS) $(SUPPORT) $(QUANTIZE)
	@mkdir -p $(@D)
	$(LINK) $(filter %.o,$^) $(filter %.a,$^) $(LIBRARIES) -lcmocka $(CUDA_LIBRARIES) -o $@

gpu-bundle: $(if $(NVCC),$(PROGRAMS) $(GPU_PROGRAMS))
	$(if $(NVCC),,$(error gpu-bundle needs nvcc))
	rm -rf $(BUNDLE)
	mkdir -p $(BUNDLE)/bin $(BUNDLE)/lib
	install -s $^ $(BUNDLE)/bin
	ldd $^ | awk '$$2 == "=>" { print $$3 }' | sort -u | grep -Ev '$(GLIBC_LIBRARIES)' | xargs cp -L -t $(BUNDLE)/lib
	cp $(BUNDLE_SCRIPTS) $(BUNDLE)
	cp -r --parents tests/data/families tests/data/logits $(BUNDLE)
	(git describe --always --dirty 2>/dev/null || echo unknown) > $(BUNDLE)/COMMIT
	@bytes=$$(du -sb $(BUNDLE) | cut -f1); echo "$(BUNDLE) holds $$((bytes / 1000000)) MB."; \
		[ $$bytes -lt $(BUNDLE_MAX_BYTES) ] || { echo "That is too much to carry to a GPU host." >&2; exit 1; }

-include $(shell find $(STANDIN) -name '*.d' 2>/dev/null)
