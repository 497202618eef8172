"""Real clients against trained Granite, which `SISKIN_TEST_MODELS` must have."""

import pytest
from server import Server


@pytest.fixture(scope="session", autouse=True)
def other_programs(tmp_path_factory):
    """An empty folder, in place of the models that this machine has."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ["OLLAMA_MODELS", "HF_HUB_CACHE"]:
            patch.setenv(name, str(tmp_path_factory.mktemp("models")))
        yield


@pytest.fixture(scope="session")
def server(granite, tmp_path_factory):
    flags = ["--device=cpu", "--context=32768", "--api-key=secret"]
    with Server(granite, tmp_path_factory.mktemp("home"), *flags) as server:
        yield server


@pytest.fixture
def weather():
    """A tool's name, description and schema, and a question that needs it."""
    city = {"type": "string", "description": "The name of the city"}
    schema = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    tool = {"name": "get_weather", "description": "Get the current weather in a city."}
    return tool, schema, "What is the weather in Boston right now?"
