"""Speculative decoding as pure functions, for use inside your own `jax.jit` or `lax.scan`.

    weights = functional.get_weights(llm)
    state = functional.make_state(weights, params, batch_size=8, max_prompt_length=64)
    state = functional.prefill(weights, state, prompt_ids, prompt_lengths, key)
    state = functional.run_round(weights, state)  # until functional.read(state).finished.all()

Weights and state are pytrees whose layout is private.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jspec.api.forks import refuse_fork
from jspec.api.llm import LLM, engine_of
from jspec.api.params import SamplingParams
from jspec.api.requests import RequestBuilder
from jspec.decoding import keys, programs
from jspec.decoding import round as rounds
from jspec.decoding.drafting import Hints
from jspec.decoding.prefill import prefill_chunk
from jspec.decoding.settings import Settings
from jspec.decoding.state import FAILED, RUNNING, Models, Plan, cleared
from jspec.decoding.state import State as Slots
from jspec.engine.draft_sizer import DraftSizer
from jspec.errors import JspecError, check_int
from jspec.loading.setup import Setup
from jspec.loading.updates import Arrays, NewWeights
from jspec.ops import buffers
from jspec.ops.matrices import STATIC

__all__ = ["get_weights", "make_state", "prefill", "read", "run_round", "update_weights"]

PREFILL_TOKENS = 256  # of each row at a time
ON_THE_HOST = {
    "structured_outputs": "a grammar runs on the host, so use LLM.generate",
    "seed": "prefill takes a key",
    "stop": "use stop_token_ids",
    "logprobs": "each token's logprob is always returned, without alternatives",
    "prompt_logprobs": "use LLM.generate",
    "include_stop_str_in_output": "it returns ids, not text",
    "skip_special_tokens": "it returns ids, not text",
    "cache_salt": "its rows never share pages, and learn drafts only from each other",
    "prediction": "a prediction is followed on the host, so use LLM.generate",
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Weights:
    _leaves: tuple[Array, ...]
    _model: programs.ModelDef = field(metadata=STATIC)
    # Not the engine itself, whose cache JAX's caches would then keep alive.
    _setup: Setup = field(metadata=STATIC)
    _sizer: DraftSizer = field(metadata=STATIC)
    _requests: RequestBuilder = field(metadata=STATIC)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class State:
    _slots: Slots
    _logprobs: Float[Array, "B N"]  # of the new tokens
    _prompt_lengths: Int[Array, " B"]
    _min_tokens: Int[Array, " B"]
    _hints: Hints  # They come from timings, so as constants they would often compile.
    _plan: Plan = field(metadata=STATIC)


class Rollouts(NamedTuple):
    """What each row has generated so far. N is `max_tokens`."""

    token_ids: Int[Array, "B N"]  # then -1
    logprobs: Float[Array, "B N"]  # then 0
    lengths: Int[Array, " B"]
    finished: Bool[Array, " B"]
    failed: Bool[Array, " B"]  # on a bad prompt, or logits that left nothing to draw


def get_weights(llm: LLM) -> Weights:
    """Return the model and its drafter as a pytree, to pass to a jitted function as an argument."""
    engine = engine_of(llm)
    model, leaves = programs.ModelDef.of(engine.models)
    return Weights(leaves, model, engine.setup, engine.core.sizer, engine.requests)


def update_weights(weights: Weights, arrays: Arrays) -> Weights:
    """Return `weights` with a new verifier, which recompiles nothing. Call it outside `jit`.

    `arrays` is as for `LLM.update_weights`.
    """
    refuse_fork()
    old = weights._model.structure.unflatten(weights._leaves)
    # `jit` would compile again for an array that is newly committed to its device.
    new = NewWeights(weights._setup, arrays).applied_to(old, commit=old.verifier.mesh is not None)
    return replace(weights, _leaves=programs.ModelDef.of(new)[1])


def make_state(
    weights: Weights, params: SamplingParams, *, batch_size: int, max_prompt_length: int
) -> State:
    """Return idle rows with room for a prompt and `params.max_tokens` more."""
    refuse_fork()
    shards = weights._model.data_shards
    if not isinstance(params, SamplingParams) or params.max_tokens is None or params.n > 1:
        raise JspecError("params must be one SamplingParams, with max_tokens set and n left at 1.")
    for name, advice in ON_THE_HOST.items():
        if getattr(params, name) is not getattr(SamplingParams(), name):
            raise JspecError(f"The functional API does not take {name}; {advice}.")
    if check_int("batch_size", batch_size, 1) % shards:
        raise JspecError(f'batch_size must be a multiple of {shards}, the size of the "data" axis.')
    capacity = check_int("max_prompt_length", max_prompt_length, 1) + params.max_tokens
    check_int("max_prompt_length + max_tokens", capacity, 2, weights._setup.limits.max_model_len)
    settings = weights._requests.build([0], replace(params, logprobs=0)).settings
    slots = programs.empty(weights._model, weights._leaves, batch_size // shards, capacity)
    settings = Settings(*(jnp.repeat(x, batch_size, axis=0) for x in settings))
    zeros = jnp.zeros(batch_size, jnp.int32)
    plan, price = weights._sizer.usual(batch_size // shards)
    return State(
        slots._replace(settings=settings._replace(limit=zeros)),
        jnp.zeros((batch_size, params.max_tokens), jnp.float32),
        zeros + 1,
        zeros + params.min_tokens,
        Hints(jnp.full(shards, price, jnp.float32) if plan.prunes else None),
        plan,
    )


@jax.jit
def prefill(
    weights: Weights,
    state: State,
    prompt_ids: Int[Array, "B T"],
    prompt_lengths: Int[Array, " B"],
    key: Array,
) -> State:
    """Start every row afresh. Prompts are padded on the right, and each row gets its own noise."""
    old = state._slots
    rows, max_tokens = state._logprobs.shape
    ids = jnp.asarray(prompt_ids)
    lengths = jnp.asarray(prompt_lengths)
    longest = old.capacity - max_tokens
    vocab = old.counts.shape[1]
    fits = (
        ids.ndim == 2 and ids.shape[:1] == lengths.shape == (rows,) and 0 < ids.shape[1] <= longest
    )
    if not fits or not all(jnp.issubdtype(x.dtype, jnp.integer) for x in (ids, lengths)):
        raise JspecError(
            f"prefill takes integer ids of shape ({rows}, at most {longest}) and lengths of shape "
            f"({rows},), not {ids.dtype}{ids.shape} and {lengths.dtype}{lengths.shape}."
        )
    width = ids.shape[1]
    inside = jnp.arange(width) < lengths[:, None]
    valid = (lengths > 0) & (lengths <= width) & ((ids >= 0) & (ids < vocab)).all(1, where=inside)
    ids = jnp.where(inside, ids, 0).astype(jnp.int32)
    lengths = jnp.where(valid, lengths, 1).astype(jnp.int32)
    slots = cleared(old)
    seen = slots.settings.in_prompt.at[jnp.arange(rows)[:, None], ids].max(inside)
    slots = slots._replace(
        settings=old.settings._replace(
            seed=keys.row_seeds(key, rows),
            limit=lengths + max_tokens,
            min_length=lengths + state._min_tokens,
            in_prompt=seen,
        ),
        tokens=slots.tokens.at[:, :width].set(ids),
        length=lengths,
        status=jnp.where(valid, RUNNING, FAILED).astype(jnp.int32),
    )

    def read_prompts(models: Models, slots: Slots) -> tuple[Slots, None]:
        size = min(width, PREFILL_TOKENS)

        def chunk(index: Array, slots: Slots) -> Slots:
            start = jnp.full_like(slots.length, index * size)
            return prefill_chunk(models, slots, start, None, size)[0]

        chunks = jnp.maximum(-(-(slots.length.max() - 1) // size), 1)
        return lax.fori_loop(0, chunks, chunk, slots), None

    slots, _ = weights._model.update(read_prompts, weights._leaves, slots)
    return replace(state, _slots=slots, _prompt_lengths=lengths)


@jax.jit
def run_round(weights: Weights, state: State) -> State:
    """Add at least one token to each unfinished row, so `max_tokens` rounds always suffice."""
    plan = replace(state._plan, defers=False)

    def step(models: Models, parts: Any, hints: Hints) -> tuple[Any, None]:
        slots, logprobs, prompt_lengths = parts
        after, emitted = rounds.run_round(models, slots, plan, hints)
        indices = buffers.span(slots.length - prompt_lengths, emitted.tokens.shape[1])
        return (
            after,
            buffers.write(logprobs, indices, emitted.scores.logprob),
            prompt_lengths,
        ), None

    def advance(parts: Any) -> Any:
        return weights._model.update(step, weights._leaves, parts, state._hints)[0]

    parts = (state._slots, state._logprobs, state._prompt_lengths)
    slots, logprobs, _ = buffers.when(state._slots.active.any(), advance, parts)
    return replace(state, _slots=slots, _logprobs=logprobs)


def read(state: State) -> Rollouts:
    """Return the new tokens, and the verifier's logprobs for them."""
    slots = state._slots
    max_tokens = state._logprobs.shape[1]
    lengths = slots.length - state._prompt_lengths
    inside = jnp.arange(max_tokens) < lengths[:, None]
    tokens = buffers.read(slots.tokens, buffers.span(state._prompt_lengths, max_tokens))
    logprobs = jnp.where(inside, state._logprobs, 0)
    return Rollouts(
        jnp.where(inside, tokens, -1), logprobs, lengths, ~slots.active, slots.status == FAILED
    )
