#!/usr/bin/env python3
"""Run a command as on a machine with only MIB of memory, page cache included (Linux, root).

    capped.py 2048 --cold model.gguf -- COMMAND ...

Pages cached before the run are not charged to it, so name the model with --cold to drop them.
The last line on standard error is JSON: exit code, seconds, peak and bytes read from storage.
"""

import argparse
import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path


def drop_from_page_cache(path: Path) -> None:
    for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        descriptor = os.open(file, os.O_RDONLY)
        os.fdatasync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def own_cgroup() -> tuple[Path, str, str]:
    """Return this process's memory cgroup, with the names of its limit and peak files."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    groups = dict(line.split(":", 2)[1:] for line in lines)
    if "memory" in groups:
        folder = Path("/sys/fs/cgroup/memory" + groups["memory"])
        return folder, "memory.limit_in_bytes", "memory.max_usage_in_bytes"
    return Path("/sys/fs/cgroup" + groups[""]), "memory.max", "memory.peak"


def run_capped(mib: int, command: list[str]) -> dict[str, float]:
    parent, limit, peak = own_cgroup()
    group = parent / f"capped-{os.getpid()}"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwind: end the command, tidy up
    group.mkdir()
    try:
        if not (group / limit).exists():
            sys.exit("no memory controller here; try `systemd-run --scope -p MemoryMax=...`")
        (group / limit).write_text(str(mib << 20))
        start = time.monotonic()
        code = subprocess.call(command, preexec_fn=lambda: (group / "cgroup.procs").write_text("0"))
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return {
            "exit": code,
            "seconds": round(time.monotonic() - start, 2),
            "peak_with_page_cache_mib": int((group / peak).read_text()) >> 20,
            "peak_rss_mib": usage.ru_maxrss >> 10,
            "read_mib": usage.ru_inblock >> 11,
        }
    finally:
        while members := (group / "cgroup.procs").read_text().split():
            for pid in members:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            time.sleep(0.05)
        group.rmdir()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mib", type=int)
    parser.add_argument("--cold", type=Path, action="append", default=[])
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments = parser.parse_args(sys.argv[1:split])
    if not sys.argv[split + 1 :]:
        parser.error("give the command after --")
    for path in arguments.cold:
        drop_from_page_cache(path)
    report = run_capped(arguments.mib, sys.argv[split + 1 :])
    print(json.dumps(report), file=sys.stderr)
    sys.exit(report["exit"] != 0)
