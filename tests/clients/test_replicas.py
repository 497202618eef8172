"""Two replicas of a tiny model behind nginx, with the configuration in the docs."""

import socket
import subprocess
import time
from pathlib import Path

import openai
from server import Server

ROOT = Path(__file__).parents[2]
MODEL = ROOT / "tests/fixtures/granite/hf"
FLAGS = ["--device=cpu", "--threads=1", "--api-key=secret"]


def start_nginx(nginx, folder, replicas):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    site = (ROOT / "docs/nginx.conf").read_text().replace("8000;", f"127.0.0.1:{address[1]};")
    for number, replica in enumerate(replicas, 1):
        site = site.replace(f"192.0.2.{number}:8080", f"127.0.0.1:{replica.port}")
    assert "192.0.2" not in site
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    local = "access_log off;" + "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    settings = "daemon off; master_process off; pid pid; events {}"
    (folder / "nginx.conf").write_text(f"{settings} http {{ {local}\n{site} }}")
    process = subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"])
    while process.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(address) == 0:
                return process, f"http://127.0.0.1:{address[1]}/v1"
        time.sleep(0.05)
    raise AssertionError("nginx did not start")


def reused(client, conversation, header):
    messages = [{"role": "user", "content": f"{conversation}: " + "a long story " * 20}]
    chunks = client.chat.completions.create(
        model="tiny",
        messages=messages,
        max_tokens=3,
        stream=True,
        stream_options={"include_usage": True},
        extra_headers={header: f"conversation-{conversation}"},
    )
    usage = list(chunks)[-1].usage
    return usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


def test_a_conversation_keeps_its_replica_and_outlives_it(program, tmp_path):
    headers = ["x-conversation-id", "session-id", "x-session-affinity", "x-claude-code-session-id"]
    with Server(MODEL, tmp_path / "a", *FLAGS) as first:
        nginx = None
        try:
            with Server(MODEL, tmp_path / "b", *FLAGS) as second:
                nginx, url = start_nginx(program("nginx"), tmp_path, [first, second])
                client = openai.OpenAI(base_url=url, api_key="secret", max_retries=0)
                for turn, header in enumerate(headers):
                    assert [reused(client, it, header) for it in range(24)] == [turn > 0] * 24
            assert all(sum("reused" in line for line in it.log) >= 4 for it in [first, second])
            assert 0 < sum(reused(client, it, headers[0]) for it in range(24)) < 24
        finally:
            if nginx:
                nginx.terminate()
                nginx.wait()
