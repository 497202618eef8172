"""What is stored, and how it is found again."""

import json
import shutil

from pages import (
    ask,
    button,
    contents,
    delete,
    new_chat,
    reply,
    requests_of,
    script,
    set_up,
    stall,
    wait_until_stored,
)
from playwright.sync_api import expect


def test_a_chat_whose_delete_failed_is_still_saved(start, visit, endless):
    server = start(endless)
    page = visit(server)
    set_up(page, max_tokens=2)
    ask(page, "first")
    wait_until_stored(page, '"finish":"length"')
    server.__exit__()
    delete(page, "first")
    expect(page.locator("#offline")).to_be_visible()
    start(endless, f"--port={server.port}")
    page.get_by_role("link", name="first").click()
    expect(reply(page)).to_be_visible()
    ask(page, "second")
    wait_until_stored(page, "second")


def test_a_regeneration_that_is_stopped_keeps_the_old_answer(start, visit, endless):
    page = visit(start(endless))
    script(page, "The old answer")
    ask(page, "Hi")
    stall(page)
    with page.expect_request("**/app/answer"):
        button(page, "Regenerate").click()
    button(page, "Stop").click()
    expect(reply(page)).to_contain_text("The old answer")
    expect(reply(page).locator(".stepper")).to_have_count(0)

    button(page, "Regenerate").click()
    expect(button(page, "Stop")).to_be_visible()
    expect(reply(page).locator(".markdown")).not_to_be_empty()
    button(page, "Stop").click()
    wait_until_stored(page, '"earlier"')
    page.reload()
    button(page, "Previous version").click()
    expect(reply(page)).to_contain_text("The old answer")


def test_new_chats_begin_with_the_settings_that_were_saved_last(start, visit, endless):
    with start(endless) as server:
        set_up(visit(server), system="Be brief.", max_tokens=2)
    page = visit(start(endless))
    requests = requests_of(page)
    ask(page, "older")
    new_chat(page)
    set_up(page, system="Be kind.")
    page.get_by_role("link", name="older").click()
    expect(reply(page)).to_be_visible()
    set_up(page, system="Be exact.")
    new_chat(page)
    ask(page, "newer")
    assert [contents(it) for it in requests] == [["Be brief.", "older"], ["Be exact.", "newer"]]


def test_a_system_prompt_is_deleted_with_the_chat_that_it_was_written_in(chat, tmp_path):
    set_up(chat, system="Confidential", max_tokens=2)
    ask(chat, "Hi")
    delete(chat, "Hi")
    expect(chat.get_by_text("What is on your mind?")).to_be_visible()
    assert list((tmp_path / "home").glob("chat-settings*")) == []
    button(chat, "Chat settings").click()
    expect(chat.get_by_label("System prompt")).to_have_value("")


def test_damaged_settings_for_new_chats_are_reported_and_left(start, visit, endless, tmp_path):
    server = start(endless)
    (file := tmp_path / "home/chat-settings.json").write_text("{")
    page = visit(server)
    expect(page.locator("#toast")).to_contain_text("chat-settings.json is damaged")
    set_up(page, max_tokens=2)
    ask(page, "Hi")
    assert file.read_text() == "{"


def test_conversations_are_renamed_and_searched(chat):
    def rename(old, new):
        button(chat, f"Rename {old}").focus()
        chat.keyboard.press("Enter")
        chat.keyboard.type(f"{new}\n")
        expect(chat.get_by_role("link", name=new)).to_be_visible()

    for question, answer in [("Birds?", "Siskins eat SEEDS."), ("Trees?", "Érables have seeds.")]:
        new_chat(chat)
        script(chat, answer)
        ask(chat, question)
    rename("Birds?", "Finches")
    rename("Trees?", "Maples")
    script(chat, "Yes.")
    ask(chat, "Sure?")
    wait_until_stored(chat, "Yes.")
    chat.reload()

    found = {"seeds": ["Maples", "Finches"], "érables": ["Maples"], " eat finch ": ["Finches"]}
    for words, titles in (found | {"assistant": [], "": ["Maples", "Finches"]}).items():
        chat.get_by_role("searchbox").fill(words)
        expect(chat.locator("#conversations a")).to_have_text(titles)


def test_a_chat_that_opens_late_leaves_the_focus_in_the_search(chat):
    script(chat, "Seeds.")
    ask(chat, "Birds?")
    wait_until_stored(chat, "Seeds.")
    held, search = [], chat.get_by_role("searchbox")
    with chat.expect_request("**/app/conversations/*"):
        chat.route("**/app/conversations/*", lambda route: held.append(route), times=1)
        chat.reload()
    search.focus()
    while not held:
        chat.wait_for_timeout(10)
    held[0].continue_()
    expect(chat.locator("#messages")).to_contain_text("Seeds.")
    assert search.evaluate("it => it === document.activeElement")

    chat.keyboard.press("Control+Shift+O")
    expect(chat.locator("#chat textarea:visible")).to_be_focused()


def test_what_the_last_release_stored_opens_whole(start, visit, endless, fixtures, tmp_path):
    home = shutil.copytree(fixtures / "app/1", tmp_path / "home")
    [file] = (home / "conversations").iterdir()
    before = json.loads(file.read_text())
    page = visit(start(endless, "--context=2048"))
    expect(page.get_by_text("What is on your mind?")).to_be_visible()
    button(page, "Chat settings").click()
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    page.keyboard.press("Escape")

    page.get_by_role("link", name="Where do siskins nest?").click()
    expect(page.get_by_role("article").nth(1)).to_contain_text("spruce seeds.High in conifers.")
    expect(page.locator(".divider + article")).to_have_text("When?")
    requests = requests_of(page)
    script(page, "April.")
    ask(page, "From when?")
    assert contents(requests[0]) == ["Be brief.", "When?", "From", "From when?"]
    wait_until_stored(page, "April.")
    after = json.loads(file.read_text())
    assert after["settings"] == before["settings"] and after["title"] == before["title"]
    assert after["messages"][3].pop("forgotten").items() >= before["forgotten"].items()
    assert after["messages"][:4] == before["messages"]
