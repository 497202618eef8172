"""The official `ollama` package, on /api/chat and /api/generate."""

import json

import ollama
import pydantic
import pytest

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
BRIEF = {"model": "granite", "options": ollama.Options(temperature=0, num_predict=10)}
GREEDY = {"model": "granite", "options": ollama.Options(temperature=0, num_predict=60)}


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    is_capital: bool


@pytest.fixture
def client(server):
    return ollama.Client(server.url, headers={"authorization": "Bearer secret"})


def test_chat_streamed_and_not(client):
    whole = client.chat(messages=QUESTION, logprobs=True, keep_alive="1h", **BRIEF)
    assert "Paris" in whole.message.content
    assert (whole.done, whole.done_reason, whole.eval_count) == (True, "length", 10)
    assert "".join(token.token for token in whole.logprobs) == whole.message.content
    assert whole.total_duration > whole.prompt_eval_duration + whole.eval_duration

    parts = list(client.chat(messages=QUESTION, stream=True, think=False, **BRIEF))
    assert "".join(part.message.content for part in parts) == whole.message.content
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]


def test_a_python_function_is_called_and_its_result_used(client, weather):
    def get_weather(city: str) -> str:
        """Get the current weather in a city.

        Args:
            city: The name of the city
        """
        return f"17 degrees in {city}"

    messages = [{"role": "user", "content": weather[2]}]
    first = client.chat(messages=messages, tools=[get_weather], **GREEDY).message
    (call,) = first.tool_calls
    result = get_weather(**call.function.arguments)
    messages += [first, {"role": "tool", "tool_name": call.function.name, "content": result}]
    answer = client.chat(messages=messages, tools=[get_weather], **GREEDY).message.content
    assert "17" in answer and "Boston" in answer


def test_a_schema_is_met(client):
    schema = City.model_json_schema()
    reply = client.generate(prompt="Describe Paris in JSON.", format=schema, **GREEDY)
    assert list(json.loads(reply.response)) == ["name", "is_capital"]
    assert "Paris" in City.model_validate_json(reply.response).name


def test_generate_with_a_context_and_raw(client):
    first = client.generate(prompt="My name is Quentin. Say OK.", **BRIEF)
    second = client.generate(prompt="What is my name?", context=first.context, **BRIEF)
    assert "Quentin" in second.response

    options = {"temperature": 0, "stop": [" 8"]}
    raw = client.generate("granite", "1, 2, 3, 4,", raw=True, options=options)
    assert (raw.response, raw.done_reason) == (" 5, 6, 7,", "stop")
    assert client.generate("granite").done_reason == "load"


def test_errors(client, server):
    picture = {"role": "user", "content": "What is this?", "images": [b"\x89PNG"]}
    with pytest.raises(ollama.ResponseError, match="reads only text") as refusal:
        list(client.chat(messages=[picture], stream=True, **BRIEF))
    assert refusal.value.status_code == 400
    with pytest.raises(ollama.ResponseError) as refusal:
        ollama.Client(server.url).chat(messages=QUESTION, **BRIEF)
    assert refusal.value.status_code == 401


def test_models_are_listed_shown_and_seen_loaded(client):
    client.generate("granite:latest")
    listed, loaded = client.list().models[0], client.ps().models[0]
    assert listed.model == loaded.model == "granite:latest"
    assert listed.size > 10**9 and loaded.context_length == 32768
    assert loaded.expires_at > listed.modified_at
    shown = client.show("granite")
    assert "tools" in shown.capabilities
    assert shown.modelinfo[f"{shown.details.family}.context_length"] == 32768
    with pytest.raises(ollama.ResponseError, match="no catalog name"):
        client.pull("llama3.2")
