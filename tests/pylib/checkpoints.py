"""Random checkpoints in the shapes of real models, for timing."""

import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

POOL_WEIGHTS = (1 << 24) + 43  # no row length divides it, so rows do not repeat in step


def llama_config(width, mlp, layers, heads, kv_heads, vocabulary, tied, context, theta):
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
        "max_position_embeddings": context,
        "rope_theta": theta,
        "rms_norm_eps": 1e-5,
        "torch_dtype": "bfloat16",
    }


SHAPES = {
    "SmolLM2-135M": llama_config(576, 1536, 30, 9, 3, 49152, True, 8192, 1e5),
    "Llama-3.2-1B": llama_config(2048, 8192, 16, 32, 8, 128256, True, 131072, 5e5),
    "Sheared-LLaMA-1.3B": llama_config(2048, 5504, 24, 16, 16, 32000, False, 8192, 1e4),
    "Llama-2-7B": llama_config(4096, 11008, 32, 32, 32, 32000, False, 4096, 1e4),
    "Llama-3.1-8B": llama_config(4096, 14336, 32, 32, 8, 128256, False, 131072, 5e5),
    # An eighth of the layers and of the vocabulary, so that a token's bytes keep their proportions.
    "Qwen3-30B-A3B/8": llama_config(2048, 6144, 6, 32, 4, 18992, False, 40960, 1e6)
    | {"model_type": "qwen3_moe", "head_dim": 128, "norm_topk_prob": True}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}


def mlp_shapes(name, width, inner):
    return {f"{name}.gate_proj": (inner, width), f"{name}.up_proj": (inner, width), f"{name}.down_proj": (width, inner)}


def layer_shapes(config):
    width, heads = config["hidden_size"], config["num_attention_heads"]
    head = config.get("head_dim", width // heads)
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (heads * head, width),
        "self_attn.k_proj": (config["num_key_value_heads"] * head, width),
        "self_attn.v_proj": (config["num_key_value_heads"] * head, width),
        "self_attn.o_proj": (width, heads * head),
        "post_attention_layernorm": (width,),
    }
    if "num_experts" not in config:
        return layer | mlp_shapes("mlp", width, config["intermediate_size"])
    layer |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,), "mlp.gate": (config["num_experts"], width)}
    for expert in range(config["num_experts"]):
        layer |= mlp_shapes(f"mlp.experts.{expert}", width, config["moe_intermediate_size"])
    return layer


def tensor_shapes(config):
    """Of a Llama, or of a Qwen3 with experts."""
    width, layer = config["hidden_size"], layer_shapes(config)
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    shapes["model.norm.weight"] = (width,)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    return shapes


def random_runs(shapes):
    """Yields each name with bf16 bits to repeat. Drawing billions of numbers is slow, so they are cut from one pool."""
    random = np.random.default_rng(0)
    size = min(POOL_WEIGHTS, max(map(math.prod, shapes.values())) + 43)
    pool = ((0.02 * random.standard_normal(size, np.float32)).view(np.uint32) >> 16).astype(np.uint16)
    twice = np.tile(pool, 2)
    for name, shape in shapes.items():
        if len(shape) == 1:
            yield name, np.full(shape, 0x3F80, np.uint16)  # ones
        else:
            start = random.integers(size)
            yield name, twice[start : start + min(size, math.prod(shape))]


def random_tensors(shapes):
    return ((name, np.resize(run, shapes[name])) for name, run in random_runs(shapes))


def write_header(folder, config, shapes):
    """A checkpoint whose weights are all zeros, and take no room on the disk. Returns where they start."""
    folder.mkdir(parents=True, exist_ok=True)
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with open(folder / "model.safetensors", "wb") as out:
        out.write(len(header).to_bytes(8, "little") + header)
        out.truncate(8 + len(header) + end)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return 8 + len(header)


def write_random_checkpoint(folder, config, shapes=None):
    folder, shapes = Path(folder), shapes or tensor_shapes(config)
    start, pieces = write_header(folder, config, shapes), []
    for name, run in random_runs(shapes):
        count = math.prod(shapes[name])
        pieces += [(start + 2 * done, run[: count - done]) for done in range(0, count, run.size)]
        start += 2 * count
    weights = np.memmap(folder / "model.safetensors", mode="r+")  # write() would take the file's lock

    def write(piece):
        at, bits = piece
        weights[at : at + bits.nbytes] = bits.view(np.uint8)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(write, pieces))
    return folder
