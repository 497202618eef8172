#!/usr/bin/env python3
"""Write a stand-in for Gemma 4 26B-A4B: real shape, size and tokenizer, random weights.

    standin.py gguf OUT.gguf       Q4_0, 14.2 GB; llama.cpp runs it too
    standin.py mlx OUT_DIR         laid out as mlx-community/gemma-4-26b-a4b-it-4bit
    standin.py vocabulary OUT_DIR  only the tokenizer, in both formats, with its test vectors

Both models hold exactly the same values. The text they generate is noise, but their routing has
the skew and locality reported for the real model (docs/performance.md), so they are valid for
speed, memory and I/O. Needs numpy, and pip to fetch the vocabulary.
"""

import argparse
import json
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import vocabulary

Array = np.ndarray[Any, Any]

LAYERS, WIDTH, VOCAB, EXPERTS, EXPERT_WIDTH, DENSE_WIDTH = 30, 2816, 262144, 128, 704, 2112
GROUP = 64
MLX_PREFIX = "language_model.model."

# The first GROUP lanes of the residual stream hold a constant. The router reads it as each
# expert's popularity; sliding attention reads it as a preference for recent tokens.
POPULARITY, ATTENTION_SHARE, FFN_SHARE, RECENCY = 0.62, 0.3, 0.25, 0.11
LAYER_SCALAR = 1 / math.sqrt(1 + ATTENTION_SHARE**2 + FFN_SHARE**2)


def random_bytes(name: str, count: int) -> Array:
    words = np.random.PCG64(zlib.crc32(name.encode())).random_raw((count + 7) // 8)
    return words.view(np.uint8)[:count]


def to_bf16_precision(values: Any) -> Array:
    return (np.asarray(values, np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)


def jittered(name: str, count: int, size: float, signed: bool = False) -> Array:
    draw = random_bytes(name + "/jitter", count)
    values = size * (0.75 + (draw >> 1) / 254)
    return to_bf16_precision(np.where(draw & 1, -values, values) if signed else values)


def vector(
    name: str, count: int, size: float, constant: float | None = None, signed: bool = False
) -> Array:
    values = jittered(name, count, size, signed)
    if constant is not None:
        values[:GROUP] = to_bf16_precision([constant])
    return values


@dataclass(frozen=True)
class Matrix:
    """4-bit weights, `scale * (code - 8)`, with one scale per GROUP inputs."""

    name: str
    rows: int
    columns: int
    constant: float | None = None

    def generate(self) -> tuple[Array, Array]:
        """Return codes in Q4_0 nibble order [rows, blocks, 16] and scales [rows, groups]."""
        codes = random_bytes(self.name, self.rows * self.columns // 2).reshape(self.rows, -1, 16)
        size = 1 / math.sqrt(21.5 * self.columns)
        scales = jittered(self.name, self.rows * self.columns // GROUP, size, signed=True)
        scales = scales.reshape(self.rows, -1)
        if self.constant is not None:
            codes[:, :2] = 0x99
            scales[:, 0] = to_bf16_precision([self.constant])
        return codes, scales

    def q4_0(self) -> Array:
        codes, scales = self.generate()
        blocks = np.empty((*codes.shape[:2], 18), np.uint8)
        blocks[..., :2] = scales.astype(np.float16).repeat(2, 1)[..., None].view(np.uint8)
        blocks[..., 2:] = codes
        return blocks

    def mlx(self) -> tuple[Array, Array, Array]:
        codes, scales = self.generate()
        flat = np.concatenate([codes & 15, codes >> 4], -1)
        return flat[..., 0::2] | flat[..., 1::2] << 4, scales, scales * -8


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


def write_in_parallel(jobs: Iterable[Callable[[], None]]) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda job: job(), jobs))


def put(file: BinaryIO, offset: int, array: Array) -> None:
    data = np.ascontiguousarray(array).tobytes()
    if os.pwrite(file.fileno(), data, offset) != len(data):
        raise OSError(f"short write to {file.name}: is the disk full?")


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


def gguf_tensors() -> Iterator[tuple[str, list[int], Any]]:
    """Yield (name, dimensions, an f32 array or a stack of Matrix)."""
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


def write_gguf(path: Path) -> None:
    def text(value: str) -> bytes:
        return struct.pack("<Q", len(value.encode())) + value.encode()

    entries = {key: encoded for key, (_, encoded) in vocabulary.metadata().items()}
    del entries["general.finetune"]
    entries["general.file_type"] = text("general.file_type") + struct.pack("<II", 4, 2)
    template = vocabulary.template()
    for key, value in [("general.name", "stand-in"), ("tokenizer.chat_template", template)]:
        entries[key] = text(key) + struct.pack("<I", 8) + text(value)

    infos, pieces, offset = [], [], 0
    for name, shape, value in gguf_tensors():
        quantized = isinstance(value, list)
        layout = f"<I{len(shape)}QIQ"
        infos.append(text(name) + struct.pack(layout, len(shape), *shape, 2 * quantized, offset))
        for piece in value if quantized else [value]:
            pieces.append((offset, piece))
            offset += piece.rows * piece.columns // 32 * 18 if quantized else piece.nbytes
        offset += -offset % 32
    header = b"GGUF" + struct.pack("<IQQ", 3, len(infos), len(entries))
    header += b"".join(entries.values()) + b"".join(infos)
    header += bytes(-len(header) % 32)

    with open(path, "wb", buffering=0) as file:

        def write(at: int, piece: Any) -> None:
            put(file, len(header) + at, piece.q4_0() if isinstance(piece, Matrix) else piece)

        file.write(header)
        file.truncate(len(header) + offset)
        write_in_parallel(partial(write, at, piece) for at, piece in pieces)


def mlx_config() -> dict[str, Any]:
    full = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
    sliding = {"rope_type": "default", "rope_theta": 1e4}
    text = {
        "model_type": "gemma4_text",
        "num_hidden_layers": LAYERS,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * (LAYERS // 6),
        "hidden_size": WIDTH,
        "vocab_size": VOCAB,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "num_global_key_value_heads": 2,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
        "intermediate_size": DENSE_WIDTH,
        "enable_moe_block": True,
        "num_experts": EXPERTS,
        "top_k_experts": 8,
        "moe_intermediate_size": EXPERT_WIDTH,
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
        "rms_norm_eps": 1e-6,
        "final_logit_softcapping": 30.0,
    }
    routers = (f"{MLX_PREFIX}layers.{index}.router.proj" for index in range(LAYERS))
    quantization: dict[str, Any] = {name: {"group_size": GROUP, "bits": 8} for name in routers}
    quantization |= {"group_size": GROUP, "bits": 4, "mode": "affine"}
    return {"model_type": "gemma4", "text_config": text, "quantization": quantization}


def mlx_shapes(name: str, value: Any) -> dict[str, list[int]]:
    """The stored tensors that a vector, a Router or a stack of Matrix becomes."""
    if isinstance(value, np.ndarray):
        return {name: [len(value)]}
    if isinstance(value, Router):
        outer, columns, bits = [EXPERTS], WIDTH, 8
    else:
        stacked = [EXPERTS, value[0].rows] if "experts" in name else [len(value) * value[0].rows]
        outer, columns, bits = stacked, value[0].columns, 4
    lengths = {
        "weight": columns * bits // 32,
        "scales": columns // GROUP,
        "biases": columns // GROUP,
    }
    return {f"{name}.{part}": [*outer, length] for part, length in lengths.items()}


def write_mlx(folder: Path) -> None:
    """As in the published shards, tensors lie scattered and at odd offsets, among 1.1 GB of vision
    tensors. Those are left as holes."""
    vocabulary.write_tokenizer(folder)
    tensors: dict[str, Any] = {"embed_tokens": embedding(), "norm.weight": output_norm()}
    for index in range(LAYERS):
        tensors |= {f"layers.{index}.{name}": value for name, value in layer(index).items()}
    tensors = {MLX_PREFIX + name: value for name, value in tensors.items()}
    entries = {f"vision_tower.{index}.weight": ("BF16", [4304, 1152]) for index in range(115)}
    for name, value in tensors.items():
        for stored, shape in mlx_shapes(name, value).items():
            entries[stored] = "U32" if stored == f"{name}.weight" else "BF16", shape

    scattered = sorted(entries, key=lambda name: zlib.crc32(name.encode()))
    shards = {f"model-{at + 1:05}-of-00003.safetensors": scattered[at::3] for at in range(3)}
    weight_map = {name: shard for shard, names in shards.items() for name in names}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(mlx_config()))
    places: dict[str, tuple[BinaryIO, int]] = {}

    def write_array(name: str, index: int, array: Array) -> None:
        if array.dtype == np.float32:
            array = (array.view(np.uint32) >> 16).astype(np.uint16)
        file, offset = places[name]
        put(file, offset + index * array.nbytes, array)

    def write_quantized(name: str, index: int, matrix: Matrix | Router) -> None:
        for part, array in zip(("weight", "scales", "biases"), matrix.mlx(), strict=True):
            write_array(f"{name}.{part}", index, array)

    jobs = []
    for name, value in tensors.items():
        if isinstance(value, np.ndarray):
            jobs.append(partial(write_array, name, 0, value))
        else:
            stack = value if isinstance(value, list) else [value]
            jobs += [partial(write_quantized, name, *each) for each in enumerate(stack)]
    with ExitStack() as files:
        for shard, names in shards.items():
            file = files.enter_context(open(folder / shard, "wb", buffering=0))
            offsets = begin_shard(file, {name: entries[name] for name in names})
            places |= {name: (file, offset) for name, offset in offsets.items()}
        write_in_parallel(jobs)


def begin_shard(file: BinaryIO, entries: dict[str, tuple[str, list[int]]]) -> dict[str, int]:
    """Write a safetensors header, size the file, and return each tensor's offset."""
    table: dict[str, Any] = {}
    end = 0
    for name, (dtype, shape) in entries.items():
        start, end = end, end + math.prod(shape) * (4 if dtype == "U32" else 2)
        table[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    header = json.dumps({"__metadata__": {"format": "mlx"}, **table}).encode()
    header += b" " * (1 - len(header) % 2)
    file.write(struct.pack("<Q", len(header)) + header)
    file.truncate(8 + len(header) + end)
    return {name: 8 + len(header) + entry["data_offsets"][0] for name, entry in table.items()}


if __name__ == "__main__":
    writers = {"gguf": write_gguf, "mlx": write_mlx, "vocabulary": vocabulary.write_test_material}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("format", choices=writers)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    writers[arguments.format](arguments.output)
