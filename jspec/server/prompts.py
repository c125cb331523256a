"""Turning a request body into engine requests, and the `Reply` that formats their output."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from jspec.api.llm_engine import LLMEngine
from jspec.api.params import SamplingParams
from jspec.errors import JspecError, PromptTooLong
from jspec.server.bodies import Body, ChatBody, ImagePart, TextBody
from jspec.server.replies import ChatReply, Reply, TextReply
from jspec.text.answers import AnswerForm
from jspec.text.prompts import Encoded
from jspec.text.templates import ChatOptions

MAX_IMAGES = 16
# If an error's message mentions one of these fields, the response names it as `param`.
FIELDS = (
    "logit_bias",
    "stop_token_ids",
    "chat_template_kwargs",
    "continue_final_message",
    "tools",
    "tool_choice",
    "structured_outputs",
    "prediction",
    "min_tokens",
    "ignore_eos",
)


def prepare(
    engine: LLMEngine, name: str, body: Body, params: SamplingParams, chat: ChatOptions
) -> Reply:
    """Tokenize the prompts and decode their images. This is slow, so run it off the event loop."""
    tokenizer = engine.setup.reader.tokenizer
    with _refusing(body):
        if isinstance(body, ChatBody):
            encoded = encode_chat(engine, body, chat, partial(engine.requests.guides, params))
            requests = engine.requests.build_all([encoded], engine.requests.encode, params)
            if body.source is None:
                return ChatReply(name, requests, body)
            return body.source.reply(name, requests, tokenizer)
        assert isinstance(body, TextBody)
        prompts = body.prompts()
        requests = engine.requests.build_all(prompts, engine.requests.encode, params)
    echoes = None
    if body.echo:
        echoes = [x if isinstance(x, str) else tokenizer.inner.decode(x) for x in prompts]
    return TextReply(name, requests, body, tokenizer, echoes)


def encode_chat(
    engine: LLMEngine, body: ChatBody, chat: ChatOptions, *check: Callable[[AnswerForm], object]
) -> Encoded:
    with _refusing(body):
        _check_counts(engine, body)
        messages: Any = body.messages
        return engine.setup.reader.chat(messages, body.chat_options(chat), *check)


@contextmanager
def _refusing(body: Body) -> Iterator[None]:
    try:
        yield
    except JspecError as error:
        prompt = "messages" if isinstance(body, ChatBody) else "prompt"
        raise body.refusal(error, FIELDS, prompt) from None


def _check_counts(engine: LLMEngine, body: ChatBody) -> None:
    if sum(isinstance(part, ImagePart) for part in body.parts) > MAX_IMAGES:
        raise JspecError(f"A request may hold {MAX_IMAGES} images.")
    if max(len(body.parts), len(body.messages)) >= (limit := engine.setup.limits.max_model_len):
        raise PromptTooLong(f"The messages do not fit in a context of {limit} tokens.")
