"""Qwen3.6 35B-A3B, as llama.cpp converts it without its MTP layer.

Random tokens have nothing in common, so the locality of trained routing has to be built in. The
residual stream is divided into three kinds of lane, which the routers weigh:

    constant   the same for every token; it gives each expert its popularity
    context    written by the delta nets, which are set to average the last few tokens
    token      written by the embedding and the experts
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import vocabulary

from .files import MOSTLY_Q4_0, Tensor, entry, write_gguf
from .weights import GROUP, Array, Matrix, jittered, random_bytes

LAYERS, ATTENTION_INTERVAL, WIDTH, VOCABULARY = 40, 4, 2048, 248320
EXPERTS, EXPERT_WIDTH = 256, 512
QUERY_HEADS, KV_HEADS, HEAD = 16, 2, 256
KEY_HEADS, VALUE_HEADS, DELTA_HEAD, TAPS = 16, 32, 128, 4
KEYS, VALUES = KEY_HEADS * DELTA_HEAD, VALUE_HEADS * DELTA_HEAD
CONTEXT_LANES, TOKEN_LANES = 448, 1536

# The skew of popularity, and the context's share of the variance of the router's other logits.
POPULARITY, CONTEXT_SHARE = 0.57, 0.27
# The size of what a branch adds, as a share of what its lanes hold.
BRANCH_SHARE = 0.3
# The sizes that a delta net and a mixture of experts give before their last matrix.
DELTA_SIZE, MIXTURE_SIZE = 1.87, 0.42


def lanes(constant: float, context: float, token: float) -> Array:
    sizes = np.array([constant, context, token], np.float32)
    return sizes.repeat([GROUP, CONTEXT_LANES, TOKEN_LANES])


def token_size(index: int) -> float:
    """The size of the token lanes before a layer."""
    return math.pow(1 + BRANCH_SHARE**2, index / 2)


def context_size(index: int) -> float:
    """The size of the context lanes before a layer. The first delta net fills them."""
    return token_size(index - index // ATTENTION_INTERVAL - 1) if index else 0


def floats(name: str, values: Array) -> Tensor:
    return name, list(values.shape[::-1]), values.astype(np.float32)


def norm(name: str, context: float, token: float, wanted: Array) -> Tensor:
    """The weights that take a stream with lanes of these sizes to the wanted sizes."""
    stream = np.sqrt(np.mean(lanes(1, context, token) ** 2))
    weights = wanted * stream / lanes(1, context or 1, token)
    weights[GROUP:] *= jittered(name, WIDTH - GROUP, 1)
    return floats(name, weights)


def matrix(name: str, rows: int, columns: int, bias: float | None = None, gain: Any = 1) -> Tensor:
    """`bias` is what the constant lanes add to each output."""
    constant = None if bias is None else bias / GROUP
    return name, [columns, rows], [Matrix(name, rows, columns, constant, gain)]


def vocabulary_matrix(name: str, constant: float, gain: Any) -> Tensor:
    pieces = 64
    rows = VOCABULARY // pieces
    stack = [Matrix(f"{name}/{i}", rows, WIDTH, constant, gain) for i in range(pieces)]
    return name, [WIDTH, VOCABULARY], stack


def delta_net(index: int) -> Iterator[Tensor]:
    """With keys and queries that hardly vary, the state is a running mean of the values."""
    prefix = f"blk.{index}."
    name = prefix + "attn_qkv.weight"
    keys = Matrix(f"{name}/keys", 2 * KEYS, WIDTH, 2 / GROUP)
    # This bias cancels the mean of the silu that follows.
    values = Matrix(f"{name}/values", VALUES, WIDTH, -0.125 / GROUP)
    yield name, [WIDTH, 2 * KEYS + VALUES], [keys, values]
    name = prefix + "ssm_conv1d.weight"
    yield floats(name, jittered(name, (2 * KEYS + VALUES) * TAPS, 1 / TAPS).reshape(-1, TAPS))
    # A token overwrites about a tenth of the state, and a fiftieth fades.
    yield matrix(prefix + "ssm_beta.weight", VALUE_HEADS, WIDTH, bias=-2.5)
    yield matrix(prefix + "ssm_alpha.weight", VALUE_HEADS, WIDTH, bias=0)
    for part, count, size in [
        ("ssm_a", VALUE_HEADS, -0.02),
        ("ssm_dt.bias", VALUE_HEADS, 0.3),
        ("ssm_norm.weight", DELTA_HEAD, 1),
    ]:
        yield floats(prefix + part, jittered(prefix + part, count, size))
    yield matrix(prefix + "attn_gate.weight", VALUES, WIDTH, bias=2, gain=0.5)
    added = math.sqrt(context_size(index + 1) ** 2 - context_size(index) ** 2)
    gain = lanes(0, added / DELTA_SIZE, 0)[:, None]
    yield matrix(prefix + "ssm_out.weight", WIDTH, VALUES, gain=gain)


def attention(index: int) -> Iterator[Tensor]:
    prefix = f"blk.{index}."
    for part, heads in [("q", 2 * QUERY_HEADS), ("k", KV_HEADS), ("v", KV_HEADS)]:
        yield matrix(f"{prefix}attn_{part}.weight", heads * HEAD, WIDTH, bias=0)
    for name in (f"{prefix}attn_{part}_norm.weight" for part in "qk"):
        yield floats(name, jittered(name, HEAD, 1.5))
    gain = BRANCH_SHARE * lanes(0, context_size(index), token_size(index))[:, None]
    yield matrix(prefix + "attn_output.weight", WIDTH, QUERY_HEADS * HEAD, gain=gain)


def router(name: str) -> Tensor:
    noise = (random_bytes(name, EXPERTS * WIDTH).reshape(EXPERTS, WIDTH) - 127.5) / 73.9
    context, token = CONTEXT_SHARE / CONTEXT_LANES, (1 - CONTEXT_SHARE) / TOKEN_LANES
    weights = noise * np.sqrt(lanes(0, context, token))
    rank = np.argsort(random_bytes(name + "/rank", 4 * EXPERTS).view(np.uint32))
    weights[:, :GROUP] = -POPULARITY * np.log((rank[:, None] + 0.5) / EXPERTS) / GROUP
    return floats(name, weights)


def mixture(index: int) -> Iterator[Tensor]:
    prefix = f"blk.{index}.ffn_"
    yield router(prefix + "gate_inp.weight")
    name = prefix + "gate_inp_shexp.weight"
    yield floats(name, jittered(name, WIDTH, WIDTH**-0.5, signed=True) * lanes(0, 1, 1))
    added = lanes(0, 0, BRANCH_SHARE * token_size(index) / MIXTURE_SIZE)[:, None]
    parts: list[tuple[str, int, int, float | None, float | Array]] = [
        ("gate", EXPERT_WIDTH, WIDTH, 0, 1),
        ("up", EXPERT_WIDTH, WIDTH, 0, 1),
        ("down", WIDTH, EXPERT_WIDTH, None, added),
    ]
    for part, rows, columns, bias, gain in parts:
        yield matrix(f"{prefix}{part}_shexp.weight", rows, columns, bias, gain)
        name = f"{prefix}{part}_exps.weight"
        stack = [Matrix(f"{name}/{i}", rows, columns, bias, gain) for i in range(EXPERTS)]
        yield name, [columns, rows, EXPERTS], stack


def tensors(layers: int) -> Iterator[Tensor]:
    gain = lanes(0, 0, math.sqrt(WIDTH))[::GROUP]
    yield vocabulary_matrix("token_embd.weight", constant=1, gain=gain)
    for index in range(layers):
        # The delta nets do not read the context: means of means would slow it layer by layer.
        wanted = lanes(1, 0, math.sqrt(WIDTH / TOKEN_LANES))
        yield norm(f"blk.{index}.attn_norm.weight", context_size(index), token_size(index), wanted)
        yield from delta_net(index) if (index + 1) % ATTENTION_INTERVAL else attention(index)
        sizes = context_size(index + 1), token_size(index)
        yield norm(f"blk.{index}.post_attention_norm.weight", *sizes, lanes(1, 1, 1))
        yield from mixture(index)
    yield norm("output_norm.weight", context_size(layers), token_size(layers), lanes(0, 1, 1))
    yield vocabulary_matrix("output.weight", constant=0, gain=2.5)


def tokenizer() -> dict[str, Any]:
    """Qwen2's vocabulary with Qwen3.5's splitting rule, padded with unused tokens."""
    source = vocabulary.read_metadata("ggml-vocab-qwen35.gguf")
    values = {key: value for key, (value, _) in source.items() if key.startswith("tokenizer.")}
    tokens, unused = values["tokenizer.ggml.tokens"], 5
    padding = range(len(tokens), VOCABULARY)
    return values | {
        "tokenizer.ggml.tokens": tokens + [f"[PAD{token}]" for token in padding],
        "tokenizer.ggml.token_type": values["tokenizer.ggml.token_type"] + [unused] * len(padding),
        "tokenizer.ggml.eos_token_id": tokens.index("<|im_end|>"),
        "tokenizer.chat_template": vocabulary.fetch("Qwen3.5-4B.jinja").read_text("utf-8"),
    }


def write_qwen(path: Path, layers: int = LAYERS) -> None:
    """Every layer routes alike, so a few are enough to tune on."""
    shape = {
        "block_count": layers,
        "context_length": 262144,
        "embedding_length": WIDTH,
        "full_attention_interval": ATTENTION_INTERVAL,
        "attention.head_count": QUERY_HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "expert_count": EXPERTS,
        "expert_used_count": 8,
        "expert_feed_forward_length": EXPERT_WIDTH,
        "expert_shared_feed_forward_length": EXPERT_WIDTH,
        "ssm.conv_kernel": TAPS,
        "ssm.state_size": DELTA_HEAD,
        "ssm.group_count": KEY_HEADS,
        "ssm.time_step_rank": VALUE_HEADS,
        "ssm.inner_size": VALUES,
    }
    metadata = {
        "general.architecture": "qwen35moe",
        "general.name": "stand-in",
        "general.file_type": MOSTLY_Q4_0,
        **{f"qwen35moe.{key}": value for key, value in shape.items()},
        **tokenizer(),
    }
    write_gguf(path, [entry(key, value) for key, value in metadata.items()], tensors(layers))
