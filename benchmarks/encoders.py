#!/usr/bin/env python3
"""Time Siskin's encoders against llama.cpp's on the same file, in alternating order.

    encoders.py embeddings MODEL.gguf
    encoders.py image MODEL.gguf --peer llama-mtmd-cli --cap 2048    # with mmproj.gguf beside it

Siskin's embeddings come through its server, and llama.cpp's from its library. An image's time is that of
decoding, resizing, loading the encoder and running it for Siskin, and only of running it for llama.cpp.
"""

import argparse
import base64
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from server import Server
from verify import HERE

FIXTURES = HERE.parent / "tests" / "fixtures"
PICTURE = FIXTURES / "vision" / "triangle.png"
# The characters of a query and of a passage, and how many of each a request has.
TEXTS = {"one query": (50, 1), "256 queries": (50, 256), "64 passages": (900, 64)}


def compare(name: str, arms: dict[str, Callable[[], float]], rounds: int) -> None:
    seconds: dict[str, list[float]] = {arm: [] for arm in arms}
    for turn in range(rounds):
        for arm in reversed(arms) if turn % 2 else arms:
            seconds[arm].append(arms[arm]())
    medians = {arm: round(statistics.median(each), 5) for arm, each in seconds.items()}
    print(json.dumps({"test": name, "median_seconds": medians}), flush=True)


def timed(work: Callable[[], object]) -> float:
    # The other engine's threads spin for a while after their work.
    time.sleep(0.2)
    start = time.monotonic()
    work()
    return time.monotonic() - start


def embeddings(model: Path, home: Path, flags: list[str], rounds: int) -> None:
    from llama_cpp import Llama  # the images' peer is a program

    prose, threads = (FIXTURES / "prose.txt").read_text(), os.cpu_count()
    peer = Llama(
        str(model), embedding=True, n_threads=threads, n_threads_batch=threads, verbose=False
    )
    with Server(model, home, *flags) as server:

        def ask(texts: list[str]) -> None:
            body = {"input": texts, "encoding_format": "base64"}
            answer = json.load(server.send("/v1/embeddings", body).getresponse())
            assert len(answer["data"]) == len(texts), answer

        def test(name: str, texts: list[str]) -> None:
            arms = {
                "siskin": lambda: timed(lambda: ask(texts)),
                "llama.cpp": lambda: timed(lambda: peer.embed(texts)),
                "llama.cpp, one by one": lambda: timed(lambda: [peer.embed(it) for it in texts]),
            }
            compare(name, arms, rounds)

        for name, (length, count) in TEXTS.items():
            test(name, [prose[7 * at :][:length] for at in range(count)])


def logged(pattern: str, log: str) -> float:
    found = re.search(pattern, log)
    assert found, log[-2000:]
    return float(found[1])


def image(model: Path, home: Path, flags: list[str], rounds: int, cap: int, peer: str) -> None:
    def ours() -> float:
        address = f"data:image/png;base64,{base64.b64encode(PICTURE.read_bytes()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": address}}]
        with Server(model, home, *flags, "--vision", "--prompt-cache=off", cap_mib=cap) as server:
            server.ask({"messages": [{"role": "user", "content": content}], "max_tokens": 1})
        print(*server.log[-4:], sep="", end="")
        return logged(r"took ([\d.]+) s to encode", "".join(server.log))

    def theirs() -> float:
        files = ["-m", model, "--mmproj", model.with_name("mmproj.gguf"), "--image", PICTURE]
        tokens = ["--image-min-tokens", "260", "--image-max-tokens", "280"]
        rest = ["-p", "?", "-n", "1", "-c", "1024", "--jinja", "--no-warmup", "-v"]
        command = [peer, *map(str, files), *tokens, *rest, "-t", str(os.cpu_count())]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        return logged(r"encod\w+ (?:done )?in (\d+) ms", log) / 1000

    compare("one image", {"siskin": ours} | ({"llama.cpp": theirs} if peer else {}), rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("test", choices=["embeddings", "image"])
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cap", type=int, default=0, metavar="MIB", help="for Siskin's image")
    parser.add_argument("--peer", default="", metavar="PROGRAM")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        shared = (given.model, Path(folder), [f"--device={given.device}"], given.rounds)
        if given.test == "image":
            image(*shared, given.cap, given.peer)
        else:
            embeddings(*shared)
