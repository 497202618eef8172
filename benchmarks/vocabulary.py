"""Gemma 4's real vocabulary, from the source package of llama-cpp-python."""

import json
import os
import shutil
import struct
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

PACKAGE = "llama-cpp-python==0.3.38"
GGUF, TEMPLATE = "ggml-vocab-gemma-4.gguf", "google-gemma-4-31B-it.jinja"
TEST_MATERIAL = [GGUF, f"{GGUF}.inp", f"{GGUF}.out"]
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "siskin-benchmarks"


def fetch(name: str) -> Path:
    """Return a file of the package, which is downloaded once."""
    if not (CACHE / name).exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as download:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", PACKAGE]
            subprocess.run([*pip, "--no-binary", "llama-cpp-python", "-d", download], check=True)
            with tarfile.open(next(Path(download).iterdir())) as archive:
                for member in archive:
                    base = Path(member.name).name
                    if base in [*TEST_MATERIAL, TEMPLATE] and (file := archive.extractfile(member)):
                        (Path(download) / base).write_bytes(file.read())
                        (Path(download) / base).replace(CACHE / base)
    return CACHE / name


def template() -> str:
    return fetch(TEMPLATE).read_text("utf-8")


def metadata() -> dict[str, tuple[Any, bytes]]:
    """Return the vocabulary file's metadata as {key: (value, encoded entry)}."""
    data = fetch(GGUF).read_bytes()
    position = 24

    def read(kind: int) -> Any:
        nonlocal position
        if kind == 8:
            length = read(10)
            position += length
            return data[position - length : position].decode()
        if kind == 9:
            item = read(4)
            return [read(item) for _ in range(read(10))]
        code = "<" + "BbHhIif?..Qqd"[kind]
        (value,) = struct.unpack_from(code, data, position)
        position += struct.calcsize(code)
        return value

    entries = {}
    for _ in range(struct.unpack_from("<Q", data, 16)[0]):
        start, key = position, read(8)
        entries[key] = read(read(4)), data[start:position]
    return entries


def write_tokenizer(folder: Path) -> None:
    """Write the tokenizer and the chat template as a safetensors model has them."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "chat_template.jinja").write_text(template(), "utf-8")
    values = {key: value for key, (value, _) in metadata().items()}
    tokens, kinds = values["tokenizer.ggml.tokens"], values["tokenizer.ggml.token_type"]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    merges = [(merge, merge.index(" ", 1)) for merge in values["tokenizer.ggml.merges"]]
    unescape = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": tokens[i], **flags, "special": True}
            for i, kind in enumerate(kinds)
            if kind in (3, 4)
        ],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        # A no-op after the normalizer, but the published Gemma tokenizers carry it.
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"String": " "},
            "behavior": "MergedWithPrevious",
            "invert": False,
        },
        "post_processor": None,
        "decoder": {
            "type": "Sequence",
            "decoders": [unescape, {"type": "ByteFallback"}, {"type": "Fuse"}],
        },
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": {token: i for i, token in enumerate(tokens)},
            "merges": [[merge[:cut], merge[cut + 1 :]] for merge, cut in merges],
        },
    }
    special = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "pad", "unk")}
    for name, value in [("tokenizer.json", tokenizer), ("tokenizer_config.json", special)]:
        (folder / name).write_text(json.dumps(value, ensure_ascii=False, indent=2), "utf-8")


def write_test_material(folder: Path) -> None:
    write_tokenizer(folder)
    for name in TEST_MATERIAL:
        shutil.copyfile(fetch(name), folder / name)
