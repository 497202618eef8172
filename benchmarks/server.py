"""Start `siskin serve`, or without a model `siskin app`, and talk to it."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, Self

from verify import HERE, SISKIN

CHAT = "/v1/chat/completions"
# For something that must happen. It is no measure of speed.
PATIENCE = 900


class Server:
    """A server on a free port of loopback, with its prompt cache in `home`."""

    def __init__(
        self, model: Path | None, home: Path, *flags: str, cap_mib: int | None = None
    ) -> None:
        verb = ["serve", str(model)] if model else ["app", "--no-browser"]
        port = [] if any(flag.startswith("--port") for flag in flags) else ["--port=0"]
        command = [SISKIN, *verb, *port, *flags]
        if cap_mib:
            capped = [sys.executable, str(HERE / "capped.py"), str(cap_mib), "--cold", str(model)]
            command = [*capped, "--", *command, f"--memory={cap_mib}MiB"]
        environment = os.environ | {"SISKIN_HOME": str(home)}
        self.process = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
        self.log: list[str] = []
        lines = self.process.stderr or sys.exit("no pipe")
        for line in lines:
            self.log.append(line)
            if found := re.search(r"http://127.0.0.1:(\d+)", line):
                break
        else:
            raise RuntimeError("".join(self.log))
        self.url, self.port, self.pid = found[0], int(found[1]), self.process.pid
        if cap_mib:
            self.pid = int(Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text())
        self.reader = threading.Thread(target=self.log.extend, args=[lines])
        self.reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.poll() is None:
            os.kill(self.pid, signal.SIGTERM)
        self.reader.join()
        if self.process.wait():
            raise RuntimeError("".join(self.log[-5:]))

    def send(self, path: str, body: Any = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data)
        return connection

    def ask(self, body: Any) -> tuple[float, Any]:
        """Return the seconds that a chat completion took, and the completion."""
        start, response = time.monotonic(), self.send(CHAT, body).getresponse()
        answer = json.load(response)
        if response.status != 200:
            raise RuntimeError(answer)
        return time.monotonic() - start, answer

    def metric(self, name: str) -> float:
        page = self.send("/metrics").getresponse().read().decode()
        found = re.search(rf"^siskin_{re.escape(name)} (.+)$", page, re.MULTILINE)
        return float(found[1]) if found else 0.0

    def resident_mib(self) -> int:
        pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") >> 20
