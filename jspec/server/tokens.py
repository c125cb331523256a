"""The routes that only tokenize."""

from pydantic import Field

from jspec.api.llm_engine import LLMEngine
from jspec.errors import JspecError
from jspec.server.bodies import ChatBody, Strict
from jspec.server.errors import Refusal
from jspec.server.prompts import encode_chat
from jspec.server.replies import Json
from jspec.text.templates import ChatOptions


class TokenizeText(Strict):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ChatBody):
    idle_values = ChatBody.idle_values | {"add_special_tokens": [False]}
    return_token_strs: bool = False


class DetokenizeBody(Strict):
    model: str | None = None
    tokens: list[int] = Field(fail_fast=True)


def parse_tokenize(given: Json) -> TokenizeText | TokenizeChat:
    return TokenizeChat.parse(given) if "messages" in given else TokenizeText.parse(given)


def tokenize(engine: LLMEngine, body: TokenizeText | TokenizeChat, chat: ChatOptions) -> Json:
    reader = engine.setup.reader
    if isinstance(body, TokenizeChat):
        ids = encode_chat(engine, body, chat).ids
    else:
        try:
            ids = reader.tokenizer.encode(body.prompt, reader.limit, body.add_special_tokens)
        except JspecError as error:
            raise Refusal(400, str(error), "prompt") from None
    pieces = reader.tokenizer.inner.convert_ids_to_tokens(ids) if body.return_token_strs else None
    limit = engine.setup.limits.max_model_len
    return {"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": pieces}


def detokenize(engine: LLMEngine, body: DetokenizeBody, chat: ChatOptions) -> Json:
    vocab = engine.setup.verifier.config.vocab_size
    limit = engine.setup.limits.max_model_len
    if len(body.tokens) > limit or not all(0 <= token < vocab for token in body.tokens):
        raise Refusal(400, f"tokens takes up to {limit} ids from 0 to {vocab - 1}.", "tokens")
    return {"prompt": engine.setup.reader.tokenizer.inner.decode(body.tokens)}


def count_tokens(engine: LLMEngine, body: ChatBody, chat: ChatOptions) -> Json:
    return {"input_tokens": len(encode_chat(engine, body, chat).ids)}
