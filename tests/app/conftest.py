"""The web app in headless Chromium, against a hub on this machine."""

import contextlib
import os
import shutil
import threading
from functools import partial
from http.server import ThreadingHTTPServer

import pytest
from pages import let_in
from playwright.sync_api import expect, sync_playwright
from server import Server
from verify import Hub

# For something that must happen. It is no measure of speed.
PATIENCE_MILLISECONDS = 90_000
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


class SlowHub(Hub):
    """While the server's `is_open` is clear, all but the start of the weights only trickles.

    While its `is_talking` is clear, nothing comes at all.
    """

    def send_part(self, file, start, length):
        with contextlib.suppress(OSError):
            for offset in range(start, start + length, 1000):
                if file.name.endswith(".safetensors") and offset > 150_000:
                    self.server.is_open.wait(0.1)
                    self.server.is_talking.wait()
                size = min(1000, start + length - offset)
                super().send_part(file, offset, size)
                self.server.sent_bytes += size


@pytest.fixture(autouse=True)
def other_programs(tmp_path_factory, monkeypatch):
    """An empty folder of Ollama's, in place of the models that this machine has."""
    folder = tmp_path_factory.mktemp("ollama")
    monkeypatch.setenv("OLLAMA_MODELS", str(folder))
    monkeypatch.setenv("HF_HUB_CACHE", str(folder))
    return folder


@pytest.fixture
def published(endless, tmp_path_factory):
    """What the hub serves."""
    return shutil.copytree(endless, tmp_path_factory.mktemp("hub"), dirs_exist_ok=True)


@pytest.fixture
def too_small(published):
    """Flags with which the app can download and plan the hub's model, but not load it."""
    config = published / "config.json"
    config.write_text(config.read_text().replace(": 131072", ": 262144"))
    return "--memory=168MiB", "--context=262144"


@pytest.fixture
def hub(published, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SlowHub, published)) as server:
        server.is_open, server.sent_bytes = threading.Event(), 0
        server.is_talking = threading.Event()
        server.is_open.set()
        server.is_talking.set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "*")
        yield server
        server.is_open.set()
        server.is_talking.set()
        server.shutdown()


@pytest.fixture(scope="session")
def browser(program):
    expect.set_options(timeout=PATIENCE_MILLISECONDS)
    path = program(os.environ.get("CHROMIUM", "chromium"))
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*OFFLINE, "--disable-gpu"])


@pytest.fixture
def visit(browser):
    """Opens a server's page. The test fails if a script throws, or anything else is fetched."""
    contexts, faults = [], []

    def refuse(route):
        faults.append(route.request.url)
        route.abort()

    def open_page(server, *, is_owner=True, **options):
        options = {"viewport": {"width": 1360, "height": 820}} | options
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options)
        contexts.append(context)
        context.set_default_timeout(PATIENCE_MILLISECONDS)
        context.route(lambda url: not url.startswith((server.url + "/", "blob:", "file:")), refuse)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.message))
        if is_owner:
            let_in(page, server)
        else:
            page.goto(server.url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def start(hub, tmp_path):
    """Starts a server on the test's own home: the app, or `serve` with a model."""
    with contextlib.ExitStack() as servers:

        def start_server(model=None, *flags):
            home = tmp_path / "home"
            server = Server(model, home, "--device=cpu", "--threads=1", *flags)
            server.launcher = home / f"servers/127.0.0.1-{server.port}.html"
            return servers.enter_context(server)

        yield start_server


@pytest.fixture
def chat(start, visit, endless):
    """The page of a server that has its model."""
    page = visit(start(endless, "--context=1024"))
    expect(page.get_by_text("What is on your mind?")).to_be_visible()
    return page
