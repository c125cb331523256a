"""The entry point, which turns every error that a user can cause into one line."""

import gc
import io
import logging
import os
import sys
import warnings
from importlib import metadata
from typing import Annotated

import jax
import typer
from huggingface_hub.utils import disable_progress_bars

from jspec import JspecError
from jspec.cli.bench import bench
from jspec.cli.chat import chat
from jspec.cli.doctor import doctor
from jspec.cli.export import export
from jspec.cli.generate import generate
from jspec.cli.serve import serve
from jspec.cli.terminal import LogHandler, say
from jspec.cli.train import train
from jspec.errors import first_line
from jspec.loading.compilation import compile_logger

app = typer.Typer(
    help="Lossless speculative decoding for JAX.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate, chat, bench, train, export, doctor, serve):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"jspec {metadata.version('jspec')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print jspec's version.")
    ] = False,
) -> None:
    pass


def run(arguments: list[str]) -> int:
    """Run a command, and return its exit status."""
    logger = logging.getLogger("jspec")
    handler = LogHandler()
    logger.addHandler(handler)
    compile_logger.setLevel(logging.INFO)
    try:
        status = app(arguments or ["--help"], prog_name="jspec", standalone_mode=False) or 0
        sys.stdout.flush()
        return status
    except JspecError as error:
        say(f"error: {error}")
        return 1
    except OSError as error:
        what = error.filename or "Could not write the output"
        say(f"error: {what}: {error.strerror or first_line(error)}.")
        return 1
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and not isinstance(error, MemoryError):
            raise
        say(f"error: Out of memory; use a smaller model, batch or length ({first_line(error)}).")
        return 1
    except Exception as error:
        # Usage errors come from click, which some releases of typer keep private.
        if not hasattr(error, "format_message"):
            raise
        say(f"error: {error.format_message()}")
        return 2
    finally:
        logger.removeHandler(handler)


def _start_sooner() -> None:
    """These settings hold for the whole process, so the library leaves them to its caller."""
    gc.freeze()  # Tracing makes so many objects that the collector would keep walking the imports.
    gc.set_threshold(50_000)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def main() -> None:
    if sys.stdout is None:
        sys.exit("error: stdout is closed; send it to a file, or to /dev/null.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        disable_progress_bars()
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    # The hub client logs each retry, and its last failure is reported anyway.
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    _start_sooner()
    status = run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # Python would try the failed write again as it exits, and print that too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)
