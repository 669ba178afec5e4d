# The CUDA back end, or its stub without nvcc. Included by the Makefile.

CUDA_OBJECTS := $(call objects,runtime/cuda/stub.c)
CUDA_LIBRARIES :=
