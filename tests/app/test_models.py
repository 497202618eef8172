"""The list of models, the planner, and the memory that the panel shows."""

import re
import socket

import pytest
from pages import ask, button, card, set_up
from playwright.sync_api import expect

UNITS = {"MiB": 1, "GiB": 1024}


def enter(page, source):
    page.get_by_label("Another model").fill(source)
    page.keyboard.press("Enter")


def show_models(page):
    page.get_by_role("link", name="Models").click()


def mebibytes(text):
    number, unit = re.search(r"([\d.,]+) ([MG]iB)$", text).groups()
    return float(number.replace(",", "")) * UNITS[unit]


def row(scope, name):
    return mebibytes(scope.get_by_role("row", name=name).get_by_role("cell").last.text_content())


@pytest.fixture
def installed(start, visit):
    """A server that has downloaded and loaded granite, and its page at the list of models."""
    server = start()
    page = visit(server)
    enter(page, "Granite")
    expect(page.get_by_text("granite is ready.")).to_be_visible()
    show_models(page)
    return server, page


def test_the_panel_shows_the_memory_in_use_and_the_planner_a_full_context(
    start, visit, endless, fixtures
):
    page = visit(start(endless, "--memory=1GiB"))
    panel = page.locator("#budget")
    expect(panel).to_contain_text(re.compile(r"Memory\d\d MiB of 1 GiB"))
    expect(panel).to_contain_text("12 of 12")
    expect(panel.get_by_role("row", name="KV cache")).to_have_count(0)
    set_up(page, max_tokens=1)
    ask(page, (fixtures / "prose.txt").read_text())
    expect(panel.get_by_role("row", name="KV cache")).to_contain_text("up to 131,072 tokens")

    used = row(panel, "KV cache")
    page.locator("#planner-open").click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("Memory with a full context")
    assert 0 < used < row(dialog, "KV cache") / 10
    offered = dialog.get_by_label("Context").get_by_role("option").all_text_contents()
    assert offered[-2:] == ["65,536", "131,072"]


def test_the_card_the_error_and_the_planner_agree_on_the_least_memory(start, visit, too_small):
    page = visit(start(None, *too_small))
    granite = card(page, "granite")
    button(granite, "Download").click()
    # The page leads to the chat if it happens to see the model loading.
    expect(page.locator("#current")).to_have_text("granite did not load")
    page.get_by_role("link", name="Models", exact=True).click()
    expect(granite).to_contain_text("too small")
    least = re.search(r"It needs (\d+ MiB) at least", granite.text_content())[1]
    expect(granite).to_contain_text(f"Does not fit: it needs {least} of memory")

    button(granite, "Memory, context and device").click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(f"It needs {least} at least")
    dialog.get_by_role("slider", name="Memory", exact=True).fill("13")
    expect(dialog).to_contain_text("262,144 tokens")
    expect(dialog).to_contain_text(f"The least memory that runs this is {least}.")


def test_a_look_at_the_gpu_leaves_no_memory_taken(start, visit, endless):
    server = start(endless, "--memory=512MiB", "--context=1024")
    page = visit(server)
    panel = page.locator("#budget")
    expect(panel).to_contain_text("of 512 MiB")
    before = row(panel, "Scratch and program")
    page.locator("#planner-open").click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Device").select_option("gpu")
    expect(dialog.locator("#planner-result")).to_contain_text(re.compile("Vulkan|CUDA|Metal|GPU"))
    page.keyboard.press("Escape")
    # The panel is drawn again within a second.
    page.wait_for_timeout(2000)
    assert row(panel, "Scratch and program") < before + 8


def test_a_paused_download_keeps_its_progress_across_a_restart(hub, start, visit):
    hub.is_open.clear()
    server = start()
    granite = card(visit(server), "granite")
    button(granite, "Download").click()
    expect(granite).to_contain_text(re.compile(r"Downloading · \d\d\d kB of"))
    button(granite, "Pause").click()
    expect(granite).to_contain_text("Paused")
    total = re.search(r"of [\d,]+ .B", granite.text_content())[0]
    server.__exit__()
    expect(card(visit(start()), "granite")).to_contain_text(
        re.compile(rf"Paused · \d\d\d kB {total}")
    )


def test_a_silent_hub_is_paused_and_resumed_without_waiting_for_it(hub, start, visit, monkeypatch):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "600")
    hub.is_talking.clear()
    page = visit(start())
    granite = card(page, "granite")
    button(granite, "Download").click()
    expect(granite).to_contain_text(re.compile(r"Downloading · \d+ kB of"))
    button(granite, "Pause").click()
    button(granite, "Resume").click()
    expect(button(granite, "Pause")).to_be_visible()
    hub.is_talking.set()
    expect(page.get_by_text("granite is ready.")).to_be_visible()


def test_a_damaged_model_is_repaired(installed, tmp_path):
    _, page = installed
    granite, file = card(page, "granite"), tmp_path / "home/models/granite/tokenizer.json"
    button(granite, "Unload").click()
    expect(page.locator("#current")).to_have_text("No model")
    whole = file.read_bytes()
    file.write_bytes(whole[:-9])
    button(granite, "Load").click()
    expect(page.locator("#current")).to_have_text("granite did not load")
    show_models(page)
    expect(button(granite, "Repair")).to_be_visible()
    page.get_by_role("link", name="New chat").click()
    page.get_by_role("link", name="Repair it").click()
    expect(page.locator("#current")).to_have_text("granite")
    assert file.read_bytes() == whole


def test_an_installed_models_id_begins_no_download(installed):
    _, page = installed
    enter(page, "ibm-granite/granite-3.1-1b-a400m-instruct")
    expect(page.get_by_text("is installed already, as “granite”")).to_be_visible()
    expect(card(page, "granite").get_by_role("progressbar")).to_have_count(0)


def test_a_mistyped_id_stays_in_its_field_and_cannot_be_resumed(start, visit):
    page = visit(start())
    enter(page, "owner/other:Q4_K_M")
    failed, field = card(page, "owner--other-Q4_K_M"), page.get_by_label("Another model")
    expect(failed).to_contain_text("owner/other has no model in GGUF files")
    expect(field).to_have_value("owner/other:Q4_K_M")
    expect(failed.get_by_role("button")).to_have_text(["Dismiss"])
    button(failed, "Dismiss").click()
    expect(failed).to_have_count(0)
    enter(page, "owner/other")
    expect(page.locator("#source")).to_have_value("")


def test_a_hub_that_cannot_be_reached_is_explained_in_words(start, visit, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        granite = card(visit(start()), "granite")
        button(granite, "Download").click()
        expect(granite).to_contain_text(": the connection was refused. Check the connection to")
    expect(button(granite, "Resume")).to_be_visible()


def test_damaged_settings_are_shown_and_left_alone(start, visit, tmp_path):
    file = tmp_path / "home/settings.json"
    file.parent.mkdir()
    file.write_text("{oops")
    page = visit(start())
    expect(page.locator("#settings-problem")).to_contain_text("settings.json")
    assert file.read_text() == "{oops"


@pytest.mark.parametrize("form", ["hf", "model.gguf"])
def test_a_model_that_is_served_by_its_path_is_loaded_again(start, visit, fixtures, form):
    path = fixtures / "granite" / form
    page = visit(start(path))
    expect(page.get_by_text("What is on your mind?")).to_be_visible()
    show_models(page)
    button(card(page, str(path)), "Unload").click()
    expect(page.locator("#current")).to_have_text("No model")
    button(card(page, str(path)), "Load").click()
    expect(page.get_by_text("What is on your mind?")).to_be_visible()
