"""A forked child has none of its parent's threads, so JAX would wait for them for ever."""

import os

from jspec.errors import JspecError

_jax_was_running = False
_forked = False


def refuse_fork() -> None:
    if _forked:
        raise JspecError(
            "This process was forked after JAX had started, so it would hang. Start workers with "
            'multiprocessing.get_context("spawn"), and load an LLM in each.'
        )


def _before_fork() -> None:
    # Every public way to ask would start JAX.
    from jax._src.xla_bridge import backends_are_initialized

    global _jax_was_running
    _jax_was_running = _forked or backends_are_initialized()


def _in_child() -> None:
    global _forked
    _forked = _jax_was_running


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
