"""Random Llama checkpoints in the shapes of real models, for timing."""

import json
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
}


def tensor_shapes(config):
    width, mlp = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (mlp, width),
        "mlp.up_proj": (mlp, width),
        "mlp.down_proj": (width, mlp),
    }
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    shapes["model.norm.weight"] = (width,)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    return shapes


def random_tensors(config):
    """Yields each name with its bf16 bits. Drawing billions of numbers is slow, so matrices are cut from one pool."""
    random = np.random.default_rng(0)
    size = min(POOL_WEIGHTS, config["vocab_size"] * config["hidden_size"] + 43)
    pool = ((0.02 * random.standard_normal(size, np.float32)).view(np.uint32) >> 16).astype(np.uint16)
    for name, shape in tensor_shapes(config).items():
        if len(shape) == 1:
            yield name, np.full(shape, 0x3F80, np.uint16)  # ones
        else:
            yield name, np.resize(np.roll(pool, random.integers(size)), shape)


def write_random_checkpoint(folder, config):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    entries, end = {}, 0
    for name, shape in tensor_shapes(config).items():
        start, end = end, end + 2 * int(np.prod(shape))
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with open(folder / "model.safetensors", "wb") as out:
        out.write(len(header).to_bytes(8, "little") + header)
        for _, bits in random_tensors(config):
            bits.tofile(out)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder
