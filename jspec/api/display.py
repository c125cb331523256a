"""Colouring text by where its tokens came from."""

import html
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Look(NamedTuple):
    css: str  # translucent, so that it suits light and dark themes
    ansi: str


LOOKS: Mapping[str, Look] = {
    "accepted": Look("background:rgba(0,158,115,.3)", "32"),
    "resampled": Look("background:rgba(213,94,0,.3);text-decoration:underline dotted", "4;31"),
    "bonus": Look("background:rgba(86,180,233,.4);font-weight:bold", "1;34"),
}


def as_html(spans: Iterable[tuple[str, str]], caption: str) -> str:
    """Take (text, origin) pairs. The classes keep a notebook from reading dollars as maths."""

    def marked(text: str, origin: str) -> str:
        style = f' style="{LOOKS[origin].css}" title="{origin}"' if origin in LOOKS else ""
        return f"<span{style}>{html.escape(text)}</span>"

    legend = " ".join(marked(origin, origin) for origin in LOOKS)
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f'<pre style="white-space:pre-wrap">{"".join(marked(*span) for span in spans)}</pre>'
        f"<small>{legend} &middot; {html.escape(caption)}</small></div>"
    )


def in_colour(text: str, origin: str) -> str:
    """`text` must hold no control characters."""
    return f"\x1b[{LOOKS[origin].ansi}m{text}\x1b[0m" if origin in LOOKS else text
