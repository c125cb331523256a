"""The routes and fields that agents use, on a scripted model, read by the SDKs' own types."""

import json

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from oracles import scripted
from pydantic import TypeAdapter

from tests.server.conftest import KEY

pytestmark = pytest.mark.lowest
ASKED = [{"role": "user", "content": "Weather?"}]
TYPES = {"city": "string", "zip_code": "string", "days": "integer"}
SCHEMA = {"type": "object", "properties": {key: {"type": x} for key, x in TYPES.items()}}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
SKY = {"type": "object", "properties": {"sky": {"const": "rain"}}, "required": ["sky"]}
SKY["additionalProperties"] = False


@pytest.fixture(scope="module")
def server(serving, tmp_path_factory):
    folder = scripted.write_scripted(tmp_path_factory.mktemp("scripted"), "xml")
    flags = ["--served-model-name=m", "--max-num-seqs=1", "--drafter=none", "--temperature=0"]
    with serving(folder, *flags) as running:
        yield running


def events(server, path, **fields):
    lines = server.post(path, json=fields | {"stream": True}).text.splitlines()
    return [json.loads(x[6:]) for x in lines if x.startswith("data: {")]


def response(server, **fields):
    """Return the whole reply's items, after checking that the stream builds the same."""
    whole = Response.model_validate(server.post("responses", json=fields).json())
    streamed = events(server, "responses", **fields)
    *_, last = map(TypeAdapter(ResponseStreamEvent).validate_python, streamed)
    deltas = "".join(x["delta"] for x in streamed if x["type"].endswith(".delta"))
    parts = [x.arguments if x.type == "function_call" else x.content[0].text for x in whole.output]
    assert [x["sequence_number"] for x in streamed] == list(range(len(streamed)))
    assert (deltas, last.response.output_text) == ("".join(parts), whole.output_text)
    assert last.response.usage.output_tokens == whole.usage.output_tokens > 0
    return whole


def test_responses_hold_text_reasoning_json_and_a_tool_loop(server):
    assert response(server, input="Hi", store=True).output_text == scripted.GREETING
    thought, text = response(server, input="Hi", reasoning={"effort": "low"}).output
    assert (thought.content[0].text, text.content[0].text) == (scripted.THOUGHT, scripted.GREETING)
    as_json = {"format": {"type": "json_schema", "name": "sky", "schema": SKY}}
    assert json.loads(response(server, input="Hi", text=as_json).output_text) == {"sky": "rain"}
    cut = response(server, input="Hi", max_output_tokens=1)
    assert (cut.status, cut.output_text) == ("incomplete", "Hello")

    tools = [{"type": "function", **FUNCTION}]
    (call,) = response(server, input=ASKED, tools=tools).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    assert json.loads(call.arguments) == scripted.ARGUMENTS
    turns = [*ASKED, call.model_dump(), result]
    assert response(server, input=turns, tools=tools).output_text == scripted.REPORT


def test_messages_hold_text_thinking_stops_and_a_tool_loop(server):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    client = anthropic.Anthropic(base_url=server.url, api_key=KEY, http_client=http).messages

    def message(messages=ASKED, **fields):
        fields |= {"model": "m", "max_tokens": 99, "messages": messages}
        whole = anthropic.types.Message.model_validate(server.post("messages", json=fields).json())
        for event in events(server, "messages", **fields):
            TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event)
        with client.stream(**fields) as stream:
            built = stream.get_final_message()
        own = {"text", "thinking", "input"}
        assert [x.model_dump(include=own) for x in built.content] == [
            x.model_dump(include=own) for x in whole.content
        ]
        assert built.stop_reason == whole.stop_reason
        return whole

    plain = message(system="Be brief.")
    counted = client.count_tokens(model="m", messages=ASKED, system="Be brief.").input_tokens
    assert (plain.content[0].text, plain.stop_reason) == (scripted.GREETING, "end_turn")
    assert counted == plain.usage.input_tokens + plain.usage.cache_read_input_tokens
    assert message(stop_sequences=["there"]).stop_sequence == "there"
    thinking = {"type": "enabled", "budget_tokens": 1024}
    assert message(thinking=thinking).content[0].thinking == scripted.THOUGHT

    tools = [{"name": "weather", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}]
    first = message(tools=tools)
    (call,) = first.content
    assert (call.input, first.stop_reason) == (scripted.ARGUMENTS, "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}
    turns = [*ASKED, {"role": "assistant", "content": [call.model_dump()]}]
    turns.append({"role": "user", "content": [result]})
    assert message(turns, tools=tools).content[0].text == scripted.REPORT
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.create(model="other", max_tokens=1, messages=ASKED)


def test_the_fields_that_clients_send_are_honoured(server):
    def chat(messages=ASKED, **fields):
        return server.client.chat.completions.create(model="m", messages=messages, **fields)

    labels = {"metadata": {"a": "b"}, "service_tier": "auto", "prompt_cache_key": "k"}
    idle = {"store": True, "stop": "", "max_tokens": -1, "top_p": 0, "temperature": 50}
    turns = [*ASKED, {"role": "assistant", "content": None, "reasoning": "So."}, *ASKED]
    assert chat(turns, extra_body=labels | idle).choices[0].message.content == scripted.GREETING
    assert chat(reasoning_effort="high").choices[0].message.reasoning == scripted.THOUGHT

    other = {"type": "function", "function": {"name": "moon"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [other]}}
    tools = [{"type": "function", "function": FUNCTION}, other]
    reply = chat(tools=tools, tool_choice=allowed, parallel_tool_calls=False)
    assert [x.function.name for x in reply.choices[0].message.tool_calls] == ["moon"]

    reply = chat(extra_body={"return_token_ids": True})
    post = {"headers": {"Authorization": f"Bearer {KEY}"}}
    tokenized = server.http.post("/tokenize", json={"messages": ASKED}, **post).json()
    written = server.http.post("/detokenize", json={"tokens": reply.choices[0].token_ids}, **post)
    assert tokenized["tokens"] == reply.prompt_token_ids
    assert written.json() == {"prompt": f"{scripted.GREETING}</s>"}
    usage = {"include_usage": True, "continuous_usage_stats": True}
    counts = [x.usage.completion_tokens for x in chat(stream=True, stream_options=usage)]
    assert counts == sorted(counts) and counts[0] < counts[-1] == 3


@pytest.mark.parametrize(
    ("path", "fields", "status", "said"),
    [
        ("responses", {"input": "Hi", "previous_response_id": "r"}, 400, "stores nothing"),
        ("responses", {"input": "Hi", "tools": [{"type": "web_search"}]}, 400, "hosts no tools"),
        ("responses", {"input": "Hi", "truncation": "auto"}, 400, "truncation"),
        ("messages", {"messages": ASKED, "mcp_servers": [{}]}, 400, "mcp_servers"),
        ("chat/completions", {"messages": ASKED, "verbosity": "low"}, 400, "verbosity"),
        ("embeddings", {}, 404, "POST /v1/responses, POST /v1/messages"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, path, fields, status, said):
    reply = server.post(path, json=fields)
    assert reply.status_code == status and said in reply.json()["error"]["message"]


def test_every_route_but_health_and_metrics_needs_the_key(server):
    for path in (
        "v1/responses",
        "v1/messages",
        "v1/messages/count_tokens",
        "tokenize",
        "detokenize",
    ):
        assert server.http.post(f"/{path}", json={}).status_code == 401
    with pytest.raises(openai.NotFoundError):
        server.client.responses.create(model=server.model, input="Hi")
