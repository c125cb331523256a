"""JSON and server-sent events. The JSON is ASCII, so no text can break an event's line."""

import io
import json
from collections.abc import Mapping

from fastapi.responses import Response

DONE = "data: [DONE]\n\n"

_encoder = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


def _dumps(content: object) -> str:
    """`json.dumps` would hold the GIL until a long reply is done, and so stop the engine."""
    text = io.StringIO()
    text.writelines(_encoder.iterencode(content))
    return text.getvalue()


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_dumps(content), status, headers, "application/json")


def event(content: object) -> str:
    return f"data: {_dumps(content)}\n\n"


def named_event(content: Mapping[str, object]) -> str:
    return f"event: {content['type']}\n{event(content)}"
