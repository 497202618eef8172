"""Gemma's stand-in as MLX shards, with the same values as its GGUF file."""

import json
import math
import struct
import zlib
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import vocabulary

from .files import put, write_in_parallel
from .gemma import (
    DENSE_WIDTH,
    EXPERT_WIDTH,
    EXPERTS,
    LAYERS,
    VOCAB,
    WIDTH,
    Router,
    embedding,
    layer,
    output_norm,
)
from .weights import GROUP, Array, Matrix

MLX_PREFIX = "language_model.model."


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


def write_gemma_mlx(folder: Path) -> None:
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
