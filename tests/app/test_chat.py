import json
import re
import subprocess

from pages import ask, button, reply, requests_of, say, script, set_up, wait_until_stored
from playwright.sync_api import expect
from verify import SISKIN

# The page's own server under another name, so that it is another origin.
HOSTILE = """<script>window.struck = 1</script>

<img src="{0}/a.png" onerror="window.struck = 2"> <svg onload="window.struck = 3"></svg>

<iframe src="{0}"></iframe><link rel="stylesheet" href="{0}/b.css"><style>@import "{0}/c"</style>

![picture]({0}/d.png) ![data](data:image/png;base64,AAAA) [local](/app/unload)
[one](javascript:window.struck=4) [two](&#106;avascript:window.struck=5) <javascript:struck=6>
[three]({0}/"onmouseover="window.struck=7)

```"><img src=x onerror=window.struck=8>
</pre><script>window.struck = 9</script>
```
"""


def test_hostile_output_stays_text(chat):
    hostile = HOSTILE.format(chat.url.split("/#")[0].replace("127.0.0.1", "localhost"))
    complaints = []
    chat.on("console", lambda it: "Security Policy" in it.text and complaints.append(it.text))
    pieces = [hostile[at : at + 7] for at in range(0, len(hostile), 7)]
    script(chat, {"type": "reasoning", "text": hostile}, *pieces)
    ask(chat, hostile)
    wait_until_stored(chat, '"finish":"end"')

    for _ in ["as it is streamed", "as it is read back"]:
        expect(reply(chat).locator("pre")).to_contain_text("<script>window.struck = 9</script>")
        expect(reply(chat).locator(".markdown")).to_contain_text('onerror="window.struck = 2"')
        reply(chat).get_by_text("Reasoning", exact=True).click()
        for word in ["one", "two"]:
            reply(chat).get_by_text(word, exact=True).click()
        reply(chat).get_by_text("three", exact=True).hover()

        active = "script, img, iframe, link, style, svg:not(.icon), [onerror], [onmouseover]"
        expect(chat.locator("#messages, #conversations").locator(active)).to_have_count(0)
        links = chat.locator("#messages a").evaluate_all("all => all.map((it) => it.protocol)")
        assert links == ["http:", "http:"]
        assert chat.evaluate("window.struck") is None and complaints == []
        chat.reload()

    # Should the page ever slip, its policy still refuses.
    slip = "() => { try { document.body.innerHTML = '<b></b>' } catch (it) { return it.name } }"
    assert chat.evaluate(slip) == "TypeError"


def test_markdown_is_shown_with_code_to_copy_and_reasoning_folded(chat):
    table = "| a | b |\n|---|--:|\n| 1 | 2 |"
    text = f"# Title\n\n3. **bold** and `code`\n\n{table}\n\n```rust\nlet a = b < c;\n```"
    script(chat, {"type": "reasoning", "text": "Let me think."}, text)
    ask(chat, "Hi")
    answer = reply(chat)
    expect(answer.get_by_role("heading")).to_have_text("Title")
    expect(answer.locator("ol[start='3'] strong")).to_have_text("bold")
    expect(answer.get_by_role("cell", name="2")).to_have_css("text-align", "right")
    button(answer, "Copy code").click()
    assert chat.evaluate("navigator.clipboard.readText()") == "let a = b < c;"
    expect(answer.get_by_text("Let me think.")).to_be_hidden()
    answer.get_by_text("Reasoning").click()
    expect(answer.get_by_text("Let me think.")).to_be_visible()


def test_settings_regenerating_and_editing_shape_the_request(chat, endless, tmp_path):
    requests = requests_of(chat)
    set_up(chat, system="Be brief.", max_tokens=6, temperature=0, repeat_penalty=1.5)
    ask(chat, "one")
    ask(chat, "two")
    with chat.expect_request("**/app/answer"):
        button(reply(chat), "Regenerate").click()
    expect(button(reply(chat), "Regenerate")).to_be_visible()
    assert requests[2] == requests[1] and len(requests[1]["messages"]) == 4

    button(chat.get_by_role("article", name="You").first, "Edit").click()
    chat.get_by_label("Your message").fill("three")
    chat.keyboard.press("Enter")
    expect(chat.get_by_role("article")).to_have_count(2)
    expect(reply(chat)).to_contain_text("6 tokens")
    assert [it["content"] for it in requests[3]["messages"]] == ["Be brief.", "three"]

    exported = {}
    for form in ["Markdown", "JSON"]:
        button(chat, "Export").click()
        with chat.expect_download() as download:
            button(chat, form).click()
        exported[form] = download.value.path()
    assert (
        exported["Markdown"].read_text().startswith("# three\n\n## System\n\nBe brief.\n\n## You")
    )

    # The command gives the same answer to the exported conversation.
    conversation = json.loads(exported["JSON"].read_text())
    answer = conversation["messages"].pop()["content"]
    (file := tmp_path / "messages.json").write_text(json.dumps(conversation))
    flags = ["--max-tokens=6", "--repeat-penalty=1.5", "--device=cpu", "--messages", file]
    assert subprocess.check_output([SISKIN, "run", endless, *flags]).decode() == answer + "\n"

    chat.get_by_role("link", name="New chat").click()
    expect(chat.get_by_role("article")).to_have_count(0)
    ask(chat, "four")
    assert requests[4]["messages"][0]["content"] == "Be brief."


def test_a_long_prompt_shows_its_progress(start, visit, endless, fixtures):
    page = visit(start(endless, "--context=131072"))
    say(page, (fixtures / "prose.txt").read_text()[:2000] * 90)
    progress = r"Reading the prompt: [\d,]+ of [\d,]{6,} tokens, about \d+ (s|min) left"
    expect(reply(page)).to_contain_text(re.compile(progress))
    page.keyboard.press("Escape")
    expect(reply(page)).to_contain_text("Stopped")


def test_a_full_context_forgets_the_oldest_turns_and_says_so(chat, fixtures):
    requests, prose = requests_of(chat), (fixtures / "prose.txt").read_text()
    set_up(chat, max_tokens=4)
    ask(chat, prose[:600])
    ask(chat, prose[:1000] * 9)
    expect(reply(chat)).to_contain_text("That message is too long for the context.")
    expect(chat.locator(".divider")).to_have_count(0)
    ask(chat, prose[:1300])
    expect(chat.locator(".divider + article")).to_contain_text(prose[:30])
    expect(chat.locator(".divider ~ article")).to_have_count(2)
    ask(chat, "And?")
    assert [len(it["messages"]) for it in requests] == [1, 3, 3, 3]


def test_a_reload_in_the_middle_of_an_answer_keeps_it_as_stopped(start, visit, endless):
    page = visit(start(endless))
    say(page, "Hi")
    expect(reply(page).locator(".markdown")).not_to_be_empty()
    wait_until_stored(page, "Hi")
    page.reload()
    expect(reply(page)).to_contain_text("Stopped")


def test_an_answer_that_a_restart_cuts_off_is_stored_once_the_server_is_back(start, visit, endless):
    server = start(endless)
    page = visit(server)
    say(page, "Hi")
    expect(reply(page).locator(".markdown")).not_to_be_empty()
    wait_until_stored(page, "Hi")
    server.__exit__()
    expect(reply(page)).to_contain_text("shutting down")
    expect(page.locator("#offline")).to_be_visible()
    start(endless, f"--port={server.port}")
    wait_until_stored(page, '"finish":"error"')
    expect(button(reply(page), "Try again")).to_be_visible()


def test_what_has_not_been_sent_is_kept_and_stays_in_its_chat(chat):
    draft = chat.get_by_role("textbox", name="Message")
    set_up(chat, max_tokens=3)
    draft.fill("first")
    chat.reload()
    expect(draft).to_have_value("first")
    ask(chat, "first")
    expect(reply(chat)).to_contain_text("3 tokens")

    draft.fill("second")
    chat.get_by_role("link", name="New chat").click()
    expect(draft).to_have_value("")
    chat.get_by_role("link", name="first").click()
    expect(draft).to_have_value("second")

    say(chat, "語" * 1_100_000)
    expect(chat.locator("#toast")).to_contain_text("A conversation holds 3 MiB")
    assert len(draft.input_value()) == 1_100_000 and chat.get_by_role("article").count() == 2


def test_two_tabs_on_one_conversation_lose_nothing(chat):
    set_up(chat, max_tokens=2)
    ask(chat, "shared")
    wait_until_stored(chat, '"finish":"length"')
    other = chat.context.new_page()
    other.goto(chat.url)
    expect(reply(other)).to_be_visible()
    for page, text in [(chat, "from the first"), (other, "from the second")]:
        ask(page, text)
        wait_until_stored(page, text)
    wait_until_stored(chat, "from the first")
    expect(other.get_by_text("both versions are kept")).to_be_visible()
    assert other.url != chat.url

    button(other, "Delete shared").first.focus()
    other.keyboard.press("Enter")
    button(other.get_by_role("dialog"), "Delete").click()
    expect(other.get_by_role("link", name="shared")).to_have_count(1)


def test_a_phone_has_drawers_that_the_keyboard_can_work(start, visit, endless):
    page = visit(start(endless), viewport={"width": 360, "height": 700}, color_scheme="dark")
    script(page, "```\n" + "wide " * 80 + "\n```\n\n" + "long" * 80)
    ask(page, "Hi")
    expect(reply(page).locator("pre")).to_be_visible()
    assert page.locator("#scroller").evaluate("(it) => it.scrollWidth") == 360

    for name, panel in [("Engine", "#engine"), ("Conversations", "#sidebar")]:
        expect(page.locator(panel)).to_be_hidden()
        button(page, name).focus()
        page.keyboard.press("Enter")
        expect(button(page.locator(panel), "Close")).to_be_focused()
        page.keyboard.press("Escape")
        expect(button(page, name)).to_be_focused()

    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 23, 18)")
    page.keyboard.press("Enter")
    button(page, "Theme: system").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(252, 252, 248)")
