import base64
import json
import re
import shutil

import pytest
from pages import ask, button, card, composer, delete, edit, export, reply, script, set_up
from playwright.sync_api import expect

SHAPE = "Is this a circle or a square?"
TRANSFER = """([data, name]) => {
  const transfer = new DataTransfer();
  const bytes = Uint8Array.from(atob(data), (it) => it.charCodeAt(0));
  transfer.items.add(new File([bytes], name, { type: "image/png" }));
  return transfer;
}"""
PASTE = """(field, clipboardData) => {
  clipboardData.setData("text/html", "<img>");
  field.dispatchEvent(new ClipboardEvent("paste", { clipboardData, cancelable: true }));
}"""


@pytest.fixture
def published(fixtures, tmp_path_factory):
    return shutil.copytree(
        fixtures / "vision/gemma4/hf", tmp_path_factory.mktemp("hub"), dirs_exist_ok=True
    )


def attach(page, name, data):
    with page.expect_file_chooser() as chooser:
        button(page, "Attach files").click()
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": data})


def transfer(page, name, data):
    return page.evaluate_handle(TRANSFER, [base64.b64encode(data).decode(), name])


def expect_shown(page, name, width):
    image = page.get_by_role("article", name="You").get_by_role("img", name=name)
    expect(image).to_have_js_property("naturalWidth", width)


def test_smolvlm_answers_about_an_image_that_is_saved_exported_and_deleted(
    start, visit, smolvlm, picture, tmp_path
):
    page, red = visit(start(smolvlm, "--image-tokens=64")), picture("red", "circle")
    set_up(page, temperature=0, max_tokens=8)
    attach(page, "broken.png", red[:20])
    expect(page.locator("#toast")).to_contain_text("“broken.png” was not attached")
    attach(page, "shape.png", red)
    expect(page.locator("#files li")).to_have_text(["shape.png"])
    ask(page, SHAPE)
    expect(reply(page).locator(".markdown")).to_contain_text(re.compile("circle", re.IGNORECASE))

    page.reload()
    expect_shown(page, "shape.png", 400)
    ask(page, "What color is it?")
    expect(reply(page).locator(".markdown")).to_contain_text(re.compile("red", re.IGNORECASE))
    url = f"data:image/png;base64,{base64.b64encode(red).decode()}"
    assert f"![shape.png]({url})" in export(page, "Markdown").read_text()
    first = json.loads(export(page, "JSON").read_text())["messages"][0]
    assert first["content"][0] == {"type": "image_url", "image_url": {"url": url}}

    conversations = tmp_path / "home/conversations"
    assert [file.read_bytes() for file in conversations.glob("*/*")] == [red]
    with page.expect_response(lambda it: it.request.method == "DELETE"):
        delete(page, SHAPE)
    assert list(conversations.iterdir()) == []


def test_the_encoder_is_fetched_after_asking_and_images_are_pasted_dropped_and_removed(
    hub, start, visit, picture, tmp_path
):
    page = visit(start())
    button(card(page, "granite"), "Download").click()
    expect(page.get_by_text("granite is ready.")).to_be_visible()
    set_up(page, max_tokens=2)
    sent, sight = hub.sent_bytes, page.locator("#sight")
    composer(page).evaluate(PASTE, transfer(page, "pasted.png", picture("red", "circle")))
    expect(sight).to_contain_text("granite needs its image encoder")
    expect(button(page, "Send")).to_be_disabled()
    assert hub.sent_bytes == sent

    hub.is_talking.clear()
    button(sight, "Download it").click()
    expect(sight.get_by_role("progressbar")).to_be_visible()
    button(sight, "Cancel").click()
    expect(button(sight, "Download it")).to_be_visible()
    button(sight, "Download it").click()
    hub.is_talking.set()
    expect(sight).to_be_empty()

    large = transfer(page, "large.png", picture("blue", "square", side=3000))
    page.locator("#scroller").dispatch_event("drop", {"dataTransfer": large})
    expect(page.locator("#files li")).to_have_text(["pasted.png", "large.png"])
    ask(page, "Compare")
    expect(reply(page)).to_contain_text("2 tokens")
    expect_shown(page, "large.png", 2048)

    edit(page, 0, "Only one")
    button(page, "Remove large.png").click()
    script(page, "So it is.")
    page.keyboard.press("Enter")
    expect(reply(page)).to_contain_text("So it is.")
    assert len(list(tmp_path.glob("home/conversations/*/*"))) == 1


def test_a_model_that_reads_only_text_takes_no_image(chat, picture):
    composer(chat).fill("What is this?")
    attach(chat, "shape.png", picture("red", "circle"))
    expect(chat.locator("#sight")).to_contain_text("reads only text")
    expect(button(chat, "Send")).to_be_disabled()
    button(chat, "Remove shape.png").click()
    expect(button(chat, "Send")).to_be_enabled()
