#!/usr/bin/env python3
"""Quantize a GGUF file with llama.cpp's quantizer, even one that is quantized already.

quantize.py standin.gguf standin-Q4_K_M.gguf Q4_K_M
"""

import argparse
import os
import sys
from collections.abc import Mapping
from pathlib import Path

import llama_cpp as llama

# The quantizer would otherwise hold a whole stack of experts as f32.
BUFFER_BYTES = 1 << 30


def quantize(source: Path, output: Path, mix: str, overrides: Mapping[str, int] = {}) -> None:
    """`overrides` gives a ggml type to the tensors that each pattern is the first to match."""
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{mix}")
    options.allow_requantize = True
    options.max_buf_size = BUFFER_BYTES
    # An empty entry ends the list.
    entries = [(pattern.encode(), kind) for pattern, kind in overrides.items()]
    options.tt_overrides = (llama.llama_model_tensor_override * (len(entries) + 1))(*entries)
    if llama.llama_model_quantize(os.fsencode(source), os.fsencode(output), options):
        sys.exit(f"llama.cpp cannot quantize {source}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("mix", help="such as Q4_K_M or Q8_0")
    arguments = parser.parse_args()
    quantize(arguments.source, arguments.output, arguments.mix)
