#!/usr/bin/env python3
"""Write the tiny random models in tests/fixtures, and what other engines compute from them.

    pip install -r scripts/requirements.txt
    scripts/make_fixtures.py                 # every tiny model, and formats.gguf
    scripts/make_fixtures.py llama formats   # only these
    scripts/make_fixtures.py real-granite    # references for a trained model: see WRITERS

Each family is written by transformers, by mlx-lm, and by llama.cpp's converter and quantizer.
A family is an entry in fixtures/families.py, with its config in fixtures/configs.py.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from fixtures.drafters import write_drafters
from fixtures.embeddings import write_embeddings, write_trained_embeddings
from fixtures.families import FAMILIES
from fixtures.formats import write_formats
from fixtures.real import REPOSITORIES, write_real
from fixtures.split import write_split
from fixtures.tiny import write_family
from fixtures.vision import write_smolvlm, write_vision

WRITERS: dict[str, Callable[[], None]] = {
    "formats": write_formats,
    **{name: partial(write_family, name) for name in FAMILIES},
    "split": write_split,
    "drafters": write_drafters,
    "vision": write_vision,
    "embeddings": write_embeddings,
    "real-smolvlm": write_smolvlm,
    "real-embeddings": write_trained_embeddings,
    **{name: partial(write_real, name) for name in REPOSITORIES},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="name")
    names = parser.parse_args().names or [name for name in WRITERS if not name.startswith("real-")]
    if unknown := set(names) - set(WRITERS):
        parser.error(f"there is no fixture {unknown.pop()}")

    torch.set_grad_enabled(False)
    for name in names:
        WRITERS[name]()
