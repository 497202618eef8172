#!/usr/bin/env python3
"""Write the tiny random models in tests/fixtures, and what other engines compute from them.

    pip install -r scripts/requirements.txt
    scripts/make_fixtures.py            # the tiny models
    scripts/make_fixtures.py granite    # the references for real Granite, which it downloads

Each family is written three ways: by transformers, by mlx-lm, and as a GGUF file.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import gguf
import mlx.core as mx
import mlx_lm
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
PROSE = (FIXTURES / "prose.txt").read_text(encoding="utf-8")
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
VOCABULARY = 451
# More than the window, and than a strip of 256 rows.
LENGTH = 300
MARGIN = 0.1
LONG_LENGTH, LONG_TAIL = 16_000, 1000

SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
# As they are published, which is the only style that mlx-lm reads.
CONFIGS: dict[str, dict[str, Any]] = {
    "gemma4": {
        **SHARED,
        "model_type": "gemma4_text",
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "sliding_window": 24,
        "head_dim": 16,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "intermediate_size": 128,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
        "final_logit_softcapping": 6.0,
        "rope_parameters": {
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": 1e3,
                "partial_rotary_factor": 0.25,
            },
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e2},
        },
    },
    "granite": {
        **SHARED,
        "model_type": "granitemoe",
        "num_hidden_layers": 2,
        "intermediate_size": 64,
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "attention_bias": False,
        "rope_theta": 500.0,
        "attention_multiplier": 0.4,
        "embedding_multiplier": 5.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 0.5,
    },
}

CONTROL = ["<bos>", "<eos>", "<|turn>", "<turn|>"]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
<|turn>{{ message.role }}
{{ message.content | trim }}<turn|>
{% endfor %}
{% if add_generation_prompt %}
<|turn>assistant
{% endif %}"""
CHAT = [
    {"role": "system", "content": "Be brief. "},
    {"role": "user", "content": "Where do siskins nest?"},
]
TEXTS = [
    "",
    " ",
    "  two  spaces \n\n\tand tabs\r\n",
    "She's sure they'll read 1234 books, or 3.5%.",
    "caf\u00e9 \u0411\u044a\u043b\u0433 \u4e2d\u6587 \U0001f999\u200d\ufe0f \x00\x7f\u00ad",
    "<|turn>the<turn|> <turn the<eos>",
    "aaaaaaa thethethe reading room",
    PROSE[:400],
]


def train_tokenizer(family: str) -> Tokenizer:
    """Granite's kind works on bytes; Gemma's on characters, with bytes to fall back on."""
    start: dict[str, Any]
    if family == "granite":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        start = {"special_tokens": CONTROL, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        tokenizer = Tokenizer(models.BPE(byte_fallback=True))
        tokenizer.normalizer = normalizers.Replace(" ", "\u2581")
        steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps)
        start = {"special_tokens": CONTROL + [f"<0x{byte:02X}>" for byte in range(256)]}
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, show_progress=False, **start)
    tokenizer.train_from_iterator([PROSE], trainer)
    state = json.loads(tokenizer.to_str())
    state["added_tokens"] = state["added_tokens"][: len(CONTROL)]
    return Tokenizer.from_str(json.dumps(state))


def random_model(family: str) -> Any:
    """Norms and scales are random too: their initial values would hide most mistakes."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**CONFIGS[family])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(std=tensor.shape[-1] ** -0.5 * (2 if "router" in name else 1))
        else:
            tensor.uniform_(0.6, 1.4).mul_(
                0.6 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1
            )
        tensor.copy_(tensor.bfloat16().half())
    return model.eval()


def scores(logits: Any, tokens: list[int]) -> dict[str, Any]:
    logprobs = torch.as_tensor(np.asarray(logits))[:-1].double().log_softmax(-1)
    chosen = logprobs[range(len(tokens) - 1), tokens[1:]]
    return {"logprobs": [round(x, 5) for x in chosen.tolist()], "top": logprobs.argmax(-1).tolist()}


def run(model: Any, tokens: list[int]) -> Any:
    if isinstance(model, torch.nn.Module):
        return model(torch.tensor([tokens])).logits[0]
    return model(mx.array([tokens]))[0]


def router_margins(model: Any, tokens: list[int], top: int) -> Any:
    """Each position's narrowest lead of a chosen expert over the rest, in standard deviations."""
    topk = mock.Mock(wraps=torch.topk)
    with (
        mock.patch.object(torch, "topk", topk),
        mock.patch.object(torch.Tensor, "topk", lambda *given, **named: topk(*given, **named)),
        mock.patch.object(mx, "argpartition", wraps=mx.argpartition) as partition,
    ):
        run(model, tokens)
    calls = topk.call_args_list + partition.call_args_list
    logits = np.stack([np.asarray(call.args[0]).reshape(len(tokens), -1) for call in calls])
    logits = np.sort(np.log(logits) if (logits > 0).all() else logits)
    return ((logits[..., -top] - logits[..., -top - 1]) / logits.std(-1)).min(0)


def decisive_tokens(forms: list[Any], top: int) -> list[int]:
    """Random tokens on which no router is near a tie. Rounding would flip such a router, and the
    tests could then not be strict."""
    tokens = torch.randint(VOCABULARY, [LENGTH])
    while True:
        margins = np.min([router_margins(form, tokens.tolist(), top) for form in forms], axis=0)
        close = torch.from_numpy(margins < MARGIN)
        if not close.any():
            return list(tokens.tolist())
        tokens[close] = torch.randint(VOCABULARY, [int(close.sum())])


def write_mlx(family: str, source: Path, folder: Path) -> Any:
    """Gemma gets 4 bits and Granite 8; mlx-lm itself keeps Gemma's router at 8."""
    with tempfile.TemporaryDirectory() as temporary:
        published = shutil.copytree(source, Path(temporary) / "model")
        (published / "config.json").write_text(json.dumps(CONFIGS[family]))
        bits, dtype = (4, "bfloat16") if family == "gemma4" else (8, "float16")
        mlx_lm.convert(str(published), str(folder), quantize=True, q_bits=bits, dtype=dtype)
    for path in folder.iterdir():
        if not path.name.startswith(("config", "model")):
            path.unlink()
    model = mlx_lm.utils.load_model(folder)[0]
    model.set_dtype(mx.float32)
    return model


def write_gguf_metadata(writer: gguf.GGUFWriter, family: str, tokenizer: Tokenizer) -> None:
    config = CONFIGS[family]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_expert_count(6)
    if family == "granite":
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_rope_freq_base(config["rope_theta"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
    else:
        sliding = [kind == "sliding_attention" for kind in config["layer_types"]]
        writer.add_sliding_window_pattern(sliding)
        writer.add_head_count_kv([2 if slides else 1 for slides in sliding])
        writer.add_sliding_window(config["sliding_window"])
        writer.add_key_length(config["global_head_dim"])
        writer.add_key_length_swa(config["head_dim"])
        writer.add_expert_used_count(config["top_k_experts"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
        writer.add_rope_freq_base(config["rope_parameters"]["full_attention"]["rope_theta"])
        writer.add_rope_freq_base_swa(config["rope_parameters"]["sliding_attention"]["rope_theta"])
        writer.add_final_logit_softcapping(config["final_logit_softcapping"])
        writer.add_tokenizer_model("gemma4")
        writer.add_tensor("rope_freqs.weight", np.array([1] * 4 + [1e30] * 12, np.float32))
    spellings = [tokenizer.id_to_token(token) for token in range(VOCABULARY)]
    writer.add_token_list(spellings)
    writer.add_token_types([3 if spelling in CONTROL else 1 for spelling in spellings])
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_chat_template(TEMPLATE)


def gguf_names(family: str, name: str) -> list[str]:
    """Several names split the tensor's rows among them."""
    special = {
        "router.scale": ["ffn_gate_inp.scale"],
        "router.per_expert_scale": ["ffn_down_exps.scale"],
        "router.weight": ["ffn_gate_inp.weight"],
        "layer_scalar": ["layer_output_scale.weight"],
        "experts.down_proj": ["ffn_down_exps.weight"],
        "experts.gate_up_proj": ["ffn_gate_exps.weight", "ffn_up_exps.weight"],
    }
    if family == "gemma4":
        special["experts.gate_up_proj"] = ["ffn_gate_up_exps.weight"]
        special["post_attention_layernorm.weight"] = ["post_attention_norm.weight"]
        special["pre_feedforward_layernorm.weight"] = ["ffn_norm.weight"]
    else:
        special["post_attention_layernorm.weight"] = ["ffn_norm.weight"]
    for ending, names in special.items():
        if name.endswith(ending):
            return [f"blk.{name.split('.')[2]}.{each}" for each in names]
    architecture = gguf.MODEL_ARCH.GEMMA4 if family == "gemma4" else gguf.MODEL_ARCH.GRANITE_MOE
    return [str(gguf.get_tensor_name_map(architecture, 3).get_name(name, [".weight"]))]


def write_gguf(family: str, model: Any, tokenizer: Tokenizer, path: Path) -> None:
    """Mixes Q4_0, Q8_0, F16 and F32, and leaves the model with the values that the file holds."""
    writer = gguf.GGUFWriter(path, "gemma4" if family == "gemma4" else "granitemoe")
    write_gguf_metadata(writer, family, tokenizer)
    types = gguf.GGMLQuantizationType
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight":
            continue
        kind = types.Q4_0
        if tensor.ndim == 1 or "router" in name:
            kind = types.F32
        elif "k_proj" in name:
            kind = types.F16
        elif "embed" in name or "1.experts.down_proj" in name or "o_proj" in name:
            kind = types.Q8_0
        stored = gguf.quantize(tensor.numpy(), kind)
        tensor.copy_(torch.from_numpy(gguf.dequantize(stored, kind).copy()))
        if family == "granite" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp makes the two lanes of each rotated pair neighbours.
            stored = stored.reshape(-1, 2, 8, stored.shape[-1]).swapaxes(1, 2).reshape(stored.shape)
        names = gguf_names(family, name)
        for each, part in zip(
            names, np.split(stored, len(names), min(1, stored.ndim - 1)), strict=True
        ):
            writer.add_tensor(each, np.ascontiguousarray(part), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def text_cases(tokenizer: Any) -> dict[str, Any]:
    chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    texts = [[text, tokenizer.encode(text, add_special_tokens=False)] for text in TEXTS]
    return {"texts": texts, "chat": CHAT, "chat_tokens": chat}


def write_family(family: str) -> None:
    folder = FIXTURES / family
    for form in ["hf", "mlx"]:
        shutil.rmtree(folder / form, ignore_errors=True)
    model, tokenizer = random_model(family), train_tokenizer(family)
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<bos>", eos_token="<eos>", chat_template=TEMPLATE
    )
    wrapped.save_pretrained(folder / "hf")
    narrow = torch.bfloat16 if family == "gemma4" else torch.float16
    random_model(family).to(narrow).save_pretrained(folder / "hf")
    forms = {"hf": model, "gguf": random_model(family)}
    forms["mlx"] = write_mlx(family, folder / "hf", folder / "mlx")
    write_gguf(family, forms["gguf"], tokenizer, folder / "model.gguf")

    top = CONFIGS[family].get("top_k_experts") or CONFIGS[family]["num_experts_per_tok"]
    tokens = decisive_tokens(list(forms.values()), top)
    reference: dict[str, Any] = {"tokens": tokens, **text_cases(wrapped)}
    reference |= {name: scores(run(form, tokens), tokens) for name, form in forms.items()}
    prompt = torch.tensor([reference["chat_tokens"]])
    answer = model.generate(prompt, max_new_tokens=30, do_sample=False, repetition_penalty=1.5)
    reference["answer"] = wrapped.decode(answer[0, prompt.shape[1] :], skip_special_tokens=True)
    (folder / "reference.json").write_text(json.dumps(reference) + "\n")


def long_text(tokenizer: Any) -> list[int]:
    """Our own manual and code. It ends with new prose, and then with its own opening, which only
    attention across the whole text can foresee."""
    root = FIXTURES.parent.parent
    files = [*sorted(root.glob("docs/*.md")), *sorted(root.glob("crates/engine/src/*.rs"))]
    body = tokenizer.encode("\n".join(file.read_text(encoding="utf-8") for file in files))
    ending = tokenizer.encode(f"\n\n{PROSE}")[: LONG_TAIL // 2] + body[: LONG_TAIL // 2]
    return [*body[: LONG_LENGTH - LONG_TAIL], *ending]


def write_real_granite() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    tokens = tokenizer.encode(PROSE)
    reference = {
        "tokens": tokens,
        "hf": scores(run(model, tokens), tokens),
        **text_cases(tokenizer),
    }
    (FIXTURES / "real-granite.json").write_text(json.dumps(reference) + "\n")

    tokens = long_text(tokenizer)
    logits = model(torch.tensor([tokens]), logits_to_keep=LONG_TAIL + 1, use_cache=False).logits[0]
    reference = {"tokens": tokens, "hf": scores(logits, tokens[-LONG_TAIL - 1 :])}
    (FIXTURES / "real-granite-long.json").write_text(json.dumps(reference) + "\n")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    if sys.argv[1:] == ["granite"]:
        write_real_granite()
    else:
        for each_family in CONFIGS:
            write_family(each_family)
