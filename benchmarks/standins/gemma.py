"""Gemma 4 26B-A4B: its tensors, and its GGUF file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import vocabulary

from .files import MOSTLY_Q4_0, Tensor, entry, write_gguf
from .weights import GROUP, Array, Matrix, jittered, random_bytes, to_bf16_precision, vector

LAYERS, WIDTH, VOCAB, EXPERTS, EXPERT_WIDTH, DENSE_WIDTH = 30, 2816, 262144, 128, 704, 2112

# The first GROUP lanes of the residual stream hold a constant. The router reads it as each
# expert's popularity; sliding attention reads it as a preference for recent tokens.
POPULARITY, ATTENTION_SHARE, FFN_SHARE, RECENCY = 0.62, 0.3, 0.25, 0.11
LAYER_SCALAR = 1 / math.sqrt(1 + ATTENTION_SHARE**2 + FFN_SHARE**2)


@dataclass(frozen=True)
class Router:
    """8-bit weights, `scale * (code - 128)`."""

    name: str

    def mlx(self) -> tuple[Array, Array, Array]:
        codes = random_bytes(self.name, EXPERTS * WIDTH).reshape(EXPERTS, -1, GROUP)
        scales = jittered(self.name, EXPERTS * WIDTH // GROUP, 1 / 73.9, signed=True)
        scales = scales.reshape(EXPERTS, -1)
        rank = np.argsort(random_bytes(self.name + "/rank", EXPERTS), kind="stable")
        popularity = -POPULARITY * np.log((rank + 0.5) / EXPERTS)
        codes[:, 0] = 129
        scales[:, 0] = to_bf16_precision(popularity * math.sqrt(WIDTH) / GROUP)
        return codes, scales, scales * -128

    def f32(self) -> Array:
        codes, scales, _ = self.mlx()
        return ((codes.astype(np.float32) - 128) * scales[..., None]).reshape(EXPERTS, WIDTH)


def embedding() -> list[Matrix]:
    rows = 4096
    return [Matrix(f"embed/{i}", rows, WIDTH, WIDTH**-0.5) for i in range(VOCAB // rows)]


def output_norm() -> Array:
    return vector("norm", WIDTH, 2.5, constant=0, signed=True)


def layer(index: int) -> dict[str, Any]:
    """Map each MLX tensor name of a layer to a vector, a Router or a stack of Matrix."""
    full = index % 6 == 5
    head, kv_heads = (512, 2) if full else (256, 8)
    regain = LAYER_SCALAR**-index
    sharpness = math.sqrt(0.045 if full else RECENCY)
    tensors: dict[str, Any] = {"router.proj": Router(f"{index}/router")}
    tensors["layer_scalar"] = to_bf16_precision([LAYER_SCALAR])
    for name, count, size, constant in [
        ("input_layernorm.weight", WIDTH, 1, 0 if full else regain),
        ("self_attn.q_norm.weight", head, sharpness, None),
        ("self_attn.k_norm.weight", head, sharpness, None),
        ("post_attention_layernorm.weight", WIDTH, ATTENTION_SHARE, 0),
        ("pre_feedforward_layernorm.weight", WIDTH, 1, 0),
        ("pre_feedforward_layernorm_2.weight", WIDTH, 1, 0),
        ("post_feedforward_layernorm_1.weight", WIDTH, 1, None),
        ("post_feedforward_layernorm_2.weight", WIDTH, 1, None),
        ("post_feedforward_layernorm.weight", WIDTH, FFN_SHARE, 0),
        ("router.scale", WIDTH, 1, regain),
        ("router.per_expert_scale", EXPERTS, 1, None),
    ]:
        tensors[name] = vector(f"{index}/{name}", count, size, constant)
    for name, copies, rows, columns, constant in [
        ("self_attn.q_proj", 1, 16 * head, WIDTH, 1 / GROUP),
        ("self_attn.k_proj", 1, kv_heads * head, WIDTH, 1 / GROUP),
        ("self_attn.v_proj", 0 if full else 1, kv_heads * head, WIDTH, 0),
        ("self_attn.o_proj", 1, WIDTH, 16 * head, None),
        ("mlp.gate_proj", 1, DENSE_WIDTH, WIDTH, None),
        ("mlp.up_proj", 1, DENSE_WIDTH, WIDTH, None),
        ("mlp.down_proj", 1, WIDTH, DENSE_WIDTH, None),
        ("experts.switch_glu.gate_proj", EXPERTS, EXPERT_WIDTH, WIDTH, None),
        ("experts.switch_glu.up_proj", EXPERTS, EXPERT_WIDTH, WIDTH, None),
        ("experts.switch_glu.down_proj", EXPERTS, WIDTH, EXPERT_WIDTH, None),
    ]:
        if copies:
            tensors[name] = [
                Matrix(f"{index}/{name}/{i}", rows, columns, constant) for i in range(copies)
            ]
    return tensors


GGUF_NAMES = {
    "input_layernorm.weight": "attn_norm.weight",
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
    "post_attention_layernorm.weight": "post_attention_norm.weight",
    "pre_feedforward_layernorm.weight": "ffn_norm.weight",
    "pre_feedforward_layernorm_2.weight": "pre_ffw_norm_2.weight",
    "post_feedforward_layernorm_1.weight": "post_ffw_norm_1.weight",
    "post_feedforward_layernorm_2.weight": "post_ffw_norm_2.weight",
    "post_feedforward_layernorm.weight": "post_ffw_norm.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "self_attn.q_proj": "attn_q.weight",
    "self_attn.k_proj": "attn_k.weight",
    "self_attn.v_proj": "attn_v.weight",
    "self_attn.o_proj": "attn_output.weight",
    "mlp.gate_proj": "ffn_gate.weight",
    "mlp.up_proj": "ffn_up.weight",
    "mlp.down_proj": "ffn_down.weight",
    "experts.switch_glu.down_proj": "ffn_down_exps.weight",
}


def gguf_tensors() -> Iterator[Tensor]:
    yield "output_norm.weight", [WIDTH], output_norm()
    yield "rope_freqs.weight", [256], np.array([1] * 64 + [1e30] * 192, np.float32)
    yield "token_embd.weight", [WIDTH, VOCAB], embedding()
    for index in range(LAYERS):
        tensors, prefix = layer(index), f"blk.{index}."
        yield prefix + "ffn_gate_inp.weight", [WIDTH, EXPERTS], tensors.pop("router.proj").f32()
        gate, up = (tensors.pop(f"experts.switch_glu.{part}_proj") for part in ("gate", "up"))
        fused = [matrix for pair in zip(gate, up, strict=True) for matrix in pair]
        yield prefix + "ffn_gate_up_exps.weight", [WIDTH, 2 * EXPERT_WIDTH, EXPERTS], fused
        for name, value in tensors.items():
            if isinstance(value, list):
                shape = [value[0].columns, value[0].rows] + [EXPERTS] * (len(value) > 1)
            else:
                shape = [len(value)]
            yield prefix + GGUF_NAMES[name], shape, value


def write_gemma(path: Path) -> None:
    entries = {key: encoded for key, (_, encoded) in vocabulary.metadata().items()}
    del entries["general.finetune"]
    changes = {
        "general.file_type": MOSTLY_Q4_0,
        "general.name": "stand-in",
        "tokenizer.chat_template": vocabulary.template(),
    }
    entries |= {key: entry(key, value) for key, value in changes.items()}
    write_gguf(path, list(entries.values()), gguf_tensors())
