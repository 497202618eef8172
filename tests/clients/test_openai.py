import json
import math
import urllib.request

import jsonschema
import openai
import pydantic
import pytest
from prometheus_client.parser import text_string_to_metric_families

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "granite", "temperature": 0}
BRIEF = {**GREEDY, "max_tokens": 16}


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    is_capital: bool
    districts: int = pydantic.Field(ge=1, le=99)


@pytest.fixture
def client(server):
    # The last has the package check each answer against its own types.
    options = {"api_key": "secret", "max_retries": 0, "_strict_response_validation": True}
    return openai.OpenAI(base_url=f"{server.url}/v1", **options)


def test_chat_streamed_and_not_with_a_warm_second_turn(client):
    assert [model.id for model in client.models.list()] == ["granite"]
    whole = client.chat.completions.create(messages=QUESTION, logprobs=True, **BRIEF)
    choice = whole.choices[0]
    assert "Paris" in choice.message.content
    assert "".join(token.token for token in choice.logprobs.content) == choice.message.content
    assert all(0 < math.exp(token.logprob) <= 1 for token in choice.logprobs.content)

    usage = {"include_usage": True}
    with client.chat.completions.stream(messages=QUESTION, stream_options=usage, **BRIEF) as stream:
        assert "Paris" in "".join(it.delta for it in stream if it.type == "content.delta")

    messages = [*QUESTION, choice.message, {"role": "user", "content": "And of Italy?"}]
    second = client.chat.completions.create(messages=messages, **BRIEF)
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= whole.usage.prompt_tokens


def test_a_text_completion_ends_at_its_stop(client):
    choice = client.completions.create(
        prompt="1, 2, 3, 4,", stop=" 8", logprobs=2, **BRIEF
    ).choices[0]
    assert (choice.text, choice.finish_reason) == (" 5, 6, 7,", "stop")
    assert len(choice.logprobs.top_logprobs[0]) == 2


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_tool_round_trip(client, weather, choice):
    tool, schema, question = weather
    tools = [{"type": "function", "function": {**tool, "parameters": schema}}]
    messages = [{"role": "user", "content": question}]
    common = {**GREEDY, "messages": messages, "tools": tools, "max_tokens": 60}
    first = client.chat.completions.create(tool_choice=choice, **common).choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert "Boston" in json.loads(call.function.arguments)["city"]

    result = {"role": "tool", "tool_call_id": call.id, "content": "17 degrees and foggy"}
    messages += [first.message, result]
    assert "17" in client.chat.completions.create(**common).choices[0].message.content


def test_a_schema_is_met(client):
    messages = [{"role": "user", "content": "Describe Paris in JSON."}]
    answer = client.chat.completions.parse(messages=messages, response_format=City, **GREEDY)
    jsonschema.validate(json.loads(answer.choices[0].message.content), City.model_json_schema())
    response = client.responses.parse(input=messages, text_format=City, **GREEDY)
    assert "Paris" in response.output_parsed.name


def test_responses_with_a_streamed_tool_round_trip(client, weather):
    tool, schema, question = weather
    tools = [{"type": "function", **tool, "parameters": schema, "strict": False}]
    items = [{"role": "user", "content": question}]
    common = {**GREEDY, "input": items, "tools": tools, "max_output_tokens": 60}
    with client.responses.stream(tool_choice="required", **common) as stream:
        (call,) = stream.get_final_response().output
    assert "Boston" in call.arguments

    items += [call.model_dump(exclude={"parsed_arguments"}, exclude_none=True)]
    items += [{"type": "function_call_output", "call_id": call.call_id, "output": "17 degrees"}]
    events = list(client.responses.create(stream=True, **common))
    text = "".join(it.delta for it in events if it.type == "response.output_text.delta")
    assert "17" in text and events[-1].response.output_text == text
    assert events[-1].response.usage.input_tokens_details.cached_tokens > 100


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_several_answers_and_the_likelier_of_two_prompts(client):
    answers = client.chat.completions.create(messages=QUESTION, n=2, **BRIEF).choices
    assert [(it.index, "Paris" in it.message.content) for it in answers] == [(0, True), (1, True)]

    # OpenAI's own types have no room for the first token's null, which its API sends too.
    lax = openai.OpenAI(base_url=client.base_url, api_key="secret")
    prompts = [f"The capital of France is {city}" for city in ["Paris", "Rome"]]
    echoes = lax.completions.create(prompt=prompts, echo=True, logprobs=0, max_tokens=0, **GREEDY)
    assert [choice.text for choice in echoes.choices] == prompts
    paris, rome = (sum(choice.logprobs.token_logprobs[1:]) for choice in echoes.choices)
    assert paris > rome


def test_a_response_goes_on_from_a_stored_one_until_that_is_deleted(client):
    common = {**GREEDY, "max_output_tokens": 12}
    first = client.responses.create(input=QUESTION, **common)
    common |= {"input": "And of Italy?", "previous_response_id": first.id}
    assert "Rome" in client.responses.create(**common).output_text
    client.responses.delete(first.id)
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(**common)
    assert refusal.value.code == "previous_response_not_found"


def test_errors(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(messages=QUESTION, n=200, **BRIEF)
    assert refusal.value.param == "n"
    with pytest.raises(openai.BadRequestError, match=r"400\d\d tokens > 32768") as refusal:
        client.chat.completions.create(
            messages=[{"role": "user", "content": "7" * 40_000}], **BRIEF
        )
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError, match="makes no embeddings"):
        client.embeddings.create(model="granite", input="a")


def test_prometheus_reads_the_metrics(client, server):
    client.chat.completions.create(messages=QUESTION, model="granite", max_tokens=1)
    request = urllib.request.Request(f"{server.url}/metrics", headers={"x-api-key": "secret"})
    families = text_string_to_metric_families(urllib.request.urlopen(request).read().decode())
    samples = {sample.name: sample.value for family in families for sample in family.samples}
    assert samples["siskin_first_token_seconds_count"] >= 1
    assert samples["siskin_prompt_tokens_total"] > samples["siskin_cached_tokens_total"]
