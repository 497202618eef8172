"""The assistant that drafts for Gemma 4 26B-A4B, as a GGUF file."""

import struct
from collections.abc import Iterator
from pathlib import Path

from .files import MOSTLY_Q4_0, Tensor, entry, text, write_gguf
from .gemma import VOCAB
from .gemma import WIDTH as MODEL_WIDTH
from .weights import Matrix, vector

WIDTH, MLP_WIDTH, HEADS = 1024, 8192, 16
SLIDES = [True, True, True, False]
NORMS = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"]


def matrix(name: str, rows: int, columns: int) -> Tensor:
    starts = range(0, rows, 4096)
    parts = [Matrix(f"assistant/{name}/{at}", min(4096, rows - at), columns, None) for at in starts]
    return f"{name}.weight", [columns, rows], parts


def norm(name: str, count: int) -> Tensor:
    return f"{name}.weight", [count], vector(f"assistant/{name}", count, 0.5, None)


def tensors() -> Iterator[Tensor]:
    yield matrix("nextn.pre_projection", WIDTH, 2 * MODEL_WIDTH)
    yield matrix("nextn.post_projection", MODEL_WIDTH, WIDTH)
    yield matrix("token_embd", VOCAB, WIDTH)
    yield norm("output_norm", WIDTH)
    for index, slides in enumerate(SLIDES):
        head, layer = 256 if slides else 512, f"blk.{index}."
        yield from (norm(layer + name, WIDTH) for name in NORMS)
        yield norm(layer + "attn_q_norm", head)
        yield norm(layer + "layer_output_scale", 1)
        yield matrix(layer + "attn_q", HEADS * head, WIDTH)
        yield matrix(layer + "attn_output", WIDTH, HEADS * head)
        yield matrix(layer + "ffn_gate", MLP_WIDTH, WIDTH)
        yield matrix(layer + "ffn_up", MLP_WIDTH, WIDTH)
        yield matrix(layer + "ffn_down", WIDTH, MLP_WIDTH)


def write_assistant(path: Path) -> None:
    settings = {
        "block_count": len(SLIDES),
        "embedding_length": WIDTH,
        "feed_forward_length": MLP_WIDTH,
        "attention.head_count": HEADS,
        "attention.head_count_kv": [8 if slides else 2 for slides in SLIDES],
        "attention.key_length": 512,
        "attention.key_length_swa": 256,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
    }
    pattern = text("gemma4-assistant.attention.sliding_window_pattern")
    entries = [
        entry("general.architecture", "gemma4-assistant"),
        entry("general.file_type", MOSTLY_Q4_0),
        *(entry(f"gemma4-assistant.{key}", value) for key, value in settings.items()),
        pattern + struct.pack(f"<IIQ{len(SLIDES)}?", 9, 7, len(SLIDES), *SLIDES),
    ]
    write_gguf(path, entries, tensors())
