"""Runs the network of a qm_reader.Model in f64, as SPEC.md's "decoder" describes it."""

import json
import math

import numpy as np

ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def capped(x, cap):
    return cap * np.tanh(x / cap) if cap else x


def on_grid(x, largest):
    scale = np.maximum(largest / 127, 1e-5)
    return scale * np.rint(x / scale)


def rounded(x, inputs):
    """On [token, element], in a prompt."""
    largest = abs(x).max(-1, keepdims=True)
    if inputs in ("int8", "int8-prompt"):
        return on_grid(x, largest)
    if inputs == "int8-outliers":
        return np.where(abs(x) >= 6, x, on_grid(x, (abs(x) * (abs(x) < 6)).max(-1, keepdims=True)))
    if inputs == "int8-asymmetric":
        low, high = x.min(-1, keepdims=True, initial=0), x.max(-1, keepdims=True, initial=0)
        scale = np.maximum((high - low) / 255, 2.0**-23)
        zero = np.rint(-low / scale)
        return scale * (np.minimum(np.rint(x / scale) + zero, 255) - zero)
    if inputs == "float8":
        scale = np.maximum(largest / 448, 2.0**-23)
        step = scale * 2 ** (np.floor(np.log2(np.maximum(abs(x) / scale, 2.0**-6))) - 3)
        return step * np.rint(x / step)
    return x


class Network:
    def __init__(self, model):
        self.model, self.decoder = model, json.loads(model.sections["decoder"])

    def bias(self, module):
        return self.model.tensors[module["bias"]] if module.get("bias") else 0

    def norm(self, module, x):
        if not module:
            return x
        if self.decoder["norm"] == "layer":
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.decoder["norm_epsilon"])
        return x * (self.model.tensors[module["weight"]] + self.decoder["norm_adds_one"]) + self.bias(module)

    def stack(self, modules, x):
        first = self.model.index[modules[0]["weight"]]["matrix"]
        assert first["inputs"] == "float" or not first["rotated"], "rounding after a rotation is not implemented"
        x = rounded(x, first["inputs"])
        matrices = [self.model.slices[module["weight"]][module.get("slice", 0)] for module in modules]
        return np.hstack([x @ matrix.T + self.bias(module) for matrix, module in zip(matrices, modules, strict=True)])

    def stage(self, stage, x):
        return self.stack(stage["linear"], self.norm(stage.get("norm"), x)) if stage else x

    def rotate(self, heads, table):
        """On [head, position, element]."""
        if table is None:
            return heads
        rope = self.decoder["ropes"][1 if 0 < self.decoder["short_context"] < heads.shape[1] else table]
        angle = np.outer(np.arange(heads.shape[1]), rope["frequencies"])
        cos, sin = rope["gain"] * np.cos(angle), rope["gain"] * np.sin(angle)
        a, b, rest = np.split(heads, [angle.shape[1], 2 * angle.shape[1]], axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)

    def turn(self, layer, norm, heads):
        if self.decoder["head_norms_follow_rope"]:
            return self.norm(layer.get(norm), self.rotate(heads, layer.get("rope")))
        return self.rotate(self.norm(layer.get(norm), heads), layer.get("rope"))

    def attend(self, layer, qkv):
        decoder, heads, kv_heads = self.decoder, self.decoder["heads"], self.decoder["kv_heads"]
        by_head = qkv.reshape(len(qkv), -1, decoder["head_size"]).transpose(1, 0, 2)
        queries, keys, values = np.split(by_head, [heads, heads + kv_heads])
        queries, keys = self.turn(layer, "query_norm", queries), self.turn(layer, "key_norm", keys)
        head, whole = np.arange(heads), 2 ** int(math.log2(heads))
        kv_head = head // (heads // kv_heads)
        scores = capped(queries @ keys[kv_head].transpose(0, 2, 1) * decoder["attention_scale"], decoder["score_cap"])
        age = np.subtract.outer(np.arange(len(qkv)), np.arange(len(qkv)))
        slopes = decoder["alibi"] * 2 ** (-8 * np.where(head < whole, head + 1, head - whole + 0.5) / whole)
        is_seen = (age >= 0) & (age < layer.get("window", math.inf))
        return np.hstack(softmax(np.where(is_seen, scores - slopes[:, None, None] * age, -np.inf)) @ values[kv_head])

    def activate(self, y):
        activation = ACTIVATIONS[self.decoder["activation"]]
        return activation(np.hsplit(y, 2)[0]) * np.hsplit(y, 2)[1] if self.decoder["gated_mlp"] else activation(y)

    def mix(self, mixture, x):
        scores = self.stack(mixture["router"], x)
        is_chosen = np.argsort(np.argsort(-scores, kind="stable")) < mixture["chosen"]
        weights = is_chosen * softmax(np.where(is_chosen, scores, -np.inf) if mixture["renormalizes"] else scores)
        results = [self.stack(one["out"], self.activate(self.stack(one["in"], x))) for one in mixture["experts"]]
        return np.einsum("te,etw->tw", weights, results)

    def feed_forward(self, layer, x):
        first, second = layer["mlp_in"], layer["mlp_out"]
        dense = self.stage(second, self.activate(self.stage(first, x))) if first["linear"] else 0
        return dense + (self.mix(layer["mixture"], self.norm(first.get("norm"), x)) if "mixture" in layer else 0)

    def add(self, stage, x, result):
        return self.norm(stage.get("sum_norm"), x + self.norm(stage.get("output_norm"), result))

    def logits(self, tokens):
        decoder, slices = self.decoder, self.model.slices
        x = slices[decoder["token_embedding"]][0, tokens].astype(np.float64) * decoder["embedding_scale"]
        x = self.stage(decoder.get("embedding_projection"), x)
        if table := decoder.get("position_embedding"):
            x += slices[table][0, decoder["first_position_row"] + np.arange(len(tokens))]
        for layer in decoder["layers"]:
            attended = self.attend(layer, self.stage(layer["qkv"], x))
            x = self.add(layer["attention_out"], x, self.stage(layer["attention_out"], attended))
            x = self.add(layer["mlp_out"], x, self.feed_forward(layer, x))
        return capped(self.stage(decoder["head"], self.stage(decoder.get("head_projection"), x)), decoder["logit_cap"])
