"""What the back end is timed beside: a copy in device memory, and PyTorch decoding a Llama shape with random weights.

On a GPU each step is replayed as a CUDA graph. The CPU serves only to try this code out.
"""

import statistics
import time

import torch
from torch.nn import functional

GROUP = 128
CONTEXT = 256


def seconds_per_call(step, device, calls):
    for _ in range(3):  # compiles, and lets libraries allocate what they may not during a capture
        step()
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        step = graph.replay

    def sample():
        start = time.perf_counter()
        for _ in range(calls):
            step()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    return statistics.median(sample() for _ in range(5))


def copy_gb_s(device):
    """Bytes read plus bytes written, over far more memory than any cache holds."""
    source = torch.ones(1 << 30 if device == "cuda" else 1 << 27, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    return 2 * source.numel() / seconds_per_call(lambda: target.copy_(source), device, calls=10) / 1e9


class Bf16Linear(torch.nn.Module):
    def __init__(self, rows, columns, device):
        super().__init__()
        self.columns = columns
        self.register_buffer("weight", torch.randn(rows, columns, dtype=torch.bfloat16, device=device) / columns**0.5)

    def forward(self, x):
        return functional.linear(x, self.weight)


class Int4Linear(torch.nn.Module):
    """The tinygemm kernel, which torchao's int4wo runs on."""

    def __init__(self, rows, columns, device):
        super().__init__()
        self.columns = columns
        if device == "cpu":
            packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (rows, columns), dtype=torch.int32), 1)
        else:
            code_pairs = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device=device)
            packed = torch._convert_weight_to_int4pack(code_pairs, 8)
        scales_and_zeros = torch.zeros(columns // GROUP, rows, 2, dtype=torch.bfloat16, device=device)
        scales_and_zeros[..., 0] = 0.2 / columns**0.5
        self.register_buffer("packed", packed)
        self.register_buffer("scales_and_zeros", scales_and_zeros)

    def forward(self, x):
        multiply = torch._weight_int4pack_mm_for_cpu if x.is_cpu else torch._weight_int4pack_mm
        return multiply(x, self.packed, GROUP, self.scales_and_zeros)


LINEARS = {"bf16": Bf16Linear, "int4": Int4Linear}


def normed(x):
    return functional.rms_norm(x, x.shape[-1:], eps=1e-5)


class Layer(torch.nn.Module):
    """With Q, K and V in one matrix and the gate and its partner in another, as fast engines have them."""

    def __init__(self, config, linear, device):
        super().__init__()
        width, mlp_width = config["hidden_size"], config["intermediate_size"]
        self.heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads", self.heads)
        self.head_size = config.get("head_dim") or width // self.heads
        self.qkv = linear((self.heads + 2 * self.kv_heads) * self.head_size, width, device)
        self.attention_out = linear(width, self.heads * self.head_size, device)
        self.mlp_in = linear(2 * mlp_width, width, device)
        self.mlp_out = linear(width, mlp_width, device)
        for name in ("keys", "values"):
            cache = torch.zeros(1, self.kv_heads, CONTEXT, self.head_size, dtype=torch.bfloat16, device=device)
            self.register_buffer(name, cache)

    def forward(self, x, position):
        def turned(heads):
            pairs = self.head_size // 2
            angles = position * 1e4 ** -(torch.arange(pairs, device=x.device) / pairs)
            (a, b), cos, sin = heads.chunk(2, -1), angles.cos(), angles.sin()
            return torch.cat((a * cos - b * sin, b * cos + a * sin), -1).to(x.dtype)

        heads = self.qkv(normed(x)).view(1, -1, 1, self.head_size)
        query, key, value = heads.split((self.heads, self.kv_heads, self.kv_heads), 1)
        self.keys[:, :, position] = turned(key)
        self.values[:, :, position] = value
        visible = (torch.arange(CONTEXT, device=x.device) <= position).view(1, 1, 1, CONTEXT)
        rows = turned(query).view(1, self.kv_heads, -1, self.head_size)
        attended = functional.scaled_dot_product_attention(rows, self.keys, self.values, visible)
        x = x + self.attention_out(attended.reshape(1, -1))
        gate, up = self.mlp_in(normed(x)).chunk(2, -1)
        return x + self.mlp_out(functional.silu(gate) * up)


class Decoder:
    def __init__(self, config, kind, device):
        self.device = device
        self.calls = 40 if device == "cuda" else 1
        self.layers = [Layer(config, LINEARS[kind], device) for _ in range(config["num_hidden_layers"])]
        self.head = LINEARS[kind](config["vocab_size"], config["hidden_size"], device)

    def input_for(self, linear):
        return torch.randn(1, linear.columns, dtype=torch.bfloat16, device=self.device)

    def matrices_tok_s(self):
        """The matrix products alone: a rate that no engine built on these kernels can pass."""
        linears = [*(linear for layer in self.layers for linear in layer.children()), self.head]
        work = [(linear, self.input_for(linear)) for linear in linears]
        return 1 / seconds_per_call(lambda: [linear(x) for linear, x in work], self.device, self.calls)

    def compiled_tok_s(self):
        """Whole greedy steps. One layer is compiled and serves for all, which takes seconds and not minutes."""
        torch.compiler.reset()
        run_layer = torch.compile(Layer.forward, fullgraph=True, dynamic=False)
        embedded, position = self.input_for(self.head), torch.tensor([CONTEXT // 2], device=self.device)

        def step():
            x = embedded
            for layer in self.layers:
                x = run_layer(layer, x, position)
            return self.head(normed(x)).argmax()

        with torch.no_grad():
            return 1 / seconds_per_call(step, self.device, self.calls)
