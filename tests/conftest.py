"""What the tests need from outside. Without it they skip, or with `SISKIN_TEST_ALL` they fail."""

import io
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageDraw


def skip(reason):
    (pytest.fail if os.environ.get("SISKIN_TEST_ALL") else pytest.skip)(reason)


def trained(name):
    path = Path(os.environ.get("SISKIN_TEST_MODELS", "absent")) / name
    return path if path.exists() else skip(f"SISKIN_TEST_MODELS has no {name}")


@pytest.fixture(scope="session")
def granite():
    return trained("granite")


@pytest.fixture(scope="session")
def minilm():
    return trained("sentence-transformers--all-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def smolvlm():
    return trained("HuggingFaceTB--SmolVLM-256M-Instruct")


@pytest.fixture(scope="session")
def picture():
    """Draws a circle or a square on white, and returns the file. Grain makes that large."""

    def draw(colour, shape, form="PNG", side=400, is_grainy=False):
        image, file = Image.new("RGB", (side, side), "white"), io.BytesIO()
        pen = ImageDraw.Draw(image)
        box = [side // 5, side // 5, 4 * side // 5, 4 * side // 5]
        {"circle": pen.ellipse, "square": pen.rectangle}[shape](box, fill=colour)
        if is_grainy:
            image = Image.blend(image, Image.effect_noise(image.size, 100).convert("RGB"), 0.1)
        image.save(file, form, quality=95)
        return file.getvalue()

    return draw


@pytest.fixture(scope="session")
def program():
    return lambda name: shutil.which(name) or skip(f"{name} is not installed")


@pytest.fixture(scope="session")
def fixtures():
    return Path(__file__).parent / "fixtures"


@pytest.fixture(scope="session")
def endless(fixtures, tmp_path_factory):
    """A tiny, greedy model that never ends its turn, so that a test has time to stop it."""
    folder = tmp_path_factory.mktemp("endless")
    shutil.copytree(fixtures / "granite/hf", folder, dirs_exist_ok=True)
    for name in ["config.json", "generation_config.json", "tokenizer_config.json"]:
        lines = (folder / name).read_text().replace(": 8192", ": 131072").splitlines()
        (folder / name).write_text("\n".join(line for line in lines if "eos_token" not in line))
    settings, template = folder / "generation_config.json", folder / "chat_template.jinja"
    settings.write_text(settings.read_text().replace("{", '{"do_sample": false,'))
    # A control token right after a message would end the turn.
    template.write_text(template.read_text().replace("<turn|>", ".<turn|>"))
    return folder
