"""`jspec serve`."""

import os
from dataclasses import replace
from typing import Annotated

from typer import Argument, Context, Option

from jspec import JspecError
from jspec.cli import options
from jspec.cli.terminal import say
from jspec.errors import check_int, needs_extra
from jspec.loading.limits import DEFAULT_SLOTS
from jspec.text.conversations import user_turn
from jspec.text.templates import NO_OPTIONS

KEYS = "JSPEC_API_KEY"


@options.with_shared(max_tokens=None)
def serve(
    context: Context,
    named: Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.")] = None,
    served_model_name: Annotated[
        list[str] | None, Option(help="What clients call the model; may be repeated.")
    ] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        Option(help=f"A key for clients; may be repeated. By default, the lines of {KEYS}."),
    ] = None,
    no_api_key: Annotated[
        bool, Option("--no-api-key", help="Serve anyone who can connect, on any address.")
    ] = False,
    allowed_origins: Annotated[
        list[str] | None, Option(help="Web pages that may call, such as http://localhost:3000.")
    ] = None,
    max_num_seqs: Annotated[int, Option(help="Choices that run together.")] = DEFAULT_SLOTS,
    max_queue: Annotated[int, Option(help="Choices that may wait, shared fairly.")] = 256,
) -> None:
    """Serve OpenAI's and Anthropic's APIs. Sampling flags set the requests' defaults."""
    options.take_model(context, named)
    names = list(dict.fromkeys(served_model_name or [context.params["model"]]))
    if not all(name.strip() for name in names):
        raise JspecError("--served-model-name is empty; give a name, or leave it out.")
    with needs_extra("serve", "jspec serve"):
        from jspec.server import access, app, listen, worker
    sampling = options.sampling(context)
    chat = options.chat_options(context)
    check_int("--max-queue", max_queue, 0)
    # typer would split the variable at spaces, and so make several weak keys of one.
    keys = access.check_keys(api_key or ([os.environ[KEYS]] if os.environ.get(KEYS) else []))
    if keys and no_api_key:
        raise JspecError(f"--no-api-key contradicts the key in --api-key or {KEYS}.")
    rules = access.Access(keys, access.check_origins(allowed_origins or []), host, no_api_key)
    with listen.reserve(host, check_int("--port", port, 0, 65535), rules.only_local) as listener:
        engine = options.load(context, max_num_seqs)
        defaults = replace(engine.requests.defaults, **sampling)
        engine.requests.build([0], defaults)
        if chat != NO_OPTIONS:  # A template that cannot work is found now, not by the first client.
            engine.setup.reader.chat(user_turn("Hello"), chat)
        engine.report(say)
        stepper = worker.Worker(engine, max_queue)
        routes = app.create_app(stepper, names, defaults, chat, rules)
        say(f"Serving on {listen.url_of(listener)}")
        listen.serve_on(listener, routes, stepper)
