"""Structured outputs and tool calls, through the openai client and a real server process."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests import tiny
from tests.helpers import SMOLLM2

ASKED = [{"role": "user", "content": "What is the weather in Oslo?"}]


class Weather(pydantic.BaseModel):
    """Return the weather in a city."""

    city: Literal["Oslo", "Tromsø"]
    days: int = pydantic.Field(ge=1, le=7)


def test_the_clients_parse_and_a_streamed_tool_loop(server):
    completions = server.client.chat.completions
    usual = {"model": server.model, "max_tokens": 200, "temperature": 1}
    message = completions.parse(messages=ASKED, response_format=Weather, **usual).choices[0].message
    assert isinstance(message.parsed, Weather)

    usual["tools"] = [openai.pydantic_function_tool(Weather)]
    named = {"type": "function", "function": {"name": "Weather"}}
    with completions.stream(
        messages=[*ASKED, message, *ASKED], tool_choice=named, **usual
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and not choice.message.content
    assert isinstance(call.function.parsed_arguments, Weather)
    messages = [
        *ASKED,
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": "Rain"},
    ]
    reply = completions.create(messages=messages, tool_choice=named, **usual).choices[0].message
    assert reply.content is None and reply.tool_calls[0].id != call.id


def test_reasoning_comes_apart_from_content_and_goes_back_to_the_template(server):
    body = {"messages": [{"role": "assistant", "content": "a", "reasoning": "12345"}], "seed": 1}
    options = {"tools": tiny.TOOLS, "chat_template_kwargs": {"think": True}}
    whole = server.post("chat/completions", json=body | options).json()
    message = whole["choices"][0]["message"]
    assert message["reasoning"] and message["content"] == ""
    assert whole["usage"]["prompt_tokens"] == len("12345tides;SaaESa<think>")  # S and E are tokens


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"response_format": {"type": "json_schema"}}, "response_format", "needs json_schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
            "response_format",
            '"not"',
        ),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs", "unclosed group"),
        (
            {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}},
            "response_format",
            "not both",
        ),
    ],
)
def test_a_bad_constraint_is_a_400_that_names_the_field(server, fields, param, words):
    for route, prompt in (
        ("chat/completions", {"messages": ASKED}),
        ("completions", {"prompt": "a"}),
    ):
        response = server.post(route, json=prompt | fields)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)
        assert words in response.json()["error"]["message"]


class Person(pydantic.BaseModel):
    name: str
    age: int


@pytest.mark.sweep
def test_the_1_7b_extracts_a_record_and_answers_from_a_tools_result(serving):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    weather = {"name": "get_weather", "description": "Get a city's weather.", "parameters": city}
    with serving(
        SMOLLM2.replace("135M", "1.7B"), "--max-num-seqs", 1, "--temperature", 0
    ) as server:
        completions = server.client.chat.completions
        text = [{"role": "user", "content": "Extract the person as JSON: Ada Byron is 36."}]
        reply = completions.parse(model=server.model, messages=text, response_format=Person)
        assert reply.choices[0].message.parsed == Person(name="Ada Byron", age=36)

        usual = {"model": server.model, "tools": [{"type": "function", "function": weather}]}
        (choice,) = completions.create(messages=ASKED, **usual).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        result = {
            "role": "tool",
            "tool_call_id": call.id,
            "content": '{"celsius": 12, "sky": "snow"}',
        }
        (choice,) = completions.create(messages=[*ASKED, choice.message, result], **usual).choices
        assert choice.finish_reason == "stop" and "12" in choice.message.content
