"""The model as pure functions, for use inside your own `jax.jit`, `lax.scan` or `jax.grad`.

    weights = functional.get_weights(llm)
    state = functional.make_state(weights, params, batch_size=8, max_prompt_length=64)
    state = functional.prefill(weights, state, prompt_ids, prompt_lengths, key)
    state = functional.run_round(weights, state)  # until functional.read(state).finished.all()

    arrays = functional.get_arrays(llm)
    scores = functional.logprobs(weights, arrays, token_ids, lengths)  # differentiable in arrays
    weights = functional.update_weights(weights, arrays)

Weights and state are pytrees whose layout is private.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jspec.api.forks import refuse_fork
from jspec.api.llm import LLM, engine_of
from jspec.api.params import FILTERS, SamplingParams
from jspec.api.requests import RequestBuilder
from jspec.decoding import keys, programs, scoring
from jspec.decoding import round as rounds
from jspec.decoding.drafting import Hints
from jspec.decoding.prefill import prefill_chunk
from jspec.decoding.settings import Settings
from jspec.decoding.state import FAILED, RUNNING, Models, Plan, cleared
from jspec.decoding.state import State as Slots
from jspec.engine.draft_sizer import DraftSizer
from jspec.errors import JspecError, check_int, check_pattern
from jspec.loading.placement import Place
from jspec.loading.setup import Setup
from jspec.loading.updates import Arrays, NewWeights, held, trained_parts
from jspec.ops import buffers
from jspec.ops.matrices import STATIC

__all__ = [
    "forward",
    "get_arrays",
    "get_weights",
    "logprobs",
    "make_state",
    "prefill",
    "read",
    "run_round",
    "update_weights",
]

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
    _arrays: tuple[Array, ...]  # One that the drafter borrows from the verifier is here once.
    _places: tuple[int, ...] = field(metadata=STATIC)  # in `_arrays`, of each of the models' leaves
    _model: programs.ModelDef = field(metadata=STATIC)
    # Not the engine itself, whose cache JAX's caches would then keep alive.
    _setup: Setup = field(metadata=STATIC)
    _sizer: DraftSizer = field(metadata=STATIC)
    _requests: RequestBuilder = field(metadata=STATIC)

    @property
    def _leaves(self) -> tuple[Array, ...]:
        return tuple(self._arrays[place] for place in self._places)

    @property
    def _models(self) -> Models:
        return self._model.structure.unflatten(self._leaves)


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
    arrays = {id(x): x for x in leaves}
    places = {key: place for place, key in enumerate(arrays)}
    parts = (model, engine.setup, engine.core.sizer, engine.requests)
    return Weights(tuple(arrays.values()), tuple(places[id(x)] for x in leaves), *parts)


def get_arrays(llm: LLM, pattern: str = "") -> dict[str, Array]:
    """Return copies of the model's tensors by transformers' parameter names, dequantized.

    With a `pattern`, only those whose names hold a match of that regular expression.
    """
    engine = engine_of(llm)
    if not isinstance(pattern, str):
        raise JspecError(f"pattern must be a regular expression, not {pattern!r:.80}.")
    wanted = check_pattern("The pattern", pattern)
    parameters = engine.setup.checkpoint.parameters(engine.setup.locations)
    if not (chosen := {name: x for name, x in parameters.items() if wanted.search(name)}):
        raise JspecError(f"No tensor's name matches {pattern!r}; one is {max(parameters)}.")
    models = engine.models
    model, _ = programs.ModelDef.of(models)
    with Place(model.mesh, models).in_use():
        return dict(held(model, models)[0].read(chosen))


def update_weights(weights: Weights, arrays: Arrays) -> Weights:
    """Return `weights` with some or all of the model's tensors replaced. Nothing recompiles.

    `arrays` is as for `LLM.update_weights`. This also runs inside `jit`.
    """
    new = NewWeights(_checked(weights)._setup, arrays, _no_gradient)
    leaves = jax.tree.leaves(new.applied_to(weights._model, weights._models))
    # Of the places that share an array, the verifier's comes first.
    by_place = dict(zip(weights._places[::-1], leaves[::-1], strict=True))
    return replace(weights, _arrays=tuple(by_place[i] for i in range(len(by_place))))


def logprobs(
    weights: Weights, arrays: Arrays, token_ids: Int[Array, "B T"], lengths: Int[Array, " B"]
) -> Float[Array, "B T-1"]:
    """Return the logprob of each token after the first, and 0 past a row's end.

    It is differentiable in `arrays`. Tensors that `arrays` leaves out come from `weights`.
    """
    return _whole_pass(weights, arrays, token_ids, lengths, scoring.next_logprobs)


def forward(
    weights: Weights, arrays: Arrays, token_ids: Int[Array, "B T"], lengths: Int[Array, " B"]
) -> scoring.Outputs:
    """Like `logprobs`, but return `.logits`, and `.hidden` after the final norm."""
    return _whole_pass(weights, arrays, token_ids, lengths, scoring.outputs)


def _whole_pass(
    weights: Weights, arrays: Arrays, token_ids: Any, lengths: Any, finish: scoring.Finish
) -> Any:
    config = _checked(weights)._setup.verifier.config
    ids, lengths = (_as_integers(*x) for x in (("token_ids", token_ids), ("lengths", lengths)))
    if ids.ndim != 2 or not ids.size or lengths.shape != ids.shape[:1]:
        raise JspecError(
            f"token_ids must have the shape [B, T] and lengths [B], not {ids.shape} and "
            f"{lengths.shape}. Pad the rows on the right."
        )
    check_int("The width of token_ids", ids.shape[1], 1, config.max_positions)
    if isinstance(ids, np.ndarray) and isinstance(lengths, np.ndarray):
        for extreme in (np.min, np.max):
            check_int("Each of lengths", int(extreme(lengths)), 0, ids.shape[1])
            inside = np.where(np.arange(ids.shape[1]) < lengths[:, None], ids, 0)
            check_int("Each token id", int(extreme(inside)), 0, config.vocab_size - 1)
    parts = trained_parts(weights._setup, weights._model, weights._models, arrays)
    leaves = _no_gradient(weights._leaves)
    return scoring.whole_pass(weights._model, leaves, parts, ids, lengths, finish)


def _as_integers(name: str, given: Any) -> Any:
    with suppress(TypeError, ValueError):
        array = given if isinstance(given, Array) else np.asarray(given)
        if jnp.issubdtype(array.dtype, jnp.integer):
            return array
    raise JspecError(f"{name} must be an array of integers, with rows of one length.")


@jax.custom_jvp
def _no_gradient(arrays: Any) -> Any:
    """Where kernels and sampling run, a gradient would fail in XLA, or be zero without a word."""
    return arrays


@_no_gradient.defjvp
def _refuse_gradient(primals: Any, tangents: Any) -> Any:
    raise JspecError(
        "Weights and sampling have no gradient. Differentiate functional.logprobs or "
        "functional.forward in their arrays, and give update_weights jax.lax.stop_gradient(arrays)."
    )


def _checked(weights: Any) -> Weights:
    refuse_fork()
    if not isinstance(weights, Weights):
        raise JspecError(
            f"weights must come from functional.get_weights(llm), not be {type(weights).__name__}."
        )
    return weights


def _checked_state(state: Any) -> State:
    if not isinstance(state, State):
        raise JspecError(
            f"state must come from functional.make_state, not be {type(state).__name__}."
        )
    return state


def make_state(
    weights: Weights, params: SamplingParams, *, batch_size: int, max_prompt_length: int
) -> State:
    """Return idle rows with room for a prompt and `params.max_tokens` more."""
    shards = _checked(weights)._model.data_shards
    if not isinstance(params, SamplingParams) or params.max_tokens is None or params.n > 1:
        raise JspecError("params must be one SamplingParams, with max_tokens set and n left at 1.")
    for name, advice in ON_THE_HOST.items():
        if getattr(params, name) is not getattr(SamplingParams(), name):
            raise JspecError(f"The functional API does not take {name}; {advice}.")
    if check_int("batch_size", batch_size, 1) % shards:
        raise JspecError(f'batch_size must be a multiple of {shards}, the size of the "data" axis.')
    capacity = check_int("max_prompt_length", max_prompt_length, 1) + params.max_tokens
    check_int("max_prompt_length + max_tokens", capacity, 2, weights._setup.limits.max_model_len)
    usual: dict[str, Any] = {name: getattr(SamplingParams(), name) for name in FILTERS}
    settings = weights._requests.build([0], replace(params, logprobs=0, **usual)).settings
    settings = settings.with_filters({name: getattr(params, name) for name in FILTERS})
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


def prefill(
    weights: Weights,
    state: State,
    prompt_ids: Int[Array, "B T"],
    prompt_lengths: Int[Array, " B"],
    key: Array,
) -> State:
    """Start every row afresh. Prompts are padded on the right, and each row gets its own noise."""
    if not isinstance(key, Array | np.ndarray):
        raise JspecError(f"key must be a JAX key, such as jax.random.key(0), not {key!r:.80}.")
    ids = _as_integers("prompt_ids", prompt_ids)
    lengths = _as_integers("prompt_lengths", prompt_lengths)
    return _prefill(*_no_gradient((_checked(weights), _checked_state(state))), ids, lengths, key)


@jax.jit
def _prefill(
    weights: Weights, state: State, ids: Int[Array, "B T"], lengths: Int[Array, " B"], key: Array
) -> State:
    old = state._slots
    rows, max_tokens = state._logprobs.shape
    longest = old.capacity - max_tokens
    vocab = old.counts.shape[1]
    fits = (
        ids.ndim == 2 and ids.shape[:1] == lengths.shape == (rows,) and 0 < ids.shape[1] <= longest
    )
    if not fits:
        raise JspecError(
            f"prefill takes integer ids of shape ({rows}, at most {longest}) and lengths of shape "
            f"({rows},), not {ids.dtype}{ids.shape} and {lengths.dtype}{lengths.shape}."
        )
    width = ids.shape[1]
    inside = jnp.arange(width) < lengths[:, None]
    valid = (lengths > 0) & (lengths <= width) & ((ids >= 0) & (ids < vocab)).all(1, where=inside)
    valid &= old.settings.filters_in_range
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


def run_round(weights: Weights, state: State) -> State:
    """Add at least one token to each unfinished row, so `max_tokens` rounds always suffice."""
    return _run_round(*_no_gradient((_checked(weights), _checked_state(state))))


@jax.jit
def _run_round(weights: Weights, state: State) -> State:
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
    slots = _checked_state(state)._slots
    max_tokens = state._logprobs.shape[1]
    lengths = slots.length - state._prompt_lengths
    inside = jnp.arange(max_tokens) < lengths[:, None]
    tokens = buffers.read(slots.tokens, buffers.span(state._prompt_lengths, max_tokens))
    logprobs = jnp.where(inside, state._logprobs, 0)
    return Rollouts(
        jnp.where(inside, tokens, -1), logprobs, lengths, ~slots.active, slots.status == FAILED
    )
