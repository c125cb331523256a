"""From a request's body to what the engine runs, and the reply that it will fill."""

from jspec.engine.llm import LLM
from jspec.engine.params import SamplingParams
from jspec.errors import JspecError
from jspec.server.bodies import Body, ChatBody, TextBody, TextPart
from jspec.server.errors import Refusal
from jspec.server.replies import ChatReply, Reply, TextReply

MAX_IMAGES = 16  # Each is decoded before its tokens can be counted.


def prepare(llm: LLM, name: str, body: Body, params: SamplingParams) -> Reply:
    """This tokenizes, and decodes images, so it belongs on a thread."""
    field = "messages" if isinstance(body, ChatBody) else "prompt"
    try:
        if isinstance(body, ChatBody):
            parts = [part for message in body.messages for part in message.content]
            texts = [part.text for part in parts if isinstance(part, TextPart)]
            if len(parts) - len(texts) > MAX_IMAGES:
                raise Refusal(400, f"A request may hold {MAX_IMAGES} images.", field)
            _check_size(llm, field, sum(map(len, texts)), max(len(parts), len(body.messages)))
            return ChatReply(name, llm._requests([body.conversation()], llm._reader.chat, params))
        assert isinstance(body, TextBody)
        prompts = body.prompts()
        for prompt in prompts:
            _check_size(
                llm, field, *((len(prompt), 0) if isinstance(prompt, str) else (0, len(prompt)))
            )
        requests = llm._requests(prompts, llm._encode, params)
    except JspecError as error:
        named = (x for x in ("logit_bias", "stop_token_ids") if x in str(error))
        code = "context_length_exceeded" if "leaves no room" in str(error) else None
        raise Refusal(400, str(error), next(named, field), code) from None
    echoes = [x if isinstance(x, str) else _spelled(llm, x) for x in prompts] if body.echo else None
    return TextReply(name, requests, llm._tokenizer, echoes, body.only_echo)


def _check_size(llm: LLM, field: str, characters: int, tokens: int) -> None:
    """Refuse what cannot fit, without the seconds that megabytes of text take to tokenize."""
    if max(characters / llm._tokenizer.longest_token, tokens) >= llm._max_model_len:
        message = (
            f"The prompt does not fit in a context of {llm._max_model_len} tokens; shorten it."
        )
        raise Refusal(400, message, field, "context_length_exceeded")


def _spelled(llm: LLM, ids: list[int]) -> str:
    return b"".join(map(llm._tokenizer.token_bytes, ids)).decode(errors="replace")
