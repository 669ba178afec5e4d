# The CUDA back end, or its stub without nvcc. Included by the Makefile.

CUDA_SOURCES := $(filter-out %/stub.c,$(wildcard runtime/cuda/*.c runtime/cuda/*.cu))

ifeq ($(NVCC),)
CUDA_OBJECTS := $(call objects,runtime/cuda/stub.c)
CUDA_LIBRARIES :=
else
CUDA_HOME ?= $(abspath $(dir $(realpath $(shell command -v $(NVCC))))..)
cuda_folders = $(wildcard $(addprefix $(CUDA_HOME)/,$(1) $(addprefix targets/*/,$(1))))

CUDA_OBJECTS := $(call objects,$(CUDA_SOURCES))
CUDA_INCLUDES := $(addprefix -isystem ,$(call cuda_folders,include))
CUDA_LIBRARIES := $(addprefix -L,$(call cuda_folders,lib64 lib)) -lcudart_static -ldl -lrt -lpthread

# Machine code for Ampere, Ada and Hopper, and PTX for whatever comes later.
CUDA_TARGETS ?= -gencode 'arch=compute_80,code=[sm_80,sm_86,sm_89]' -gencode 'arch=compute_90,code=[sm_90,compute_90]'
NVCCFLAGS ?= -O2 -Xfatbin -compress-all

# With neither exceptions nor guarded statics, the objects link without the C++ library.
# C++20 is the newest standard that nvcc 13 takes.
NVCC_LANGUAGE := -std=c++20 -I. -Xcompiler -fno-exceptions,-fno-threadsafe-statics
NVCC_WARNINGS := -Xcompiler -Wall,-Wextra $(if $(WERROR),-Werror all-warnings)

$(CUDA_OBJECTS): EXTRA_FLAGS += $(CUDA_INCLUDES)

$(BUILD)/obj/%.o: %.cu
	$(call announce,NVCC)
	$(NVCC) $(NVCC_LANGUAGE) $(NVCC_WARNINGS) $(CUDA_TARGETS) $(NVCCFLAGS) -MMD -MP -c $< -o $@
endif
