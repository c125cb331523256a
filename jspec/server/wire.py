"""JSON and server-sent events. The JSON is ASCII, so no text can break an event's line."""

import json
from collections.abc import Mapping

from fastapi.responses import Response

DONE = "data: [DONE]\n\n"


def _dumps(content: object) -> str:
    return json.dumps(content, separators=(",", ":"), allow_nan=False)


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_dumps(content), status, headers, "application/json")


def event(content: object) -> str:
    return f"data: {_dumps(content)}\n\n"
