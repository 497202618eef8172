#!/usr/bin/env python3
"""Measure `siskin serve`. Each run prints a line of JSON.

    turns     the time to the first token of a 2,000-token conversation's second turn
    crowd     8 short requests at once, against the same 8 one after another
    soak      500 mixed requests, with hang-ups and malformed ones; fails on a 500 or a hang

Further flags go to the server. --cap runs it under capped.py, with that budget.
"""

import argparse
import collections
import json
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from server import CHAT, PATIENCE, Server
from verify import HERE

Start = Callable[[Path], Server]
Json = dict[str, Any]
PROSE = (HERE.parent / "tests/fixtures/prose.txt").read_text("utf-8")
SENTENCES = re.split(r"(?<=[.?!])\s+", PROSE.strip())
READING_SECONDS = 5


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def long_message(server: Server, tokens: int) -> Json:
    draw, text = random.Random(1), ""
    while True:
        text += draw.choice(SENTENCES) + " "
        counted = server.send("/v1/messages/count_tokens", {"messages": [user(text)]})
        if json.load(counted.getresponse())["input_tokens"] >= tokens:
            return user(text + "\nWhat is this about?")


def turns(start: Start, home: Path, _round: int) -> Json:
    """Each timed request asks for one token. The cold one is the second turn itself."""
    results: Json = {}

    def first_turn(server: Server) -> list[Json]:
        messages = [long_message(server, 1950)]
        _, answer = server.ask({"messages": messages, "max_tokens": 16, "temperature": 0})
        return [*messages, answer["choices"][0]["message"], user("Say it in three words.")]

    def timed(name: str, server: Server, messages: list[Json]) -> None:
        seconds, answer = server.ask({"messages": messages, "max_tokens": 1})
        results[f"{name}_seconds"] = round(seconds, 3)
        results[f"{name}_reused"] = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
        results["prompt_tokens"] = answer["usage"]["prompt_tokens"]

    with start(home / "at_once") as server:
        timed("at_once", server, first_turn(server))
    with start(home / "warm") as server:
        messages = first_turn(server)
        time.sleep(READING_SECONDS)
        timed("warm", server, messages)
    with start(home / "restarted") as server:
        messages = first_turn(server)
        time.sleep(READING_SECONDS)
    with start(home / "restarted") as server:
        results["disk_mib"] = sum(it.stat().st_size for it in home.glob("restarted/*/*")) >> 20
        timed("restarted", server, messages)
    with start(home / "cold") as server:
        timed("cold", server, messages)
    for name in ["at_once", "warm", "restarted"]:
        results[f"{name}_gain"] = round(results["cold_seconds"] / results[f"{name}_seconds"], 1)
    return results


def crowd(start: Start, home: Path, turn: int) -> Json:
    """Each arm has a new server. Sampling keeps a model's output from looping."""
    bodies = [
        {"messages": [user(sentence)], "max_tokens": 32, "temperature": 1, "seed": seed}
        for seed, sentence in enumerate(SENTENCES[:8])
    ]
    speeds = {}
    for workers in [8, 1] if turn % 2 else [1, 8]:
        with start(home / str(workers)) as server, ThreadPoolExecutor(workers) as pool:
            began = time.monotonic()
            usages = [answer["usage"] for _, answer in pool.map(server.ask, bodies)]
            tokens = sum(usage["completion_tokens"] for usage in usages)
            speeds[workers] = tokens / (time.monotonic() - began)
    return {
        "prompt_tokens": sum(usage["prompt_tokens"] for usage in usages),
        "one_by_one": round(speeds[1], 2),
        "together": round(speeds[8], 2),
        "gain": round(speeds[8] / speeds[1], 2),
    }


def mixed_request(draw: random.Random) -> tuple[str, Any]:
    """A turn of one of twelve conversations, in any protocol, and sometimes spoiled."""
    chat = random.Random(draw.randrange(12))
    roles = ["user", "assistant"] * draw.randrange(4)
    messages = [{"role": role, "content": " ".join(chat.sample(SENTENCES, 2))} for role in roles]
    messages.append(user(draw.choice(SENTENCES)))
    schema = {"type": "object", "properties": {f"n{draw.randrange(999)}": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "count", "parameters": schema}}]
    shaped = {"type": "json_schema", "json_schema": {"name": "count", "schema": schema}}
    kinds: list[tuple[str, Json]] = [
        (CHAT, {"messages": messages, "logprobs": True, "top_logprobs": 5}),
        (CHAT, {"messages": messages[-1:], "tools": tools, "tool_choice": "required"}),
        (CHAT, {"messages": messages, "response_format": shaped}),
        ("/v1/completions", {"prompt": messages[-1]["content"], "stop": "."}),
        ("/v1/responses", {"input": messages}),
        ("/v1/messages", {"messages": messages}),
    ]
    path, body = draw.choice(kinds)
    tokens = draw.randrange(1, 16)
    body |= {"max_tokens": tokens, "max_output_tokens": tokens, "stream": draw.random() < 0.5}
    overlong = PROSE * 300
    spoiled = [
        json.dumps(body).encode()[: draw.randrange(60)],
        body | {draw.choice(sorted(body)): {"type": [None]}},
        body | {"messages": [user(overlong)], "input": overlong, "prompt": overlong},
        b"[" * 10_000,
        b" " * (5 << 20),
        draw.randbytes(200),
    ]
    return path, draw.choice(spoiled) if draw.random() < 0.2 else body


def soak(start: Start, home: Path, _round: int) -> Json:
    def one(seed: int) -> str:
        draw = random.Random(seed)
        connection = server.send(*mixed_request(draw))
        if draw.random() < 0.15:
            time.sleep(draw.random() * 2)
            connection.close()
            return "hung up"
        response = connection.getresponse()
        failed = b'"error":{' in response.read() and response.status == 200
        return "failed" if failed else str(response.status)

    outcomes: collections.Counter[str] = collections.Counter()
    resident = []
    with start(home) as server, ThreadPoolExecutor(12) as pool:
        for first in range(0, 500, 50):
            outcomes.update(pool.map(one, range(first, first + 50)))
            deadline = time.monotonic() + PATIENCE
            while server.metric("requests_running") + server.metric("requests_waiting"):
                time.sleep(0.1)
                if time.monotonic() > deadline:
                    sys.exit("a request hangs")
            resident.append(server.resident_mib())
        reused = server.metric("cached_tokens_total") / server.metric("prompt_tokens_total")
    if set(outcomes) - {"200", "400", "413", "429", "hung up"}:
        sys.exit(f"some requests failed: {outcomes}")
    cap = json.loads(server.log[-1]) if server.log[-1].startswith("{") else {}
    return {"outcomes": outcomes, "resident_mib": resident, "reused": round(reused, 2), **cap}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    suites = {"turns": turns, "crowd": crowd, "soak": soak}
    parser.add_argument("suite", choices=suites)
    parser.add_argument("model", type=Path)
    parser.add_argument("--cap", type=int, metavar="MIB")
    parser.add_argument("--rounds", type=int, default=1)
    arguments, flags = parser.parse_known_args()

    def serve(home: Path) -> Server:
        return Server(arguments.model, home, *flags, cap_mib=arguments.cap)

    for turn in range(arguments.rounds):
        # Beside the model, since the system's folder for these may be in memory.
        with tempfile.TemporaryDirectory(dir=arguments.model.parent) as folder:
            print(json.dumps(suites[arguments.suite](serve, Path(folder), turn)), flush=True)
