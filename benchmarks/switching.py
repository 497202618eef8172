#!/usr/bin/env python3
"""Switch among models on one server, under a hard cap equal to its --memory (Linux, root).

    switching.py 700 granite/ model.gguf minilm/ --requests 1000

Each model is an install's folder, or a source that is installed first. One that makes embeddings is
asked for those. A fifth of the clients hang up: at once, while their model may be loading, or in
the middle of an answer. It fails if the server is killed, if a request is not answered with 200, or
if one request gets two different answers.
It then unloads the models, and prints what the process still holds.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from server import CHAT, Server
from verify import HERE, SISKIN

PROSE = (HERE.parent / "tests/fixtures/prose.txt").read_text("utf-8")


def install(model: Path, home: Path) -> str:
    name, environment = f"m{len(list(home.glob('models/*')))}", {"SISKIN_HOME": str(home)}
    if (model / "siskin.json").exists():
        (home / "models").mkdir(exist_ok=True)
        (home / "models" / name).symlink_to(model.resolve())
    else:
        subprocess.run([SISKIN, "pull", model, f"--name={name}"], env=environment, check=True)
    return name


class Clients:
    def __init__(self, server: Server, names: list[str]) -> None:
        self.server, self.names = server, names
        self.answers: dict[str, Any] = {}
        self.embedders = set(filter(self.embeds, names))

    def embeds(self, name: str) -> bool:
        with contextlib.closing(self.server.send("/api/show", {"model": name})) as connection:
            return "embedding" in json.load(connection.getresponse())["capabilities"]

    def send(self, number: int) -> str:
        draw = random.Random(number)
        text = PROSE[: draw.choice([20, 60, 200, 700])]
        body: dict[str, Any] = {"model": draw.choice(self.names)}
        if body["model"] in self.embedders:
            path, key, brief = "/v1/embeddings", "data", {}
            body["input"] = [text[start:] for start in range(draw.choice([1, 4, 16]))]
        else:
            path, key, brief = (
                CHAT,
                "choices",
                {"max_tokens": draw.choice([1, 4]), "logprobs": True},
            )
            body |= {"messages": [{"role": "user", "content": text}], "temperature": 0}
        if draw.random() < 0.2:
            with contextlib.closing(self.server.send(path, body | {"stream": True})) as connection:
                if draw.random() < 0.5:
                    connection.getresponse().readline()
                time.sleep(draw.random() / 20)
            return "hung up"
        body |= brief
        with contextlib.closing(self.server.send(path, body)) as connection:
            response = connection.getresponse()
            answer = json.load(response).get(key)
        if response.status == 200 and self.answers.setdefault(json.dumps(body), answer) != answer:
            return "another answer"
        return str(response.status)


def run(mib: int, models: list[Path], requests: int, clients: int, flags: list[str]) -> bool:
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as folder:
        home = Path(folder)
        names = [install(model, home) for model in models]
        with Server(None, home, "--device=cpu", *flags, cap_mib=mib) as server:
            with ThreadPoolExecutor(clients) as pool:
                outcomes = Counter(pool.map(Clients(server, names).send, range(requests)))
            unloads = sum(line.startswith("Unloaded") for line in server.log)
            for command in ["ps", "stop"]:
                subprocess.run([SISKIN, command], env={"SISKIN_HOME": folder}, check=True)
            print(f"with no model, the process holds {server.resident_mib()} MiB")
        print(f"{dict(outcomes)}, {unloads} unloads under {mib} MiB: {server.log[-1]}", end="")
    return set(outcomes) <= {"200", "hung up"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mib", type=int)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=6)
    arguments, more = parser.parse_known_args()
    sys.exit(not run(arguments.mib, arguments.models, arguments.requests, arguments.clients, more))
