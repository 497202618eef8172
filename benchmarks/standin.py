#!/usr/bin/env python3
"""Write a stand-in for a model: real shape and size, random weights.

    standin.py gguf OUT.gguf       Gemma 4 26B-A4B in Q4_0, 14.2 GB; llama.cpp runs it too
    standin.py mlx OUT_DIR         Gemma, laid out as mlx-community/gemma-4-26b-a4b-it-4bit
    standin.py assistant OUT.gguf  Gemma's drafter in Q4_0, 236 MB, for a folder `drafter` beside it
    standin.py tower OUT.gguf      Gemma's image encoder in F16, 1.2 GB, as an mmproj.gguf beside it
    standin.py qwen OUT.gguf       Qwen3.6 35B-A3B in Q4_0, 19.6 GB; llama.cpp runs it too
    standin.py flash-next OUT.gguf Qwen3.8-Flash-Next in Q2_0, 37 GB; llama.cpp runs it too
    standin.py vocabulary OUT_DIR  only the real tokenizers, with their test vectors

Both Gemmas hold exactly the same values. The text that a stand-in generates is noise, but its
routing has the skew and locality reported for the real model (routing.py measures that), so it is
valid for speed, memory and I/O. Needs numpy, and pip to fetch the vocabulary.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import vocabulary
from standins.assistant import write_assistant
from standins.flash_next import FlashNext
from standins.gemma import write_gemma
from standins.gemma_mlx import write_gemma_mlx
from standins.qwen import Qwen
from standins.tower import write_tower

WRITERS: dict[str, Callable[[Path], None]] = {
    "gguf": write_gemma,
    "mlx": write_gemma_mlx,
    "assistant": write_assistant,
    "tower": write_tower,
    "qwen": Qwen().write,
    "flash-next": FlashNext().write,
    "vocabulary": vocabulary.write_test_material,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("format", choices=WRITERS)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    WRITERS[arguments.format](arguments.output)
