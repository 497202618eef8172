"""The image encoder of Gemma 4 26B-A4B, as an mmproj file."""

from pathlib import Path
from typing import Any

import numpy as np

from .gemma import WIDTH as MODEL_WIDTH

WIDTH, MLP_WIDTH, HEADS, LAYERS, PATCH = 1152, 4304, 16, 27, 16
NORMS = ["ln1", "ln2", "attn_post_norm", "ffn_post_norm"]
MATRICES = {
    **dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_out"], (WIDTH, WIDTH)),
    **dict.fromkeys(["ffn_gate", "ffn_up"], (MLP_WIDTH, WIDTH)),
    "ffn_down": (WIDTH, MLP_WIDTH),
}


def write_tower(path: Path, floats: str = "F16") -> None:
    import gguf  # the other stand-ins need only numpy

    writer, draw = gguf.GGUFWriter(path, "clip"), np.random.default_rng(0)
    writer.add_type("mmproj")
    writer.add_clip_has_vision_encoder(True)
    writer.add_string("clip.vision.projector_type", "gemma4v")
    for key, size in {
        "projection_dim": MODEL_WIDTH,
        "image_size": 224,
        "patch_size": PATCH,
        "embedding_length": WIDTH,
        "feed_forward_length": MLP_WIDTH,
        "block_count": LAYERS,
        "attention.head_count": HEADS,
    }.items():
        writer.add_uint32(f"clip.vision.{key}", size)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_use_gelu(True)

    def noise(*shape: int) -> Any:
        return draw.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)

    def add_matrix(name: str, rows: int, columns: int) -> None:
        kind = gguf.GGMLQuantizationType[floats]
        writer.add_tensor(name, gguf.quantize(noise(rows, columns), kind), raw_dtype=kind)

    writer.add_tensor(
        "v.patch_embd.weight", noise(WIDTH, 3 * PATCH**2).reshape(-1, 3, PATCH, PATCH)
    )
    writer.add_tensor("v.position_embd.weight", noise(2, 10240, WIDTH))
    for layer in range(LAYERS):
        for name in NORMS:
            writer.add_tensor(f"v.blk.{layer}.{name}.weight", 1 + noise(WIDTH))
        for name in ["attn_q_norm", "attn_k_norm"]:
            writer.add_tensor(f"v.blk.{layer}.{name}.weight", 0.4 + noise(WIDTH // HEADS))
        for name, shape in MATRICES.items():
            add_matrix(f"v.blk.{layer}.{name}.weight", *shape)
    writer.add_tensor("v.std_bias", noise(WIDTH))
    writer.add_tensor("v.std_scale", 1 + noise(WIDTH))
    add_matrix("mm.input_projection.weight", MODEL_WIDTH, WIDTH)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
