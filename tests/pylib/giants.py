"""The configs and tensor shapes of two large multimodal models, with a vision tower to stand for their other parts."""

from checkpoints import llama_config, mlp_shapes


def named(prefix, modules):
    return {f"{prefix}{name}.weight": shape for name, shape in modules.items()}


def vision_tower(prefix, layers=27, width=1152, inner=4304):
    layer = {f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (width,), "layer_norm2": (width,), "mlp.fc1": (inner, width), "mlp.fc2": (width, inner)}
    shapes = named(f"{prefix}embeddings.", {"patch_embedding": (width, 3, 14, 14), "position_embedding": (4900, width)})
    for index in range(layers):
        shapes |= named(f"{prefix}encoder.layers.{index}.", layer)
    return shapes


def aria(layers=28):
    width, inner, experts, vocabulary = 2560, 1664, 64, 100352
    text = llama_config(width, inner, layers, 20, 20, vocabulary, False, 65536, 5e6)
    text |= {"model_type": "aria_text", "moe_num_experts": experts, "moe_topk": 6, "moe_num_shared_experts": 2}
    layer = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,), "mlp.router": (experts, width)}
    layer |= {"mlp.experts.fc1": (experts, width, 2 * inner), "mlp.experts.fc2": (experts, inner, width)}
    layer |= mlp_shapes("mlp.shared_experts", width, 2 * inner)
    ends = {"model.embed_tokens": (vocabulary, width), "model.norm": (width,), "lm_head": (vocabulary, width)}
    shapes = named("language_model.", ends) | vision_tower("vision_tower.")
    for index in range(layers):
        shapes |= named(f"language_model.model.layers.{index}.", layer)
    return {"model_type": "aria", "text_config": text}, shapes


def hunyuan_image(layers=32):
    width, inner, experts, vocabulary = 4096, 3072, 64, 133120
    config = llama_config(width, inner, layers, 32, 8, vocabulary, False, 22800, 1e4)
    config |= {"model_type": "hunyuan_image_3_moe", "attention_head_dim": 128, "rope_scaling": {"type": "custom"}}
    config |= {"num_experts": experts, "moe_topk": [8] * layers, "use_qk_norm": True, "use_mixed_mlp_moe": True}
    layer = {"self_attn.qkv_proj": (6144, width), "self_attn.o_proj": (width, width), "mlp.gate.wg": (experts, width)}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    layer |= {"self_attn.query_layernorm": (128,), "self_attn.key_layernorm": (128,)}
    for mlp in ["shared_mlp", *(f"experts.{index}" for index in range(experts))]:
        layer |= {f"mlp.{mlp}.gate_and_up_proj": (2 * inner, width), f"mlp.{mlp}.down_proj": (width, inner)}
    shapes = named("", {"model.wte": (vocabulary, width), "model.ln_f": (width,), "lm_head": (vocabulary, width)})
    shapes |= named("vae.decoder.", {"up.0.upsample.conv": (8192, 1024, 3, 3, 3)}) | vision_tower("vision_model.")
    for index in range(layers):
        shapes |= named(f"model.layers.{index}.", layer)
    return config, shapes


GIANTS = {"Aria": aria, "HunyuanImage-3": hunyuan_image}
