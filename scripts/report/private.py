"""Taking paths, addresses and tokens out of text that is meant for a public bug report."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[2]
SECRET_NAME = re.compile("TOKEN|KEY|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)
SHORTEST_SECRET = 8  # Shorter values are settings, such as TOKENIZERS_PARALLELISM=false.
REST = r"""[^\s'"`,;)]*"""  # of a path or an address
PATTERNS = {  # in this order
    r"""[^\s'"]*/(?:site-packages|dist-packages|lib/python3\.\d+)/""": "",
    r"\b\w+://" + REST: "<address>",
    r"\bhf_[A-Za-z0-9]{20,}|\bBearer \S+": "<secret>",
    r"""(?<=['"])(?:~|\.\.?)?/[^'"\n]+(?=['"])""": "<path>",  # In quotes it may hold spaces.
    r"(?<![\w>./])(?:~|\.\.?)?/[\w.]" + REST: "<path>",
    "<private>" + REST: "<path>",
}


def in_full(name: str) -> str:
    """Return a hub id as it is, and a folder as an absolute path, which `scrubbed` can find."""
    local = os.path.exists(name) or name.startswith((".", "/", "~")) or name.count("/") > 1
    return os.path.abspath(os.path.expanduser(name)) if local else name


def scrubbed(value: Any, names: Mapping[str, str | None]) -> Any:
    """Clean every string in a JSON value. A value of `names` that is a folder becomes its key."""
    if isinstance(value, dict):
        return {key: scrubbed(x, names) for key, x in value.items()}
    if isinstance(value, list):
        return [scrubbed(x, names) for x in value]
    return _scrubbed_text(value, names) if isinstance(value, str) else value


def _scrubbed_text(text: str, names: Mapping[str, str | None]) -> str:
    for name, secret in os.environ.items():
        if SECRET_NAME.search(name) and len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, "<secret>")
    # These are named, since no pattern can tell where a path with spaces ends.
    known = {str(Path.home()): "<private>", str(CHECKOUT): "<checkout>"}
    known |= {path: f"<{role}>" for role, path in names.items() if path and os.path.isabs(path)}
    for folder in sorted(known.keys() - {os.sep}, key=len, reverse=True):
        text = re.sub(rf"(?<![\w>./]){re.escape(folder)}(?![\w-])", known[folder], text)
    for pattern, replacement in PATTERNS.items():
        text = re.sub(pattern, replacement, text)
    return text
