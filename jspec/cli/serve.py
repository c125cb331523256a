"""`jspec serve`."""

from typing import Annotated

from typer import Context, Option

from jspec import JspecError
from jspec.cli import options
from jspec.cli.terminal import say
from jspec.engine.limits import DEFAULT_SLOTS
from jspec.errors import check_int, needs_extra
from jspec.text.conversations import user_turn
from jspec.text.templates import NO_OPTIONS


@options.with_shared(max_tokens=None)
def serve(
    context: Context,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="JSPEC_API_KEY", help="What /v1 needs as its bearer token.")
    ] = None,
    max_num_seqs: Annotated[int, Option(help="Choices that run together.")] = DEFAULT_SLOTS,
    max_queue: Annotated[int, Option(help="Choices that may wait; more get a 429.")] = 256,
) -> None:
    """Serve OpenAI's API. Sampling flags are the defaults for what a request leaves out."""
    with needs_extra("serve", "jspec serve"):
        from jspec.server import app, listen, worker
    defaults, chat = options.sampling_params(context), options.chat_options(context)
    check_int("--max-queue", max_queue, 0)
    if api_key is not None and not api_key.strip():
        raise JspecError("--api-key is empty; give a key, or leave it out.")
    with listen.reserve(host, check_int("--port", port, 0, 65535)) as listener:
        engine = options.load(context, max_num_seqs)
        engine.requests.build([0], defaults)
        if chat != NO_OPTIONS:  # A template that cannot work is found now, not by the first client.
            engine.setup.reader.chat(user_turn("Hello"), chat)
        engine.report(say)
        stepper = worker.Worker(engine, max_queue)
        routes = app.create_app(
            stepper, context.params["model"], defaults, chat, api_key and api_key.strip()
        )
        say(f"Serving on {listen.url_of(listener)}")
        listen.serve_on(listener, routes, stepper)
