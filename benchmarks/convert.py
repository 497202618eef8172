#!/usr/bin/env python3
"""Download a model, and make GGUF files of it with llama.cpp's converter and quantizer.

    convert.py ibm-granite/granite-3.1-1b-a400m-instruct Q4_K_M=small.gguf Q8_0=large.gguf

The converter needs torch, transformers and sentencepiece.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import llama_source
from quantize import quantize


def convert(repository: str, outputs: dict[str, Path]) -> None:
    """Write a file for each mix."""
    from huggingface_hub import snapshot_download  # only a machine that converts needs it

    source = snapshot_download(repository, allow_patterns=["*.json", "*.jinja", "*.safetensors"])
    converter = llama_source.folder() / "convert_hf_to_gguf.py"
    with tempfile.TemporaryDirectory(dir=next(iter(outputs.values())).parent) as folder:
        exact = Path(folder) / "model.gguf"
        flags = ["--outfile", str(exact), "--outtype", "bf16", "--model-name", repository]
        subprocess.run([sys.executable, converter, source, *flags], check=True)
        for mix, output in outputs.items():
            quantize(exact, output, mix)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("repository")
    parser.add_argument("outputs", nargs="+", metavar="MIX=FILE")
    arguments = parser.parse_args()
    pairs = (output.partition("=") for output in arguments.outputs)
    convert(arguments.repository, {mix: Path(path) for mix, _, path in pairs})
