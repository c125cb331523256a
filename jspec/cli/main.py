"""The entry point, which turns every error that a user can cause into one line."""

import io
import logging
import sys
import warnings

import jax
import typer
from huggingface_hub.utils import disable_progress_bars

from jspec import JspecError
from jspec.cli.bench import bench
from jspec.cli.doctor import doctor
from jspec.cli.generate import generate
from jspec.cli.serve import serve
from jspec.cli.terminal import LogHandler, say
from jspec.cli.train import train
from jspec.errors import first_line

app = typer.Typer(
    help="Lossless speculative decoding for JAX.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate, bench, train, doctor, serve):
    app.command()(command)


def run(arguments: list[str]) -> int:
    """Run a command, and return its exit status."""
    logger, handler = logging.getLogger("jspec"), LogHandler()
    logger.addHandler(handler)
    try:
        return app(arguments or ["--help"], prog_name="jspec", standalone_mode=False) or 0
    except JspecError as error:
        say(f"error: {error}")
        return 1
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        say(f"error: Out of memory; use a smaller model or length ({first_line(error)}).")
        return 1
    except Exception as error:
        # Usage errors come from click, which some releases of typer keep private.
        if not hasattr(error, "format_message"):
            raise
        say(f"error: {error.format_message()}")
        return 2
    finally:
        logger.removeHandler(handler)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        disable_progress_bars()
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    # The hub client logs each retry, and its last failure is reported anyway.
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    sys.exit(run(sys.argv[1:]))
