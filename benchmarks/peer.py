#!/usr/bin/env python3
"""Time llama.cpp on a GGUF file: a prompt of random tokens, then random tokens one at a time.

    pip install llama-cpp-python==0.3.38
    capped.py 2048 --cold model.gguf -- peer.py model.gguf     # paging through mmap
    peer.py model.gguf --resident                              # all in RAM, repacked

pip compiles it for this CPU. conda-forge's llama.cpp has no AVX2 and is no fair baseline.
"""

import argparse
import ctypes
import json
import os
import random
import sys
import time
from typing import Any

import llama_cpp as llama
import numpy as np

SILENT = llama.llama_log_callback(lambda *_: None)


class Peer:
    def __init__(
        self, path: str, resident: bool, threads: int, batch: int, context: int = 4096, **more: Any
    ) -> None:
        """`more` sets further fields of `llama_context_params`."""
        llama.llama_log_set(SILENT, None)
        llama.llama_backend_init()
        options = llama.llama_model_default_params()
        options.use_extra_bufts = resident
        options.load_mode = llama.LLAMA_LOAD_MODE_NONE if resident else llama.LLAMA_LOAD_MODE_MMAP
        model = llama.llama_model_load_from_file(os.fsencode(path), options)
        if not model:
            sys.exit(f"llama.cpp cannot load {path}")
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_ubatch = context, context, batch
        options.n_threads = options.n_threads_batch = threads
        options.swa_full = False
        for name, value in more.items():
            setattr(options, name, value)
        self.context = llama.llama_init_from_model(model, options)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def feed(self, tokens: list[int]) -> None:
        array = (llama.llama_token * len(tokens))(*tokens)
        if llama.llama_decode(self.context, llama.llama_batch_get_one(array, len(tokens))):
            sys.exit("llama_decode failed")

    def logits(self, tokens: list[int]) -> Any:
        """Feed the tokens, and return a row of logits for each."""
        array = (llama.llama_token * len(tokens))(*tokens)
        batch = llama.llama_batch_get_one(array, len(tokens))
        batch.logits = (ctypes.c_int8 * len(tokens))(*[True] * len(tokens))
        if llama.llama_decode(self.context, batch):
            sys.exit("llama_decode failed")
        rows = llama.llama_get_logits(self.context)
        return np.ctypeslib.as_array(rows, (len(tokens), self.vocabulary)).copy()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--resident", action="store_true")
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--gen-tokens", type=int, default=64)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--batch", type=int, default=512)
    arguments = parser.parse_args()

    started = time.monotonic()
    peer = Peer(arguments.model, arguments.resident, arguments.threads, arguments.batch)
    draw = random.Random(0)
    loaded = time.monotonic()
    peer.feed([draw.randrange(peer.vocabulary) for _ in range(arguments.prompt_tokens)])
    prefilled = time.monotonic()
    for _ in range(arguments.gen_tokens):
        peer.feed([draw.randrange(peer.vocabulary)])
    report = {
        "load_seconds": loaded - started,
        "prefill_tokens_per_second": arguments.prompt_tokens / (prefilled - loaded),
        "decode_tokens_per_second": arguments.gen_tokens / (time.monotonic() - prefilled),
    }
    print(json.dumps({key: round(value, 3) for key, value in report.items()}))
