import json
import re

from pages import ask, button, card, reply, say, set_up, wait_until_stored
from playwright.sync_api import expect


def test_from_an_empty_home_to_an_answer_that_is_stopped_and_kept(hub, start, visit, tmp_path):
    hub.is_open.clear()
    server = start()
    page = visit(server)
    expect(page.get_by_role("heading", name="Choose a model to begin")).to_be_visible()
    expect(page.locator("#machine")).to_contain_text(re.compile(r"free on the disk[\d.]+ GB"))
    expect(card(page, "gemma4")).to_contain_text("14.2 GB download")
    granite = card(page, "granite")
    expect(granite).to_contain_text("Fits")
    expect(granite).to_contain_text("Estimated")

    button(granite, "Download").click()
    expect(granite).to_contain_text(re.compile(r"Downloading · \d\d\d kB of"))
    button(granite, "Pause").click()
    expect(granite).to_contain_text("Paused")
    assert not (tmp_path / "home/models/granite").exists()
    hub.is_open.set()
    button(granite, "Resume").click()

    expect(page.get_by_text("granite is ready.")).to_be_visible()
    say(page, "Why is the sky blue?")
    answer = reply(page).locator(".markdown")
    expect(answer).not_to_be_empty()
    expect(answer).not_to_have_text(answer.text_content())
    expect(page.locator("#speed")).to_have_text(re.compile(r"[1-9]"))
    expect(page.locator("#hits")).to_have_text("100%")
    expect(page.get_by_role("img", name="Map of experts: 12 of 12 resident")).to_be_visible()
    button(page, "Stop").click()
    expect(reply(page)).to_contain_text("Stopped")
    expect(page.locator("#pace")).not_to_have_class(re.compile("busy"))
    assert server.metric('requests_total{finish="cancelled"}') == 1

    def copy():
        button(reply(page), "Copy").click()
        return page.evaluate("navigator.clipboard.readText()")

    said = copy()
    wait_until_stored(page, json.dumps(said, ensure_ascii=False))
    page.reload()
    expect(page.get_by_role("article", name="You")).to_have_text("Why is the sky blue?")
    assert copy() == said

    # Another run has another port, and loads the last model by itself.
    server.__exit__()
    expect(page.get_by_role("alert").first).to_contain_text("Siskin is not answering")
    page = visit(start())
    expect(page.get_by_text("granite is ready.")).to_be_visible()
    page.get_by_role("link", name="Why is the sky blue?").click()
    assert copy() == said


def test_models_are_switched_unloaded_and_deleted_without_a_restart(start, visit, tmp_path):
    page = visit(start())
    button(card(page, "granite"), "Download").click()
    expect(page.get_by_text("granite is ready.")).to_be_visible()

    models = page.get_by_role("link", name="Models")
    models.click()
    page.get_by_label("Another model").fill("owner/other")
    page.keyboard.press("Enter")
    button(card(page, "owner--other"), "Load").click()
    expect(page.get_by_text("owner--other is ready.")).to_be_visible()
    set_up(page, max_tokens=4)
    ask(page, "Hi")
    expect(reply(page)).to_contain_text("owner--other · 4 tokens")

    models.click()
    button(card(page, "owner--other"), "Unload").click()
    expect(page.locator("#current")).to_have_text("No model")
    button(card(page, "granite"), "Load").click()
    expect(page.locator("#current")).to_have_text("granite")
    expect(reply(page)).to_be_visible()

    models.click()
    button(card(page, "granite"), "Delete").click()
    button(page.get_by_role("dialog"), "Delete").click()
    expect(button(card(page, "granite"), "Download")).to_be_visible()
    expect(page.locator("#current")).to_have_text("No model")
    assert [path.name for path in (tmp_path / "home/models").iterdir()] == ["owner--other"]


def test_a_model_that_does_not_fit_says_so_and_can_be_given_more(start, visit, too_small):
    page = visit(start(None, *too_small))
    expect(card(page, "granite")).to_contain_text("Does not fit")
    button(card(page, "granite"), "Download").click()
    page.get_by_role("link", name="New chat").click()
    expect(page.get_by_role("heading", name="granite did not load")).to_be_visible()
    expect(page.locator("#empty")).to_contain_text(re.compile(r"Use \d+ MiB or more"))

    button(page, "Change its settings").click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("too small")
    expect(button(dialog, "Load")).to_be_disabled()
    dialog.get_by_role("slider", name="Memory", exact=True).fill("5")
    dialog.get_by_label("Context").select_option("2048")
    expect(dialog.get_by_role("row", name="KV cache")).to_contain_text("2,048 tokens")
    expect(dialog.locator(".budget")).to_contain_text("256 MiB")
    assert "did not load" in page.locator("#current").text_content()

    button(dialog, "Load").click()
    expect(page.locator("#budget")).to_contain_text("of 256 MiB")
