"""A real server process, with the official client. Tiny random weights."""

import base64
import contextlib
import io
import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from jspec import LLM, SamplingParams
from jspec.api.llm import engine_of
from jspec.cli.main import run
from tests import tiny
from tests.helpers import transformers_model
from tests.server.conftest import BAN_POISON, KEY, OTHER_KEY, POISON, TOOL_TEMPLATE

pytestmark = pytest.mark.lowest
HELLO = [{"role": "user", "content": "#838"}]
ENDLESS = {"max_tokens": 16000, "extra_body": {"ignore_eos": True}}


def chat(server, messages=HELLO, **options):
    return server.client.chat.completions.create(model=server.model, messages=messages, **options)


def complete(server, prompt, **options):
    return server.client.completions.create(model=server.model, prompt=prompt, **options)


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def idle(server):
    metrics = server.metrics()
    return metrics["requests_running"] == metrics["requests_waiting"] == 0


def test_a_chat_is_the_librarys_and_its_stream_has_every_logprob(server, llm_with):
    options = {"n": 2, "seed": 5, "temperature": 0.3, "top_p": 0.9, "frequency_penalty": 0.1}
    params = SamplingParams(**options, max_tokens=40, logprobs=2, logit_bias={POISON: -np.inf})
    expected = llm_with("eagle3").chat(HELLO, params)
    options |= {"max_completion_tokens": 40, "logprobs": True, "top_logprobs": 2}
    whole = chat(server, **options)
    *pieces, last = chat(server, **options, stream=True, stream_options={"include_usage": True})
    ChatCompletion.model_validate(whole.to_dict())
    for piece in (*pieces, last):
        ChatCompletionChunk.model_validate(piece.to_dict())
    for choice, result in zip(whole.choices, expected, strict=True):
        records = choice.logprobs.content
        assert (choice.message.content, choice.finish_reason) == (result.text, result.finish_reason)
        assert [bytes(x.bytes) for x in records] == [x.bytes for x in result.logprobs]
        values = [[x.logprob, *(top.logprob for top in x.top_logprobs)] for x in records]
        right = [[x.logprob, *(top.logprob for top in x.top)] for x in result.logprobs]
        np.testing.assert_allclose(values, right, atol=1e-4)

        own = [x.choices[0] for x in pieces if x.choices[0].index == choice.index]
        streamed = [record for x in own for record in x.logprobs.content]
        assert "".join(x.delta.content for x in own) == result.text
        assert [x.token for x in streamed] == [x.token for x in records]
        np.testing.assert_allclose([x.logprob for x in streamed], np.array(values)[:, 0], atol=1e-4)
        assert [x.delta.role for x in own] == ["assistant", *[None] * (len(own) - 1)]
        assert [x.finish_reason for x in own] == [*[None] * (len(own) - 1), result.finish_reason]
    accepted = sum(x.stats.num_accepted_tokens for x in expected)
    drafts = whole.usage.completion_tokens_details
    assert (last.usage, last.choices) == (whole.usage, [])
    assert whole.usage.prompt_tokens == len(expected[0].prompt_token_ids)
    assert whole.usage.completion_tokens == sum(len(x.token_ids) for x in expected)
    assert drafts.accepted_prediction_tokens == accepted > 0
    assert drafts.rejected_prediction_tokens + accepted == sum(
        x.stats.num_draft_tokens for x in expected
    )


def test_with_a_prediction_the_usage_counts_its_tokens(server):
    options = {"logit_bias": dict.fromkeys(map(str, range(64, 90)), 30), "max_tokens": 20}
    text = chat(server, **options).choices[0].message.content
    parts = [{"type": "text", "text": x} for x in (text[:12], "123")]
    for content, counts in ((text, (20, 0)), (parts, (12, 3)), ("", (0, 0))):
        reply = chat(server, prediction={"type": "content", "content": content}, **options)
        details = reply.usage.completion_tokens_details
        assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == counts
        assert reply.choices[0].message.content == text
    refused = server.post("chat/completions", json={"messages": HELLO, "prediction": text})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "prediction")


def test_stop_strings_and_the_flags_defaults_hold(server):
    whole = chat(server)  # The checkpoint advises greedy decoding.
    text = whole.choices[0].message.content
    stopped = chat(server, temperature=0, stop=text[9:11]).choices[0]
    assert (whole.usage.completion_tokens, whole.choices[0].logprobs) == (24, None)
    assert (stopped.message.content, stopped.finish_reason) == (
        text.partition(text[9:11])[0],
        "stop",
    )


@pytest.mark.oracle
def test_an_echo_scores_the_prompt_as_transformers_does(server, model, llm_with):
    import torch

    prompts = [engine_of(llm_with(None)).requests.encode(text) for text in ("naïve " * 30, "a")]
    reply = complete(server, prompts, echo=True, logprobs=1, max_tokens=0)
    for ids, choice in zip(prompts, reply.choices, strict=True):
        scores = transformers_model(model)(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
        (first, *values), (top, *tops) = (
            choice.logprobs.token_logprobs,
            choice.logprobs.top_logprobs,
        )
        assert (first, top) == (None, None)
        np.testing.assert_allclose(values, scores[list(range(len(scores))), ids[1:]], atol=1e-4)
        np.testing.assert_allclose(
            [max(x.values()) for x in tops], scores.max(-1).values, atol=1e-4
        )
    assert [x.text for x in reply.choices] == ["naïve " * 30, "a"]
    assert reply.choices[0].logprobs.text_offset[:6] == [0, 1, 2, 2, 3, 4]
    assert reply.choices[0].logprobs.tokens[1:4] == ["a", "bytes:\\xc3", "bytes:\\xaf"]
    assert reply.usage.completion_tokens == 0


def test_a_text_stream_adds_up_to_the_whole_reply(server):
    Completion.model_validate(complete(server, "ab", logprobs=1).to_dict())
    options = {"echo": True, "logprobs": 2, "seed": 1, "logit_bias": {"64": 50, "65": 50}}
    (whole,) = complete(server, "xyz", **options).choices
    pieces = [x.choices[0] for x in complete(server, "xyz", **options, stream=True)]
    assert "".join(x.text for x in pieces) == whole.text == "".join(whole.logprobs.tokens)
    assert whole.logprobs.text_offset == list(range(27))
    for name, values in whole.logprobs.to_dict().items():
        assert [value for x in pieces for value in getattr(x.logprobs, name)] == values


def test_the_templates_options_and_tool_calls_reach_it(server, llm_with):
    call = {"id": "1", "type": "function", "function": {"name": "tides", "arguments": '{"a": 1}'}}
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "1", "content": "6"}]
    messages += [{"role": "assistant", "content": [{"type": "text", "text": "At"}]}]
    options = {"tools": tiny.TOOLS, "continue_final_message": True}
    options["chat_template_kwargs"] = {"enable_thinking": False}
    sampling = {"temperature": 0, "max_tokens": 9, "skip_special_tokens": False}
    params = SamplingParams(**sampling, logit_bias={POISON: float("-inf")})
    (expected,) = llm_with(None).chat(messages, params, chat_template=TOOL_TEMPLATE, **options)
    reply = chat(server, messages, extra_body=options | sampling | {"add_generation_prompt": False})
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
    assert reply.choices[0].message.content == expected.text


def image(url):
    return {
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
        ]
    }


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "function", "function": {}}]}, "tools"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"no_such_field": 1}, "no_such_field"),
        *(({"temperature": x}, "temperature") for x in (-1, "1", True, 10**400)),
        ({"n": 0}, "n"),
        ({"n": 9}, "n"),
        ({"seed": 2**64}, "seed"),
        ({"stop": ["a"] * 17}, "stop"),
        ({"stop_token_ids": [1] * 257}, "stop_token_ids"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"logit_bias": {"300": 1}}, "logit_bias"),
        *(({"logit_bias": x}, "logit_bias") for x in ({"a": 1}, {"1": "1"}, {"1": 101}, [1])),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 3}]}, "messages[0].content"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"chat_template": tiny.TEMPLATE}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "messages"),
        *(
            ({"messages": [{"role": "user", "content": "a" * x}]}, "messages")
            for x in (17000, 10**7)
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "image", "image": __file__}]}]},
            "messages[0]",
        ),
        *(
            (image(x), "messages")
            for x in (__file__, f"file://{__file__}", "data:image/png;base64,AA==")
        ),
    ],
    ids=lambda x: str(x)[:40].encode("ascii", "replace").decode(),
)
def test_a_bad_field_gets_a_400_that_names_it(server, fields, param):
    reply = server.post("chat/completions", content=json.dumps({"messages": HELLO} | fields))
    error = reply.json()["error"]
    assert (reply.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"].startswith(param)
    assert error.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("prompt", [None, "", [], [[]], [1.5], [300], [True], ["a", 1], {"a": 1}])
def test_a_bad_prompt_gets_a_400(server, prompt):
    reply = server.post("completions", json={"prompt": prompt})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "prompt")


def test_fields_that_ask_for_nothing_are_taken(server):
    earlier = chat(server, seed=0).choices[0].message.model_dump()
    messages = [{"role": "developer", "content": "Be brief."}, *HELLO, earlier, *HELLO]
    assert chat(
        server, messages, tools=[], stop=None, user="me", response_format={"type": "text"}
    ).choices


def test_too_many_images_are_refused_before_any_is_decoded(server):
    with pytest.raises(openai.BadRequestError, match="16 images"):
        chat(server, image("data:image/png;base64,AA==")["messages"] * 17)


def test_no_url_is_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        with pytest.raises(openai.BadRequestError, match="fetches nothing"):
            chat(server, **image(f"http://127.0.0.1:{bait.getsockname()[1]}/a.png"))
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_other_refusals_have_the_same_shape(server):
    replies = {
        400: [server.post("completions", content=x) for x in (b"{", b"[]", b"\xff", b"[" * 10**5)],
        401: [
            server.http.get("/v1/models", headers=x)
            for x in ({}, {"Authorization": b"Bearer \xe9"})
        ],
        403: [server.http.post("/v1/completions", headers={"Origin": "http://a.example"})],
        404: [
            server.post("embeddings"),
            server.post("completions", json={"prompt": "a", "model": "x"}),
        ],
        405: [server.post("models")],
        413: [
            server.post("completions", content=x)
            for x in (b" " * 17 * 2**20, iter([b" " * 2**20] * 17))
        ],
    }
    for status, each in replies.items():
        assert all(x.status_code == status and x.json()["error"]["message"] for x in each), status
    assert [x.id for x in server.client.models.list()] == [server.model]
    assert server.http.get("/health").status_code == 200


def test_a_full_queue_refuses_only_its_like_and_a_dropped_stream_frees_it(server):
    before = server.metrics()
    with chat(server, stream=True, n=8, **ENDLESS) as stream:
        next(stream)
        with pytest.raises(openai.RateLimitError):
            chat(server, n=5)
        assert chat(server, max_tokens=1, extra_body={"min_tokens": 1}).choices
    wait_for(lambda: idle(server))
    after = server.metrics()
    assert after["requests_total:cancelled"] - before["requests_total:cancelled"] == 8
    assert after["requests_total:length"] == before["requests_total:length"] + 1
    assert len(chat(server, n=8).choices) == 8


def test_a_client_that_fills_the_queue_does_not_shut_another_out(server):
    with contextlib.ExitStack() as streams:
        for _ in range(8):
            streams.enter_context(chat(server, stream=True, **ENDLESS))
        with pytest.raises(openai.RateLimitError):
            chat(server)
        assert chat(server, extra_headers={"Authorization": f"Bearer {OTHER_KEY}"}).choices
    wait_for(lambda: idle(server))


def test_pages_are_reused_only_for_the_same_key_user_and_salt(server):
    asked = [{"role": "user", "content": "A secret. " * 4}]
    senders = [
        {},
        {"extra_headers": {"Authorization": f"Bearer {OTHER_KEY}"}},
        {"user": "a"},
        {"user": "b"},
        {"safety_identifier": "c"},
        {"extra_body": {"cache_salt": "a"}},
    ]

    def cached(messages):
        replies = (chat(server, messages, max_tokens=1, **sender) for sender in senders)
        return {reply.usage.prompt_tokens_details.cached_tokens for reply in replies}

    assert cached(asked) == {0}
    assert cached([*asked, {"role": "assistant", "content": "Yes?"}, *HELLO]) == {32}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "give --api-key, or --no-api-key"),
        (["--api-key", "a", "--no-api-key"], "contradicts"),
        (["--api-key", "a", "--api-key", " "], "--api-key is empty"),
        (["--allowed-origins", "localhost:3000"], "takes origins such as"),
    ],
)
def test_an_unsafe_start_is_refused_before_anything_listens(flags, message, capsys, monkeypatch):
    monkeypatch.delenv("JSPEC_API_KEY", raising=False)
    monkeypatch.setattr(socket, "create_server", None)
    assert run(["serve", "--model", "./nowhere", *flags]) == 1
    assert message in capsys.readouterr().err


def test_a_client_that_leaves_a_whole_reply_frees_its_slot(server):
    before = server.metrics()["requests_total:cancelled"]
    body = json.dumps({"prompt": "a", "max_tokens": 16000, "ignore_eos": True, "n": 8})
    head = f"Host: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as client:
        client.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        wait_for(lambda: not idle(server))
    wait_for(lambda: idle(server))
    assert server.metrics()["requests_total:cancelled"] == before + 8


def test_a_failing_request_leaves_the_others_alone(server):
    def text(prompt, stream):
        try:
            reply = complete(server, prompt, seed=1, temperature=1, max_tokens=100, stream=stream)
            return "".join(x.choices[0].text for x in (reply if stream else [reply]))
        except openai.APIError as error:
            return "NaN" in error.message

    expected = text([1, 2], False)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(text, [[1, 2], [1, POISON]] * 4, [False, False, True, True] * 2))
    assert results == [expected, True] * 4


def test_metrics_count_acceptance_by_position(server):
    before, usage, after = server.metrics(), chat(server, temperature=0).usage, server.metrics()
    gained = {name: value - before.get(name, 0) for name, value in after.items()}
    counts = [gained[f"accepted_tokens_by_position_total:{position}"] for position in range(3)]
    assert sum(counts) == usage.completion_tokens_details.accepted_prediction_tokens
    assert gained["drafts_total"] >= counts[0] >= counts[1] >= counts[2] > 0
    assert gained["generation_tokens_total"] == usage.completion_tokens
    assert gained["time_to_first_token_seconds_count"] == 1


def test_a_port_in_use_is_refused_before_the_model_loads(server, capsys):
    assert run(["serve", "--model", "./nowhere", "--port", str(server.http.base_url.port)]) == 1
    assert "Cannot listen on 127.0.0.1" in capsys.readouterr().err


@pytest.mark.slow
def test_a_shutdown_leaves_no_reader_waiting(serving, server):
    with serving(server.model, "--drafter", "none", "--max-num-seqs", 1, *BAN_POISON) as own:
        running, queued = (chat(own, stream=True, **ENDLESS) for _ in range(2))
        next(running)
        own.process.send_signal(signal.SIGINT)
        for stream in (running, queued):
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
        assert own.process.wait(30) in (0, 130)


@pytest.mark.slow
@pytest.mark.oracle
def test_an_image_comes_as_a_data_url(serving, tmp_path):
    from tests import tiny_vision

    model = tiny_vision.save(tiny_vision.new_model(), tmp_path / "model")
    (picture := tiny_vision.noise(60, 40)).save(file := io.BytesIO(), "PNG")
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=0)
    (expected,) = LLM(model, drafter=None).chat(tiny_vision.chat(picture), params)
    with serving(model, "--drafter", "none", "--max-num-seqs", 1) as server:
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        reply = chat(server, **image(url), temperature=0, max_tokens=8, logprobs=True)
        with pytest.raises(openai.BadRequestError, match="not a PNG"):
            chat(server, **image("data:image/png;base64,AAAA"))
    values = [x.logprob for x in reply.choices[0].logprobs.content]
    np.testing.assert_allclose(values, [x.logprob for x in expected.logprobs], atol=1e-4)


def test_usage_counts_a_reused_prompt_once(server):
    ask = {"model": server.model, "prompt": "Once more. " * 4, "max_tokens": 2, "n": 2}
    before = server.metrics()["cached_prompt_tokens_total"]
    first, second = (server.client.completions.create(**ask).usage for _ in range(2))
    assert [x.prompt_tokens_details.cached_tokens for x in (first, second)] == [0, 32]
    assert server.metrics()["cached_prompt_tokens_total"] - before == 3 * 32
