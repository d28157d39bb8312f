"""LangChain's standard tests of a chat model, through `ChatOpenAI`. `make test-langchain` runs this."""

import huggingface_hub
import pytest
from harness import Server
from langchain_core.exceptions import OutputParserException
from langchain_openai import ChatOpenAI
from langchain_tests import integration_tests, unit_tests
from text.folders import write_random

MODEL = "SmolLM2-135M-Instruct"

# Each fails on what the model says, with this error. docs/tools.md gives the reasons.
NEEDS_A_STRONGER_MODEL = {
    "test_agent_loop": AssertionError,
    "test_json_mode": OutputParserException,
    "test_structured_output_pydantic_2_v1": AssertionError,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    other = tmp_path_factory.mktemp("models") / "other"
    write_random(other)
    env = {"HF_HUB_CACHE": huggingface_hub.constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": 1}
    with Server(
        f"hf:HuggingFaceTB/{MODEL}", other, args=["--device", "cpu", "--kv-tokens", 4096], env=env
    ) as server:
        yield server
        server.assert_sound()


class TestUnit(unit_tests.ChatModelUnitTests):
    chat_model_class = ChatOpenAI

    @property
    def chat_model_params(self):
        return {"model": MODEL, "base_url": "http://127.0.0.1:8001/v1", "api_key": "unused"}

    @property
    def init_from_env_params(self):
        return {"OPENAI_API_KEY": "unused"}, {"model": MODEL}, {"openai_api_key": "unused"}


class TestIntegration(integration_tests.ChatModelIntegrationTests):
    chat_model_class = ChatOpenAI
    supports_json_mode = True
    model_override_value = "other"

    @pytest.fixture(autouse=True)
    def connect(self, server, request):
        self.base_url = f"http://{server.target}/v1"
        if error := NEEDS_A_STRONGER_MODEL.get(request.node.originalname):
            request.applymarker(
                pytest.mark.xfail(reason="it needs a stronger model", raises=error, strict=True)
            )

    @property
    def chat_model_params(self):
        connection = {"base_url": self.base_url, "api_key": "unused", "max_retries": 0}
        # Without a penalty, so small a model repeats itself for ever when it decodes greedily.
        sampling = {"temperature": 0, "frequency_penalty": 0.5, "max_tokens": 256}
        return {"model": MODEL, "stream_usage": True, **sampling, **connection}
