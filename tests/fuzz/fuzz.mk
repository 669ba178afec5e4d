# The fuzzers (docs/development.md). Included by tests/tests.mk.

FUZZ := $(BUILD)/fuzz
FUZZ_SECONDS ?= 600
FUZZ_TARGETS ?= $(shell sed -n 's/^ *{"\(.*\)", fuzz_.*/\1/p' tests/fuzz/targets.c)
FUZZ_OBJECTS := $(call objects,$(call sources,tests/fuzz))

$(BUILD)/tests/unit/test_findings: $(FUZZ_OBJECTS)

$(BUILD)/fuzzer: $(call objects,tests/fuzz/fuzzer_main.c) $(FUZZ_OBJECTS) $(SUPPORT) $(QUANTIZE)
	$(call announce,LINK)
	$(LINK) -fsanitize=fuzzer $^ $(LIBRARIES) -lcmocka -o $@

.PHONY: fuzz fuzz-build

# libFuzzer comes with clang alone, so this one build is not GCC's.
fuzz-build:
	$(call install_missing,$(BUILD_PACKAGES) $(TEST_PACKAGES) clang-22 libclang-rt-22-dev libomp-22-dev)
	$(MAKE) $(FUZZ)/fuzzer $(FUZZ)/tests/tools/write_fuzz_seeds BUILD=$(FUZZ) CC=clang-22 GCC_FITS=yes \
	    CFLAGS='$(SANITIZED_CFLAGS) -fsanitize=fuzzer-no-link,float-cast-overflow'
	$(FUZZ)/tests/tools/write_fuzz_seeds $(FUZZ)/corpus

fuzz: $(FUZZ_TARGETS:%=fuzz/%)

fuzz/%: fuzz-build
	tests/fuzz/run.sh $(FUZZ) $* $(FUZZ_SECONDS)
