/* The globals that a pickle of weights may name, and the element types among them. */
#pragma once

#include "common/error.h"
#include "format/dtype.h"

#define TORCH_TENSOR_V1 "torch._utils._rebuild_tensor"
#define TORCH_TENSOR_V2 "torch._utils._rebuild_tensor_v2"
#define TORCH_TENSOR_V3 "torch._utils._rebuild_tensor_v3"
#define TORCH_PARAMETER "torch._utils._rebuild_parameter"
#define TORCH_PARAMETER_WITH_STATE "torch._utils._rebuild_parameter_with_state"
#define TORCH_SUBCLASS "torch._utils._rebuild_wrapper_subclass"
#define TORCH_FROM_TYPE "torch._tensor._rebuild_from_type_v2"

/* A pickle_filter. */
bool torch_admit_global(const char *global, qerror *err);

/* The elements of a storage class or a dtype, such as torch.HalfStorage or torch.float16; NULL for any other global. */
const dtype *torch_element_type(const char *global);
