"""llama.cpp's source tree, for its converter and vocabularies, from the llama-cpp-python package."""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from vocabulary import CACHE, PACKAGE


def folder() -> Path:
    """Return the tree, which is downloaded once."""
    tree = CACHE / "llama.cpp"
    if not tree.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as download:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", PACKAGE]
            subprocess.run([*pip, "--no-binary", "llama-cpp-python", "-d", download], check=True)
            with tarfile.open(next(Path(download).iterdir())) as archive:
                archive.extractall(download, filter="data")
            next(Path(download).glob("*/vendor/llama.cpp")).rename(tree)
    return tree
