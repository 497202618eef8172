#!/usr/bin/env python3
"""Run suites of benchmarks, alternating their arms, and report the medians.

    targets     Siskin against llama.cpp, resident and capped
    ladder      both engines at the other caps of the chart
    lookahead   prefetching, on and off, on the stand-in and on trained Granite
    drafts      the assistant at its real cost and a simulated rate of acceptance; cached routing
    formats     both engines on Q4_K_M files of trained Granite and of the stand-in, resident
    qwen        both engines on the stand-in for Qwen, capped
    cores       the thread counts and kernels of a large machine
    long        a prompt that fills a context of 32,768 tokens in 2 GiB
    gpu         CUDA and Vulkan on an NVIDIA card; it is not run unless named

Models are written to FOLDER as they are needed, and results gather in FOLDER/results.jsonl.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import report
import standin
from capped import drop_from_page_cache
from verify import HERE, SISKIN


@dataclass
class Arm:
    name: str
    command: list[str]
    model: str = "gguf"
    cap_mib: int | None = None
    environment: dict[str, str] = field(default_factory=dict)


def peer(mib: int | None, name: str = "llama.cpp", model: str = "gguf") -> Arm:
    flags = [] if mib else ["--resident"]
    command = [sys.executable, str(HERE / "peer.py"), *flags]
    return Arm(f"{name} {mib or 'resident'}", command, model, mib)


def siskin(name: str, mib: int | None, flags: str = "", model: str = "gguf", **more: str) -> Arm:
    given = ["--json", *flags.split()]
    given += [] if mib or "--warm" in given else ["--warm"]
    memory = f"{mib}MiB" if mib else "16GiB"
    for flag, default in [("--memory", memory), ("--context", "4096"), ("--device", "cpu")]:
        given += [] if flag in given else [flag, default]
    return Arm(f"{name} {mib or 'resident'}", [SISKIN, "bench", *given], model, mib, more)


def llama_bench(program: Path) -> Arm:
    """Any build of llama.cpp, or of a fork, with the model resident."""
    command = [sys.executable, str(HERE / "llama_bench.py"), str(program)]
    return Arm(f"{program} resident", command)


def both_engines(model: str, mib: int | None, flags: str = "") -> list[Arm]:
    return [siskin(model, mib, flags, model), peer(mib, f"llama.cpp {model}", model)]


GRANITE_REPOSITORY = "ibm-granite/granite-3.1-1b-a400m-instruct"
OFF = {"SISKIN_LOOKAHEAD": "off"}
SHORT = "--prompt-tokens 32 --gen-tokens 32"
GRANITE = "--context 1024 --prompt-tokens 64 --gen-tokens 128"
DRAFTS = "--prompt-tokens 32 --gen-tokens 128"
ON_A_CARD = "--warm --prompt-tokens 1047 --draft off"
DRAFTS_ON_A_CARD = "--prompt-tokens 1047 --gen-tokens 512 --draft-acceptance 0.8"
SUITES = {
    "targets": [
        siskin("mlx", None, model="mlx"),
        siskin("gguf", None),
        peer(None),
        siskin("gguf", 2048),
        siskin("mlx", 2048, model="mlx"),
        siskin("gguf", 1024, "--context 2048"),
        peer(2048),
        siskin("at 100", None, "--prompt-tokens 100"),
        siskin("at 4000", None, "--prompt-tokens 4000"),
    ],
    "ladder": [arm for mib in (4096, 8192) for arm in (siskin("gguf", mib), peer(mib))],
    "lookahead": [
        siskin("prefetching", 2048, SHORT),
        siskin("not prefetching", 2048, SHORT, "gguf", **OFF),
        siskin("granite prefetching", 600, GRANITE, "granite"),
        siskin("granite not prefetching", 600, GRANITE, "granite", **OFF),
    ],
    "drafts": [
        *(siskin("no drafts", mib, f"{DRAFTS} --draft off --warm") for mib in (None, 8192)),
        *(siskin("no drafts", mib, f"{DRAFTS} --draft off --context 2048") for mib in (2048, 1024)),
        *(
            siskin("80%", mib, f"{DRAFTS} --draft-acceptance 0.8 --warm", "drafted")
            for mib in (None, 8192)
        ),
        *(
            siskin("80%", mib, f"{DRAFTS} --draft-acceptance 0.8 --context 2048", "drafted")
            for mib in (2048, 1024)
        ),
        siskin("30%", None, f"{DRAFTS} --draft-acceptance 0.3", "drafted"),
        siskin("cached routing", 2048, f"{DRAFTS} --routing cached --context 2048"),
    ],
    "formats": both_engines("granite-Q4_K_M", None)
    + both_engines("standin-Q4_K_M", None, "--memory 18GiB"),
    "qwen": both_engines("qwen", 2048),
    "cores": [
        siskin("gguf", None),
        siskin("mlx", None, model="mlx"),
        *(siskin(f"{count} threads", None, f"--threads {count}") for count in (8, 4)),
        *(siskin(name, None, "", "gguf", SISKIN_KERNELS=name) for name in ("avx-vnni", "avx2")),
        siskin("gguf", 2048),
        siskin("gguf", 1024, "--context 2048"),
        siskin("prefetching", 2048, f"{SHORT} --threads 4"),
        siskin("not prefetching", 2048, f"{SHORT} --threads 4", "gguf", **OFF),
    ],
    "long": [siskin("at 32700", 2048, "--context 32768 --prompt-tokens 32700")],
    "gpu": [
        siskin(
            f"{device} {size}{name}",
            mib,
            f"--device {device} --gpu-memory {size} {ON_A_CARD} {flags}",
        )
        for device in ("cuda", "vulkan")
        for size, name, mib, flags in [
            ("24GiB", "", None, "--gen-tokens 512"),
            ("24GiB", ", 8 requests", None, "--gen-tokens 128 --concurrency 8"),
            ("6GiB", "", None, "--gen-tokens 512"),
            ("6GiB", ", long context", None, "--gen-tokens 512 --context 131072"),
            ("4GiB", "", 2048, "--gen-tokens 48 --io direct"),
        ]
    ]
    + [siskin("cuda 80%", None, f"--device cuda {DRAFTS_ON_A_CARD}", "drafted")],
}


def run_script(name: str, *arguments: str | Path) -> None:
    """In a process of its own, as only some machines have llama.cpp or the converter's needs."""
    subprocess.run([sys.executable, HERE / name, *arguments], stdout=sys.stderr, check=True)


def with_assistant(work: Path) -> Path:
    """The stand-in once more, as a hard link, in a folder that has its drafter."""
    path, drafter = work / "drafted" / "standin.gguf", work / "drafted" / "drafter"
    if not path.exists():
        drafter.mkdir(parents=True, exist_ok=True)
        standin.WRITERS["assistant"](drafter / "assistant.gguf")
        path.hardlink_to(model_path("gguf", work))
    return path


def model_path(kind: str, work: Path) -> Path:
    """Make the model if it is not there. An interrupted one leaves nothing under its name."""
    if kind == "drafted":
        return with_assistant(work)
    names = {"gguf": "standin.gguf", "mlx": "models/mlx", "granite": "models/granite"}
    path = work / names.get(kind, f"{kind}.gguf")
    if path.exists():
        return path
    with tempfile.TemporaryDirectory(dir=work) as folder:
        partial = Path(folder) / "model"
        if kind in standin.WRITERS:
            standin.WRITERS[kind](partial)
        elif kind == "standin-Q4_K_M":
            run_script("quantize.py", model_path("gguf", work), partial, "Q4_K_M")
        elif kind == "granite-Q4_K_M":
            run_script("convert.py", GRANITE_REPOSITORY, f"Q4_K_M={partial}")
        if path.suffix == ".gguf":
            partial.rename(path)
        else:
            pull = [SISKIN, "pull", str(partial) if kind == "mlx" else kind, "--name", kind]
            subprocess.run(pull, env={**os.environ, "SISKIN_HOME": str(work)}, check=True)
    return path


def stolen_seconds() -> float:
    """The time for which a hypervisor has kept this machine's cores from running."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


@contextmanager
def watching_card(readings: list[int]) -> Iterator[None]:
    """Gather the MiB in use on the first NVIDIA card, five times a second."""
    query = ["--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    readings.append(int(subprocess.check_output(["nvidia-smi", *query])))
    with subprocess.Popen(["nvidia-smi", *query, "--loop-ms=200"], stdout=subprocess.PIPE) as watch:
        try:
            yield
        finally:
            watch.terminate()
        readings.extend(map(int, watch.communicate()[0].split()))


def measure(arm: Arm, model: Path, capped: bool) -> dict[str, Any]:
    command = [*arm.command, str(model)]
    if arm.cap_mib:
        drop_from_page_cache(model)
        if capped:
            command = [sys.executable, str(HERE / "capped.py"), str(arm.cap_mib), "--", *command]
    stolen = stolen_seconds()
    card: list[int] = []
    with (
        watching_card(card) if "--gpu-memory" in command else nullcontext(),
        subprocess.Popen(command, env=os.environ | arm.environment, stdout=subprocess.PIPE) as run,
    ):
        output = run.stdout.read() if run.stdout else b""
        _, status, usage = os.wait4(run.pid, 0)
    if status:
        sys.exit(f"{arm.name} failed")
    return {
        **json.loads(output),
        "arm": arm.name,
        "peak_rss_mib": usage.ru_maxrss >> 10,
        "stolen_seconds": stolen_seconds() - stolen,
        **({"peak_card_mib": max(card) - card[0]} if card else {}),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("suites", nargs="*", metavar="suite")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--uncapped", action="store_true", help="where there are no control groups")
    parser.add_argument(
        "--llama-bench",
        type=Path,
        action="append",
        default=[],
        metavar="PROGRAM",
        help="a further peer for the targets suite; may be given more than once",
    )
    arguments = parser.parse_args()
    SUITES["targets"] += map(llama_bench, arguments.llama_bench)
    names = arguments.suites or [name for name in SUITES if name != "gpu"]
    if unknown := set(names) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")

    arguments.folder.mkdir(parents=True, exist_ok=True)
    results = arguments.folder / "results.jsonl"
    for arms in (SUITES[name] for name in names):
        models = {arm.model: model_path(arm.model, arguments.folder) for arm in arms}
        for turn in range(arguments.rounds):
            for arm in reversed(arms) if turn % 2 else arms:
                print(f"round {turn + 1}: {arm.name}", file=sys.stderr)
                result = measure(arm, models[arm.model], not arguments.uncapped)
                with results.open("a") as file:
                    print(json.dumps(result), file=file)
    report.write(results)
