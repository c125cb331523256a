"""`jspec chat`."""

import sys
from contextlib import closing, suppress
from dataclasses import replace
from typing import Annotated, Any

from typer import Argument, Context, Option

from jspec import LLM, JspecError, SamplingParams
from jspec.api.llm import llm_over
from jspec.cli import options
from jspec.cli.terminal import say, shown
from jspec.text.conversations import system_turn, user_turn
from jspec.text.templates import ChatOptions


@options.with_shared(max_tokens=None)
def chat(
    context: Context,
    named: Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.")] = None,
    system: options.System = None,
    show_drafts: Annotated[
        bool, Option("--show-drafts", help="Colour accepted, resampled and bonus tokens.")
    ] = False,
) -> None:
    """Talk with the model. Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D ends."""
    options.take_model(context, named)
    sampling = options.sampling(context)
    template = options.chat_options(context)
    engine = options.load(context)
    params = replace(engine.requests.defaults, **sampling)
    opening = list(system_turn(system))
    engine.requests.build(engine.setup.reader.chat([*opening, *user_turn("Hi")], template), params)
    engine.report(say)
    say("Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D or /exit ends.")
    if sys.stdin.isatty():
        with suppress(ImportError):  # With it, `input` has editing and history. Windows has none.
            import readline  # noqa: F401
    messages = list(opening)
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
            if line == "/exit":
                return
            if line == "/clear":
                messages = list(opening)
            elif line:
                _answer(llm_over(engine), messages, line, params, template, show_drafts)
        except EOFError:
            return
        except KeyboardInterrupt:
            print()
        except JspecError as error:
            say(f"error: {error}")


def _answer(
    llm: LLM,
    messages: list[Any],
    line: str,
    params: SamplingParams,
    template: ChatOptions,
    show_drafts: bool,
) -> None:
    """Add the turn to `messages`, with as much of its answer as was written."""
    chunks: Any = llm.stream([*messages, *user_turn(line)], params, **vars(template))
    text = ""
    try:
        with closing(chunks):
            for chunk in shown(chunks, show_drafts):
                text += chunk.text
                if chunk.stats and chunk.stats.num_cached_tokens:
                    say(f"{chunk.stats.num_cached_tokens} tokens of the conversation were reused.")
    finally:
        if text:
            messages += [*user_turn(line), {"role": "assistant", "content": text}]
