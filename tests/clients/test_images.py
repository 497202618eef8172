"""Trained SmolVLM is shown generated pictures through the official packages."""

import base64

import anthropic
import ollama
import openai
import pytest
from server import Server

COLOUR = "What color is the shape? Answer with one word."
SHAPE = "Is this a circle or a square? Answer with one word."
BRIEF = {"model": "smolvlm", "temperature": 0}


@pytest.fixture(scope="module")
def seeing(smolvlm, tmp_path_factory):
    flags = ["--device=cpu", "--image-tokens=64"]
    with Server(smolvlm, tmp_path_factory.mktemp("home"), *flags) as server:
        yield server


def encoded(data):
    return base64.b64encode(data).decode()


def test_openais_package_on_chat_completions_and_responses(seeing, picture):
    client = openai.OpenAI(base_url=f"{seeing.url}/v1", api_key="none")

    def ask(url):
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": COLOUR}]
        messages = [{"role": "user", "content": parts}]
        return client.chat.completions.create(messages=messages, max_tokens=8, **BRIEF)

    red, blue = (
        f"data:image/png;base64,{encoded(picture(it, 'circle'))}" for it in ["red", "blue"]
    )
    assert "red" in ask(red).choices[0].message.content.lower()
    assert "blue" in ask(blue).choices[0].message.content.lower()
    again = ask(red)
    assert "red" in again.choices[0].message.content.lower()
    assert again.usage.prompt_tokens_details.cached_tokens > 64
    with pytest.raises(openai.BadRequestError, match="fetches no address"):
        ask(f"{seeing.url}/web/icon.svg")

    parts = [{"type": "input_image", "image_url": blue}, {"type": "input_text", "text": SHAPE}]
    messages = [{"role": "user", "content": parts}]
    first = client.responses.create(input=messages, max_output_tokens=8, **BRIEF)
    assert "circle" in first.output_text.lower()
    second = client.responses.create(
        input=COLOUR, previous_response_id=first.id, max_output_tokens=8, **BRIEF
    )
    assert "blue" in second.output_text.lower()


def test_anthropics_package_counts_and_shows_a_large_photograph(seeing, picture):
    client = anthropic.Anthropic(base_url=seeing.url, api_key="none").messages
    data = encoded(picture("green", "square", "JPEG", side=3500, is_grainy=True))
    assert len(data) > 5 << 20
    source = {"type": "base64", "media_type": "image/jpeg", "data": data}
    content = [{"type": "image", "source": source}, {"type": "text", "text": COLOUR}]
    messages = [{"role": "user", "content": content}]
    counted = client.count_tokens(model="smolvlm", messages=messages).input_tokens
    answer = client.create(
        model="smolvlm", messages=messages, max_tokens=8, extra_body={"temperature": 0}
    )
    assert "green" in answer.content[0].text.lower()
    assert 64 < counted == answer.usage.input_tokens + answer.usage.cache_read_input_tokens


def test_ollamas_package(seeing, picture):
    client, options = ollama.Client(seeing.url), {"temperature": 0, "num_predict": 8}
    assert "vision" in client.show("smolvlm").capabilities
    message = {"role": "user", "content": COLOUR, "images": [picture("yellow", "square", "WEBP")]}
    assert "yellow" in client.chat("smolvlm", [message], options=options).message.content.lower()
