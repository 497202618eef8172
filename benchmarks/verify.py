#!/usr/bin/env python3
"""Check the full-size stand-in against its f32 reference, under a hard cap of 2 GiB (Linux, root).

    verify.py gguf MODEL.gguf    runs it in place
    verify.py uncapped MODEL     runs it in place, where there are no control groups
    verify.py mlx MODEL_DIR      pulls it from a hub on this machine, as `standin`, and runs that

Anything after these goes to `siskin score`.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, BinaryIO

HERE = Path(__file__).resolve().parent
SISKIN = os.environ.get("SISKIN", str(HERE.parent / "target/release/siskin"))
# Thirty random layers amplify rounding, because near-ties in the routers flip. llama.cpp is off
# by 0.35 with 62% of top tokens equal; unrelated output would be off by about 2.7.
MEAN_ERROR, SAME_TOP, TAIL = 0.45, 0.5, 150
PULL_MIB = 200


class Hub(BaseHTTPRequestHandler):
    """Serves ranges of one folder's files, under any repository's name."""

    def __init__(self, folder: Path, *arguments: Any) -> None:
        self.folder = folder
        super().__init__(*arguments)

    def do_GET(self) -> None:
        path = self.folder / self.path.rsplit("/", 1)[-1]
        if not path.is_file():
            return self.send_error(404)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{last}/{path.stat().st_size}")
        self.send_header("Content-Length", str(last + 1 - first))
        self.end_headers()
        with path.open("rb") as file:
            self.send_part(file, first, last + 1 - first)

    def send_part(self, file: BinaryIO, start: int, length: int) -> None:
        self.connection.sendfile(file, start, length)

    def log_message(self, *_: Any) -> None:
        pass


def capped(mib: int, command: list[str], cold: Path | None = None) -> tuple[str, dict[str, float]]:
    """Return a command's output, and what capped.py measured."""
    cap = [
        sys.executable,
        str(HERE / "capped.py"),
        str(mib),
        *(["--cold", str(cold)] if cold else []),
    ]
    done = subprocess.run([*cap, "--", *command], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout, json.loads(done.stderr.splitlines()[-1])


def uncapped(command: list[str]) -> tuple[str, str]:
    """Return a command's output, and a digest that runs with equal results share."""
    output = subprocess.check_output(command)
    return output.decode(), f"SHA-256 {hashlib.sha256(output).hexdigest()[:16]}"


def pull(folder: Path) -> dict[str, float]:
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Hub, folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        usage = capped(2048, [SISKIN, "pull", "local/standin", "--name", "standin"])[1]
        server.shutdown()
    return usage


def matches(model: str, run: Callable[[list[str]], tuple[str, object]], flags: list[str]) -> bool:
    reference = json.loads((HERE / "standin-reference.json").read_text())
    with tempfile.NamedTemporaryFile("w") as tokens:
        print(reference["tokens"], file=tokens, flush=True)
        limits = ["--context", "4096", *([] if "--memory" in flags else ["--memory", "2GiB"])]
        output, usage = run([SISKIN, "score", model, "--tokens", tokens.name, *limits, *flags])
    score = json.loads(output)
    errors = [abs(a - b) for a, b in zip(score["logprobs"], reference["logprobs"], strict=True)]
    same = [a == b for a, b in zip(score["top"], reference["top"], strict=True)]
    mean, tail, top = (sum(values) / len(values) for values in [errors, errors[-TAIL:], same])
    print(
        f"score: mean error {mean:.3f}, over the last {TAIL} {tail:.3f}, same top {top:.1%}; {usage}"
    )
    return bool(max(mean, tail) <= MEAN_ERROR and top >= SAME_TOP)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("format", choices=["gguf", "uncapped", "mlx"])
    parser.add_argument("model", type=Path)
    arguments, others = parser.parse_known_args()
    if arguments.format == "uncapped":
        sys.exit(not matches(str(arguments.model), uncapped, others))
    if arguments.format == "gguf":
        cold = partial(capped, 2048, cold=arguments.model)
        sys.exit(not matches(str(arguments.model), cold, others))
    pulled = pull(arguments.model)
    print(f"pull: {pulled}")
    agrees = matches("standin", partial(capped, 2048), others)
    sys.exit(not agrees or pulled["peak_with_page_cache_mib"] >= PULL_MIB)
