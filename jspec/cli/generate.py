"""`jspec generate`."""

import io
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from jspec import JspecError
from jspec.api.display import LOOKS, in_colour
from jspec.api.llm import llm_over
from jspec.cli import options
from jspec.cli.generate_file import generate_file
from jspec.cli.terminal import say, shown
from jspec.loading.limits import DEFAULT_SLOTS
from jspec.text.conversations import EMPTY_PROMPT, check_conversation, system_turn, user_turn
from jspec.text.images import open_image
from jspec.text.templates import NO_OPTIONS, ChatOptions

ONE_PROMPT_FLAGS = ("image", "show_drafts")
FILE_FLAGS = ("output", "max_num_seqs")


@options.with_shared()
def generate(
    context: Context,
    prompt: Annotated[str | None, Argument(help="What to answer, or - for standard input.")] = None,
    prompts: Annotated[
        Path | None, Option(help="Answer a text, JSON, JSONL, CSV or TSV file instead.")
    ] = None,
    output: Annotated[
        Path | None, Option(help="The JSONL file for those answers. Run again to resume.")
    ] = None,
    max_num_seqs: Annotated[
        int | None, Option(help=f"Prompts that run together; by default {DEFAULT_SLOTS}.")
    ] = None,
    system: options.System = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    image: Annotated[
        list[Path] | None, Option(help="An image to show before the prompt; may be repeated.")
    ] = None,
    tools: Annotated[
        str | None, Option(metavar="FILE", help="A JSON list of tools, in a file or as text.")
    ] = None,
    tool_choice: Annotated[str, Option(help="auto, none, required, or a tool's name.")] = "auto",
    json_schema: Annotated[
        str | None, Option(metavar="FILE", help="Answer in JSON that fits a schema, or its file.")
    ] = None,
    regex: Annotated[str | None, Option(help="Answer with text that matches this.")] = None,
    choice: Annotated[
        list[str] | None, Option(help="Answer with one of these; may be repeated.")
    ] = None,
    prediction: Annotated[
        str | None, Option(metavar="FILE", help="Text that the answer will mostly repeat.")
    ] = None,
    continue_final_message: Annotated[
        bool, Option("--continue-final-message", help="Go on with each prompt's last message.")
    ] = False,
    show_drafts: Annotated[
        bool, Option("--show-drafts", help="Colour accepted, resampled and bonus tokens.")
    ] = False,
) -> None:
    """Answer a prompt, streaming the text to stdout, or answer each prompt of a file."""
    sampling = options.sampling(context)
    chat = options.chat_options(context)
    if (prompt is None) == (prompts is None):
        raise JspecError("Give a prompt or --prompts FILE, but not both.")
    for name in FILE_FLAGS if prompts is None else ONE_PROMPT_FLAGS:
        if context.params[name]:
            needs = "--prompts" if prompts is None else "a single prompt"
            raise JspecError(f"--{name.replace('_', '-')} is only for {needs}.")
    if raw and chat != NO_OPTIONS:
        raise JspecError(
            "Tools and the chat template's options need the template; leave out --raw."
        )
    if raw and system is not None:
        raise JspecError("A system message needs the chat template; leave out --raw.")
    if prompts is not None:
        generate_file(context, prompts, output, sampling, chat)
    else:
        _stream(context, _standard_input(raw) if prompt == "-" else prompt or "", sampling, chat)


def _standard_input(raw: bool) -> str:
    """A raw prompt keeps its last line break, since the model goes on from there."""
    try:
        text = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig").read() if sys.stdin else ""
    except UnicodeDecodeError:
        raise JspecError("Standard input is not UTF-8 text.") from None
    return text if raw else text.rstrip("\n")


def _stream(context: Context, prompt: str, sampling: dict[str, Any], chat: ChatOptions) -> None:
    raw, image, show_drafts = (context.params[name] for name in ("raw", "image", "show_drafts"))
    image = [Path(path) for path in image or ()]
    if not prompt and not image:
        raise JspecError(EMPTY_PROMPT)
    if raw and image:
        raise JspecError("Images go through the chat template; leave out --raw.")
    for path in image:  # before the model loads
        open_image(path)
    turns = [*system_turn(context.params["system"]), *user_turn(prompt, image)]
    request = prompt if raw else check_conversation(turns)
    engine = options.load(context)
    params = replace(engine.requests.defaults, **sampling)
    chunks = llm_over(engine).stream(request, params, **vars(chat))
    engine.report(say)  # after the input is checked, so that an error stands alone
    if show_drafts:
        print(" ".join(in_colour(origin, origin) for origin in LOOKS), file=sys.stderr)
    for _ in shown(chunks, show_drafts):
        pass
