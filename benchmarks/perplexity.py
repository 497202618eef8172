#!/usr/bin/env python3
"""Compare Siskin's perplexity with llama.cpp's, on the same GGUF file and the same tokens.

    convert.py ibm-granite/granite-3.1-1b-a400m-instruct Q4_K_M=granite.gguf
    perplexity.py granite.gguf

The text is the start of our own documentation. Fails if the two differ by more than 2%.
Anything after the model goes to `siskin score`.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile

import llama_cpp as llama
import numpy as np
from peer import Peer
from verify import HERE, SISKIN

TOKENS, BATCH, TOLERANCE = 2048, 512, 0.02


def text_tokens(peer: Peer) -> list[int]:
    pages = [HERE.parent / "tests/fixtures/prose.txt", *sorted(HERE.parent.glob("docs/*.md"))]
    text = b"\n".join(page.read_bytes() for page in pages)
    vocabulary = llama.llama_model_get_vocab(llama.llama_get_model(peer.context))
    tokens = (llama.llama_token * (len(text) + 2))()
    count = llama.llama_tokenize(vocabulary, text, len(text), tokens, len(tokens), True, False)
    if count < TOKENS:
        sys.exit(f"the text has only {count} tokens")
    return list(tokens[:TOKENS])


def peer_logprobs(peer: Peer, tokens: list[int]) -> list[float]:
    logprobs = []
    for at in range(0, len(tokens), BATCH):
        rows = peer.logits(tokens[at : at + BATCH])
        # Nothing follows the last token.
        for row, following in zip(rows, tokens[at + 1 :], strict=False):
            row -= row.max()
            logprobs.append(float(row[following] - np.log(np.exp(row).sum())))
    return logprobs


def siskin_logprobs(model: str, tokens: list[int], flags: list[str]) -> list[float]:
    with tempfile.NamedTemporaryFile("w") as file:
        print(tokens, file=file, flush=True)
        command = [SISKIN, "score", model, "--tokens", file.name, *flags]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit("siskin score failed")
    return list(json.loads(done.stdout)["logprobs"])


def perplexity(logprobs: list[float]) -> float:
    return math.exp(-sum(logprobs) / len(logprobs))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    arguments, others = parser.parse_known_args()

    peer = Peer(arguments.model, False, os.cpu_count() or 1, BATCH, context=TOKENS)
    tokens = text_tokens(peer)
    ours = perplexity(siskin_logprobs(arguments.model, tokens, others))
    theirs = perplexity(peer_logprobs(peer, tokens))
    difference = ours / theirs - 1
    print(f"{len(tokens)} tokens: llama.cpp {theirs:.3f}, Siskin {ours:.3f} ({difference:+.2%})")
    sys.exit(not abs(difference) <= TOLERANCE)
