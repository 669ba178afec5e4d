#include "quantize/torch_names.h"

#include "common/memory.h"
#include "common/text.h"

#include <fnmatch.h>
#include <string.h>

static bool is_among(const char *name, const char *const *names, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (names[i] && strcmp(names[i], name) == 0) return true;
    return false;
}

const dtype *torch_element_type(const char *global) {
    static const struct {
        const char *type, *globals[3];
    } types[] = {
        {"F32", {"torch.float32", "torch.FloatStorage"}},
        {"F16", {"torch.float16", "torch.HalfStorage"}},
        {"BF16", {"torch.bfloat16", "torch.BFloat16Storage"}},
        {"F64", {"torch.float64", "torch.DoubleStorage"}},
        {"C64", {"torch.complex64", "torch.ComplexFloatStorage"}},
        {"BOOL", {"torch.bool", "torch.BoolStorage"}},
        {"I8", {"torch.int8", "torch.CharStorage"}},
        {"I16", {"torch.int16", "torch.ShortStorage"}},
        {"I32", {"torch.int32", "torch.IntStorage"}},
        {"I64", {"torch.int64", "torch.LongStorage"}},
        {"U8", {"torch.uint8", "torch.ByteStorage", "torch.storage.UntypedStorage"}},
        {"U16", {"torch.uint16"}},
        {"U32", {"torch.uint32"}},
        {"U64", {"torch.uint64"}},
        {"F8_E4M3", {"torch.float8_e4m3fn"}},
        {"F8_E5M2", {"torch.float8_e5m2"}},
        {"F8_E8M0", {"torch.float8_e8m0fnu"}},
    };
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (is_among(global, types[i].globals, COUNT_OF(types[i].globals))) return dtype_named(types[i].type);
    return NULL;
}

bool torch_admit_global(const char *global, qerror *err) {
    static const char *const admitted[] = {
        TORCH_TENSOR_V1,
        TORCH_TENSOR_V2,
        TORCH_TENSOR_V3,
        TORCH_PARAMETER,
        TORCH_PARAMETER_WITH_STATE,
        TORCH_FROM_TYPE,
        "torch.Tensor",
        /* What torchao's subclasses are made with. */
        TORCH_SUBCLASS,
        "torch.serialization._get_layout",
        /* Plain data, which is often saved beside the weights. */
        "collections.OrderedDict",
        "collections.Counter",
        "torch.Size",
        "torch.device",
        "_codecs.encode",
    };
    static const char *const builtins[] = {"set",       "frozenset", "bytes",
                                           "bytearray", "complex",   "getattr" /* for an enum */};
    static const char *const quantizers[] = {"bitsandbytes.", "optimum.quanto.", "torch._utils._rebuild_q"};

    bool is_builtin = text_starts_with(global, "builtins.") || text_starts_with(global, "__builtin__.");
    bool is_narrow_integer = fnmatch("torch.int[1-7]", global, 0) == 0;
    if (torch_element_type(global) || is_narrow_integer || text_starts_with(global, "torchao.") ||
        is_among(global, admitted, COUNT_OF(admitted)) ||
        (is_builtin && is_among(strchr(global, '.') + 1, builtins, COUNT_OF(builtins))))
        return true;
    for (size_t i = 0; i < COUNT_OF(quantizers); i++)
        if (text_starts_with(global, quantizers[i]))
            return fail(
                err,
                "the pickle has quantized tensors as objects (%s), which qpack does not read; save the model as "
                "safetensors",
                global);
    return fail(err,
                "the pickle asks for %s, and qpack reads plain tensors alone; if you trust the file, load it in "
                "PyTorch and save only its state dict",
                global);
}
