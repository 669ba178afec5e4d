"""Has the original libraries quantize a model and save it.

Each writer takes a transformers model, which it may change, and a folder. It returns what the library itself decodes
each quantized weight to, by name, as [outputs, inputs] in float32.
"""

import json

import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D


def linear_weights(model):
    """Of the layers, as [outputs, inputs]."""
    return {
        name: (module.weight.T if isinstance(module, Conv1D) else module.weight).detach().contiguous()
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and name != "lm_head"
    }


def as_linear(weight):
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    linear.weight.data = weight
    return linear


def save_config(model, folder, quantization):
    folder.mkdir(exist_ok=True)
    config = json.loads(model.config.to_json_string()) | ({"quantization_config": quantization} if quantization else {})
    (folder / "config.json").write_text(json.dumps(config))


def save_state(folder, state, pickled=False, metadata=None):
    if pickled:
        torch.save(state, folder / "pytorch_model.bin")
    else:
        tensors = {name: tensor.detach().contiguous().clone() for name, tensor in state.items()}
        save_file(tensors, folder / "model.safetensors", metadata)


def replace_layers(model, folder, quantization, quantize_layer, pickled=False):
    """`quantize_layer` gives a weight's tensors, by what follows the module's name, and its decoded values."""
    state, decoded = model.state_dict(), {}
    for name, weight in linear_weights(model).items():
        del state[f"{name}.weight"]
        parts, decoded[f"{name}.weight"] = quantize_layer(weight)
        state |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    save_config(model, folder, quantization)
    save_state(folder, state, pickled)
    return decoded


def min_max_grid(weight, bits, group):
    """Scales and zero points of [rows, groups]. The packers leave choosing them to their caller."""
    groups = weight.float().split(group, dim=1)
    low = torch.stack([part.amin(1) for part in groups], 1).clamp(max=0)
    high = torch.stack([part.amax(1) for part in groups], 1).clamp(min=0)
    scales = ((high - low) / (2**bits - 1)).half().float()
    return scales, (-low / scales).round().clamp(0, 2**bits - 1)


def gptq(model, folder, bits=4, group=64, act_order=False, layout="gptq"):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    settings = {"bits": bits, "group_size": group, "sym": False, "desc_act": act_order}

    def quantize_layer(weight):
        rows, columns = weight.shape
        width = group if group > 0 else columns
        order = torch.randperm(columns, generator=torch.manual_seed(columns)) if act_order else torch.arange(columns)
        weight = weight.float()
        weight[1] = weight[1].abs()  # a zero point of 0, which the first layout has trouble with
        layer = TorchLinear(**settings, in_features=columns, out_features=rows)
        scales, zeros = min_max_grid(weight[:, order], bits, width)
        layer.pack_original(as_linear(weight), scales, zeros, (order.argsort() // width).int())
        half_scales, layer.scales = layer.scales, layer.scales.float()
        decoded = layer.dequantize_weight().T
        if layout == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(**settings))
        return {"qweight": layer.qweight, "qzeros": layer.qzeros, "scales": half_scales, "g_idx": layer.g_idx}, decoded

    return replace_layers(
        model, folder, settings | {"quant_method": "gptq", "checkpoint_format": layout}, quantize_layer
    )


def awq(model, folder, group=64):
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    def quantize_layer(weight):
        scales, zeros = min_max_grid(weight, 4, group)
        low, high = ((edge * scales).repeat_interleave(group, 1) for edge in (-zeros, 15 - zeros))
        clipped = as_linear(weight.float().clamp(low, high))
        layer = WQLinear_GEMM.from_linear(clipped, 4, group, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group).T

    return replace_layers(model, folder, AwqConfig(q_group_size=group).to_transformers_dict(), quantize_layer)


def bitsandbytes(model, folder, **options):
    """Through transformers, which quantizes as it loads."""
    from bitsandbytes import functional
    from transformers import BitsAndBytesConfig

    model.save_pretrained(folder / "floats")
    config = BitsAndBytesConfig(**options)
    model = type(model).from_pretrained(folder / "floats", quantization_config=config, device_map="cpu")
    model.save_pretrained(folder)
    decoded = {}
    for name, weight in model.named_parameters():
        if state := getattr(weight, "quant_state", None):
            state.dtype = torch.float32
            decoded[name] = functional.dequantize_4bit(weight.data, state)
        elif weight.dtype == torch.int8:
            decoded[name] = functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    return decoded


def baichuan_4bit(model, folder):
    """The state in the list that bitsandbytes 0.41.1 made of it, under the keys that Baichuan 2's loader reads."""
    from bitsandbytes import functional

    def quantize_layer(weight):
        codes, state = functional.quantize_4bit(weight, blocksize=64, compress_statistics=True, quant_type="nf4")
        second = [state.state2.absmax, state.state2.code, 256, False, torch.float32, None, None]
        listed = [state.absmax, weight.shape, weight.dtype, 64, [state.offset, second], "nf4", state.code]
        state.dtype = torch.float32
        return {"weight.data": codes, "weight.quant_state": listed}, functional.dequantize_4bit(codes, state)

    return replace_layers(model, folder, {"load_in_4bit": True}, quantize_layer, pickled=True)


def block_extremes(weight, scales, args):
    rows, columns = args.block_structure or (
        -(-weight.shape[i] // scales.reshape(len(scales), -1).shape[i]) for i in (0, 1)
    )
    pool = torch.nn.MaxPool2d((rows, columns), ceil_mode=True)
    return (sign * pool(sign * weight[None])[0].reshape(scales.shape) for sign in (-1, 1))


def compressed_tensors(model, folder, groups):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    schemes = {f"group_{i}": {"targets": ["Linear"]} | group for i, group in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, ignore=["lm_head"]))
    layers = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for layer in layers.values():
        args = layer.quantization_scheme.weights
        scales, zeros = calculate_qparams(*block_extremes(layer.weight.data, layer.weight_scale, args), args)
        layer.weight_scale.data.copy_(scales)
        layer.weight_zero_point.data.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_config(model, folder, None)
    save_state(folder, model.state_dict())
    compressor.update_config(folder)
    for layer in layers.values():
        layer.weight_scale.data = layer.weight_scale.data.float()
    compressor.decompress_model(model)
    return {f"{name}.weight": layer.weight.data for name, layer in layers.items()}


def quanto(model, folder, weights, exclude="lm_head"):
    from optimum.quanto import freeze, quantization_map, quantize

    quantize(model, weights=weights, exclude=exclude)
    freeze(model)
    modules = quantization_map(model)
    save_config(model, folder, None)
    save_state(folder, model.state_dict())
    (folder / "quantization_map.json").write_text(json.dumps(modules))
    decoded = {}
    for name in modules:
        weight = model.get_submodule(name).weight
        if hasattr(weight, "_scale_shift"):  # held in a kernel's layout, and saved in the plain one
            weight = weight.weight_qbits_tensor()
        weight._scale = weight._scale.float()
        if hasattr(weight, "_shift"):
            weight._shift = weight._shift.float()
        decoded[f"{name}.weight"] = weight.dequantize()
    return decoded


def fp8(model, folder, block=(64, 64), **options):
    """With the conversions that transformers applies as it loads."""
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, **options)
    quantizer = SimpleNamespace(quantization_config=config)

    def quantize_layer(weight):
        parts = Fp8Quantize(quantizer).convert({"layer.weight": weight})
        decoded = Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32)
        return {name.removeprefix("layer."): part for name, part in parts.items()}, decoded

    return replace_layers(model, folder, config.to_dict(), quantize_layer)


def save_torchao(model, folder, state, pickled):
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    save_config(model, folder, {"quant_method": "torchao"})
    tensors, metadata = (state, None) if pickled else flatten_tensor_state_dict(state)
    save_state(folder, tensors, pickled, metadata)


def torchao(model, folder, config, pickled=False):
    from torchao.quantization import quantize_

    quantize_(model, config)
    state = model.state_dict()
    save_torchao(model, folder, state, pickled)
    quantized = {name: tensor for name, tensor in state.items() if type(tensor) is not torch.Tensor}
    return {name: tensor.dequantize().float() for name, tensor in quantized.items()}


def tinygemm_tiles(codes, inner_tiles=8):
    """What PyTorch's _convert_weight_to_int4pack gives on an NVIDIA GPU, worked out from its kernel."""
    rows, columns = codes.shape
    # A lane has row lane // 4, and of 32 columns the four pairs that start at 2 * (lane % 4) + 8 * i.
    fields = codes.reshape(rows // 8, 8, columns // (16 * inner_tiles), inner_tiles // 2, 4, 4, 2).permute(
        0, 2, 1, 5, 3, 6, 4
    )
    words = (fields.flatten(-2).long() << 4 * torch.arange(8)).sum(-1)
    return words.flatten(2, 3).to(torch.int32)


def torchao_int4(model, folder, tiled, pickled=False, group=64):
    """torchao packs these only with a GPU or with mslk, so its own codes and scales are packed here."""
    from torchao.quantization import Int4Tensor, Int4TilePackedTo4dTensor, utils

    state, decoded = model.state_dict(), {}
    for name, weight in linear_weights(model).items():
        columns = weight.shape[1]
        padded = torch.nn.functional.pad(weight, (0, -columns % 1024 if tiled else 0))
        scales, zeros = utils.get_groupwise_affine_qparams(padded, 4, group, torch.bfloat16)
        codes = utils._quantize_affine_tinygemm(padded, (1, group), scales, zeros, torch.int32, 0, 15)
        values = utils._dequantize_affine_tinygemm(codes, (1, group), scales.float(), zeros.float(), torch.int32, 0, 15)
        decoded[f"{name}.weight"] = values[:, :columns]
        if tiled:
            both = utils.pack_tinygemm_scales_and_zeros(scales, zeros)
            state[f"{name}.weight"] = Int4TilePackedTo4dTensor(tinygemm_tiles(codes), both, [1, group], weight.shape)
        else:
            signed = (codes - 8).to(torch.int8)
            pairs = signed[:, ::2] & 15 | signed[:, 1::2] << 4
            state[f"{name}.weight"] = Int4Tensor(
                pairs, scales.T.contiguous(), zeros.T.contiguous(), [1, group], weight.shape
            )
    save_torchao(model, folder, state, pickled)
    return decoded
