"""The fields of OpenAI's requests that the server and batch files share, and those files' lines."""

from collections.abc import Collection
from typing import Any

from jspec.errors import JspecError, check_object

UNLIMITED = -1  # as max_tokens
# Labels and hints that cannot change the answer
REQUEST_LABELS = (
    *("metadata", "service_tier", "store", "cache_control"),
    *("prompt_cache_key", "prompt_cache_retention"),
)
PROMPTS = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}


def is_batch_line(record: object) -> bool:
    return isinstance(record, dict) and "url" in record and isinstance(record.get("body"), dict)


def from_batch_line(
    line: dict[str, Any], settings: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any], bool]:
    """Return an ordinary record, the line's own columns, and whether its prompt is raw."""
    if (key := PROMPTS.get(str(line["url"]))) is None:
        raise JspecError(f"A batch's url must be {' or '.join(PROMPTS)}, not {line['url']!r:.80}.")
    labels = (*REQUEST_LABELS, "model", "user", "safety_identifier")
    body = {k: x for k, x in line["body"].items() if x is not None and k not in labels}
    if body.get("stream") is False:
        del body["stream"]
    if body.get("stop") == "":
        del body["stop"]
    if isinstance(body.get("logprobs"), bool):
        top = body.pop("top_logprobs", 0)
        body["logprobs"] = top if body["logprobs"] else None
    if "reasoning_effort" in body:
        variables = check_object("chat_template_kwargs", body.get("chat_template_kwargs"))
        body["chat_template_kwargs"] = {
            "reasoning_effort": body.pop("reasoning_effort"),
            **variables,
        }
    wanted = check_object("response_format", body.get("response_format"))
    if wanted.get("type") in ("json_object", "json_schema") and "structured_outputs" not in body:
        schema = check_object("json_schema", body.pop("response_format").get("json_schema"))
        any_object = wanted["type"] == "json_object"
        body["structured_outputs"] = (
            {"json_object": True} if any_object else {"json": schema.get("schema")}
        )
    if unknown := sorted(body.keys() - {key, *settings}):
        raise JspecError(f"{unknown[0]!r:.80} in a batch's body is not supported.")
    if key == "prompt" and not isinstance(body.get(key), str):
        raise JspecError("The prompt in a batch's body must be one string.")
    columns = {k: x for k, x in line.items() if k not in ("method", "url", "body")}
    return body, columns, key == "prompt"
