"""`jspec generate`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from jspec import JspecError
from jspec.cli import options
from jspec.cli.terminal import printable, say
from jspec.conversations import EMPTY_PROMPT, check_conversation, user_turn
from jspec.engine.display import LOOKS, in_colour
from jspec.engine.outputs import summary
from jspec.images import open_image


@options.with_shared()
def generate(
    context: Context,
    prompt: Annotated[str, Argument(help="What to answer.")],
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    image: Annotated[
        list[Path] | None, Option(help="An image to show before the prompt; may be repeated.")
    ] = None,
    show_drafts: Annotated[
        bool, Option("--show-drafts", help="Colour accepted, resampled and bonus tokens.")
    ] = False,
) -> None:
    """Answer a prompt. The text streams to stdout, and statistics go to stderr."""
    params = options.sampling_params(context)
    if not prompt and not image:
        raise JspecError(EMPTY_PROMPT)
    if raw and image:
        raise JspecError("Images go through the chat template; leave out --raw.")
    for path in image or ():  # before the model loads
        open_image(path)
    request = prompt if raw else check_conversation(user_turn(prompt, image or ()))
    llm = options.load(context)
    chunks = llm.stream(request, params)
    say(f"Loaded {llm._description}.")
    if show_drafts:
        print(" ".join(in_colour(origin, origin) for origin in LOOKS), file=sys.stderr)
    for chunk in chunks:
        text = printable(chunk.text) if sys.stdout.isatty() else chunk.text
        if show_drafts:
            text = "".join(in_colour(printable(part), origin) for part, origin in chunk._spans)
        print(text, end="\n" if chunk.finish_reason else "", flush=True)
        if chunk.error:
            raise JspecError(chunk.error)
        if chunk.stats:
            say(summary(chunk.stats, str(chunk.finish_reason)))
