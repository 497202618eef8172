"""The chat of `siskin run`, through a pseudo-terminal."""

import json
import os
import re
import shutil
import subprocess
from urllib.request import ProxyHandler, Request, build_opener

import pexpect
import pytest
from verify import SISKIN

LEFT, UP, HOME, ALT_ENTER = "\x1b[D", "\x1b[A", "\x01", "\x1b\r"
# The editor turns bracketed paste on just before it shows its prompt.
PROMPT = r"\x1b\[\?2004h.*?> "
STYLE = re.compile(r"\x1b\[[0-9;]*m")
ERASED = re.compile(r"Reading the prompt [^\r]*\r\x1b\[2K")
# Without the penalty, a random model says much the same to any prompt.
SHORT = ["--max-tokens=12", "--repeat-penalty=100"]


class Terminal:
    def __init__(self, command, home, **variables):
        inherited = {name: value for name, value in os.environ.items() if "COLOR" not in name}
        environment = inherited | {"TERM": "xterm", "SISKIN_HOME": str(home)} | variables
        self.child = pexpect.spawn(
            command[0],
            command[1:],
            env=environment,
            encoding="utf-8",
            codec_errors="replace",
            timeout=300,
            dimensions=(50, 200),
        )
        self.greeting = self.wait()

    def wait(self):
        self.child.expect(PROMPT)
        return self.child.before

    def type(self, keys):
        """Presses these keys and Enter, and returns what is printed after the line."""
        self.child.send(keys + "\r")
        self.child.expect_exact("\x1b[?2004l")
        return ERASED.sub("", self.wait()).replace("\r\n", "\n")

    def paste(self, text):
        return self.type(f"\x1b[200~{text}\x1b[201~")

    def prompt_tokens(self):
        """All those of the last prompt, and those of them that were cached."""
        found = re.search(r"prompt (\d+) tokens(?: \((\d+) cached)?", self.type("/stats"))
        return int(found[1]), int(found[2] or 0)

    def leave(self):
        self.child.sendeof()
        self.child.expect(pexpect.EOF)
        assert self.child.wait() == 0


def command_for(model, *flags):
    return [SISKIN, "run", str(model), "--device=cpu", "--threads=1", *flags]


@pytest.fixture
def chat(tmp_path):
    terminals = []

    def start(model, *flags, **variables):
        terminals.append(Terminal(command_for(model, *flags), tmp_path, **variables))
        return terminals[-1]

    yield start
    for terminal in terminals:
        terminal.child.close(force=True)


def piped(model, *arguments):
    """The answer without a terminal, less its control characters, and its prompt's tokens."""
    command = command_for(model, *SHORT, *arguments)
    done = subprocess.run(command, input=b"", capture_output=True, check=True)
    answer = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", done.stdout.decode()).strip()
    return answer, int(re.search(rb"prompt (\d+) tokens", done.stderr)[1])


def test_what_is_edited_recalled_or_pasted_is_what_the_model_gets(chat, endless, tmp_path):
    def expect_answer_to(text, printed):
        assert (printed.strip(), terminal.prompt_tokens()[0]) == piped(endless, text)
        terminal.type("/clear")

    terminal = chat(endless, *SHORT)
    expect_answer_to("the finch é sings", terminal.type(f"fnch é sing{LEFT * 10}i{HOME}the \x05s"))
    expect_answer_to("one\n\n/help\n  two", terminal.paste("one\r\r/help\r  two"))
    expect_answer_to("first\nsecond", terminal.type(f"first{ALT_ENTER}second"))
    expect_answer_to("/etc/hosts is what?", terminal.type("/etc/hosts is what?"))
    terminal.type("kept for the next run")
    terminal.type(" but this is not")
    terminal.leave()
    assert (tmp_path / "history").read_text().splitlines()[:2] == ["#V2", "the finch é sings"]

    terminal = chat(endless, *SHORT)
    expect_answer_to("kept for the next run", terminal.type(UP))


def test_commands(chat, endless):
    terminal = chat(endless, *SHORT)
    assert all(name in terminal.type("/help") for name in ["/clear", "/system", "/stats"])
    assert "There is no /sytsem" in terminal.type("/sytsem Be brief.")
    assert "There is no system message" in terminal.type("/system")
    terminal.type("/system Be long.")
    terminal.type("Hi")
    terminal.type("/system Be brief.")
    assert "in 2 messages" in terminal.type("/stats")
    terminal.type("/clear")
    assert terminal.type("/system").strip() == "Be brief."
    assert terminal.type("Hi").strip() == piped(endless, "--system=Be brief.", "Hi")[0]
    terminal.type("/clear")
    terminal.type("/system off")
    assert terminal.type("Hi").strip() == piped(endless, "Hi")[0]
    terminal.child.send("/bye\r")
    terminal.child.expect(pexpect.EOF)
    assert terminal.child.wait() == 0


def test_a_saved_conversation_goes_on_as_a_chat(chat, endless, fixtures):
    file = next((fixtures / "app/1/conversations").iterdir())
    terminal = chat(endless, *SHORT, f"--messages={file}")
    terminal.type("Thanks.")
    assert terminal.prompt_tokens()[0] == piped(endless, f"--messages={file}", "Thanks.")[1]


def saved_chats(home):
    return [json.loads(file.read_text()) for file in (home / "conversations").glob("*.json")]


def test_a_chat_is_saved_and_continued_with_its_files_and_settings(chat, endless, tmp_path):
    notes = tmp_path / "my notes.txt"
    notes.write_bytes("a ``` fence\r\n".encode("utf-16"))
    terminal = chat(endless, "--repeat-penalty=100", "--system=Be brief.")
    assert "is 7, and must be" in terminal.type("/set top_p 7")
    assert "whole number" in terminal.type("/set max_tokens many")
    terminal.type("/set max_tokens 12")
    assert "cannot read" in terminal.type("/attach absent.txt")
    terminal.type(f"/attach '{notes}'")
    answer = terminal.type("What is this?").strip()
    fenced = "File: my notes.txt\n````\na ``` fence\n````\n\nWhat is this?"
    assert answer == piped(endless, "--system=Be brief.", fenced)[0]
    assert answer == piped(endless, "--system=Be brief.", f"--attach={notes}", "What is this?")[0]
    terminal.type(" a secret")
    terminal.leave()
    [saved] = saved_chats(tmp_path)
    assert saved["messages"][0]["files"] == [{"name": "my notes.txt", "text": "a ``` fence\n"}]
    assert (saved["title"], len(saved["messages"])) == ("What is this?", 2)

    terminal = Terminal([SISKIN, "run", "--continue", "--device=cpu", "--threads=1"], tmp_path)
    assert "after 2 messages" in terminal.greeting
    assert re.search(r"max_tokens +12", terminal.type("/set"))
    assert terminal.type("/system").strip() == "Be brief."
    terminal.type("And?")
    assert [len(saved["messages"]) for saved in saved_chats(tmp_path)] == [4]

    next((tmp_path / "conversations").iterdir()).unlink()
    assert "has been deleted" in terminal.type("Still there?")
    assert saved_chats(tmp_path) == []
    terminal.leave()


def test_the_apps_chat_is_continued_whole_and_with_another_model(chat, endless, fixtures, tmp_path):
    shutil.copytree(fixtures / "app/1/conversations", tmp_path / "conversations")
    [before], other = saved_chats(tmp_path), fixtures / "llama/hf"
    terminal = chat(endless, *SHORT, "--continue")
    assert "error:" in terminal.type(f"/model {fixtures / 'prose.txt'}")
    assert str(other) in terminal.type(f"/model {other}")
    terminal.type("Thanks.")
    [after] = saved_chats(tmp_path)
    assert after["messages"][:-2] == before["messages"]
    assert after["messages"][-1]["model"] == str(other)


def test_a_chat_goes_through_the_server_which_keeps_no_private_message(endless, fixtures, tmp_path):
    prose, environment = (fixtures / "prose.txt").read_text(), {"SISKIN_HOME": str(tmp_path)}
    command = [SISKIN, "serve", str(endless), "--port=0", "--device=cpu", "--threads=1"]
    server = pexpect.spawn(command[0], command[1:], env=environment, encoding="utf-8")
    server.expect(r"at (http://[\d.:]+)/v1")
    terminal = Terminal([SISKIN, "run", str(endless), *SHORT], tmp_path)
    assert "on the server at" in terminal.greeting

    def cached_files():
        subprocess.run([SISKIN, "stop"], env=environment, check=True)
        return list((tmp_path / "prompts").iterdir())

    terminal.paste(" " + prose[:900])
    terminal.type("And?")
    assert cached_files() == []
    terminal.type("/clear")
    assert terminal.paste(prose[:900]).strip() == piped(endless, prose[:900].strip("\n"))[0]
    assert cached_files() != []

    secret = (tmp_path / "app-secret").read_text().strip()
    for file in (tmp_path / "conversations").glob("*.json"):
        url = f"{server.match[1]}/app/conversations/{file.stem}"
        request = Request(url, method="DELETE", headers={"Authorization": f"Bearer {secret}"})
        build_opener(ProxyHandler({})).open(request).close()
    assert (tmp_path / "history").read_text() == "#V2\n/clear\n"
    terminal.leave()
    server.close(force=True)


def test_ctrl_c_stops_the_answer_and_not_the_program(chat, endless):
    terminal = chat(endless, "--context=131072", "--temperature=2", "--quiet")
    for _ in range(2):
        terminal.child.send("Hi\r")
        terminal.child.expect(r"\x1b\[\?2004l.{300}")
        terminal.child.sendintr()
        assert "Stopped." in terminal.wait()
    terminal.child.send("half a thought\x03")
    assert "Ctrl-D or /bye leaves." in terminal.wait()
    assert "in 4 messages" in terminal.type("/stats")
    terminal.leave()


@pytest.mark.parametrize("family", ["granite", "gemma4", "qwen35moe"])
def test_a_turn_prefills_only_what_is_new(chat, fixtures, family):
    # These answers are noise that is tokenized otherwise the second time, and are too long for a
    # sliding layer or a delta net to be rewound over.
    terminal = chat(fixtures / family / "hf", "--max-tokens=300", "--temperature=5", "--seed=3")
    terminal.paste((fixtures / "prose.txt").read_text()[:800])
    first, _ = terminal.prompt_tokens()
    terminal.type("And?")
    assert terminal.prompt_tokens()[1] >= first - 15 > 200


def test_a_full_context_is_explained_and_the_chat_goes_on(chat, endless, fixtures):
    prose = (fixtures / "prose.txt").read_text()
    terminal = chat(endless, *SHORT, "--context=400", "--system=Be brief.")
    assert "is full" not in terminal.paste(prose[:300])
    assert "do not fit in the context of 400" in terminal.paste(prose[:1500])
    assert "in 2 messages" in terminal.type("/stats")
    assert "the model forgets the oldest 2 messages" in terminal.paste(prose[:600])
    assert terminal.prompt_tokens()[0] == piped(endless, "--system=Be brief.", prose[:600])[1]


def test_the_latest_exchange_stays_whole_if_it_fits_and_else_in_part(chat, endless, fixtures):
    paste = (fixtures / "prose.txt").read_text()[:1000]
    context = piped(endless, paste)[1] * 6 // 5
    terminal = chat(endless, *SHORT, f"--context={context}")
    terminal.paste(paste)
    first, _ = terminal.prompt_tokens()
    assert "is full" not in terminal.type("And?")
    assert terminal.prompt_tokens()[0] > first > context * 3 / 4

    terminal = chat(endless, "--context=400", "--repeat-penalty=100")
    assert "The answer filled the context" in terminal.type("Hi")
    assert "forgets a part of the latest exchange" in terminal.type("Continue.")
    assert 280 < terminal.prompt_tokens()[0] <= 300


def test_the_first_image_fetches_the_encoder_if_the_user_agrees(chat, fixtures, tmp_path):
    def show(answer):
        terminal.child.send(f"/image '{circle}'\r")
        terminal.child.expect_exact("Fetch it now? [y/N] ")
        terminal.child.sendline(answer)
        return terminal.wait()

    source, circle = fixtures / "vision/qwen35/hf", fixtures / "vision/circle.png"
    pull = [SISKIN, "pull", source, "--name=tiny", "--quantize=none"]
    subprocess.run(pull, env={"SISKIN_HOME": str(tmp_path)}, check=True)
    flags = [*SHORT, "--temperature=0"]
    terminal = chat("tiny", *flags)
    assert "is not a PNG" in terminal.type(f"/image {fixtures / 'prose.txt'}")
    assert "siskin pull tiny --vision" in show("")
    assert "No image is attached" in terminal.type("/image")
    assert not (tmp_path / "models/tiny/vision").exists()

    assert "will have circle.png" in show("y")
    printed = terminal.type("What is this?")
    expected = piped(source, "What is this?", "--temperature=0", f"--image={circle}")
    assert (printed.strip(), terminal.prompt_tokens()[0]) == expected
    terminal.type("And?")
    total, cached = terminal.prompt_tokens()
    assert cached > expected[1] - piped(source, "What is this?")[1], "the image was not kept"
    terminal.leave()

    terminal = chat("tiny", *flags, "--continue")
    terminal.type("Go on.")
    assert terminal.prompt_tokens()[0] > total
    terminal.type(f"/model {fixtures / 'llama/hf'}")
    assert "cannot take images" in terminal.type("Still there?")
    terminal.type("/clear")
    assert "error" not in terminal.type("Hi")


def test_no_color_is_honoured_and_a_model_cannot_drive_the_terminal(chat, endless):
    assert STYLE.search(chat(endless).greeting)
    terminal = chat(endless, "--max-tokens=3000", "--temperature=100", "--seed=1", NO_COLOR="1")
    printed = terminal.type("Hi")
    assert len(printed) > 3000 and "\x1b" not in printed
    assert not STYLE.search(terminal.greeting + terminal.type("/clear"))


def test_answers_that_go_to_a_file_are_plain(endless, tmp_path):
    file = tmp_path / "answers"
    command = ["/bin/sh", "-c", f'exec "$@" >"{file}"', "sh", *command_for(endless, *SHORT)]
    terminal = Terminal(command, tmp_path)
    terminal.type("Hi")
    terminal.leave()
    assert file.read_bytes() == subprocess.check_output(
        command_for(endless, *SHORT, "Hi"), input=b""
    )


def test_a_trained_model_remembers_the_turn_before(chat, granite):
    terminal = chat(granite, "--max-tokens=24", "--temperature=0")
    terminal.type("My parrot is called Bartholomew. Say OK.")
    assert "Bartholomew" in terminal.type("What is my parrot called?")
    total, cached = terminal.prompt_tokens()
    assert total - cached < 25
