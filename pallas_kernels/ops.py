"""The ops: argument handling and the acceptance rule, above any back end."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pallas_kernels.backends import backend
from pallas_kernels.drawing import make_noise
from pallas_kernels.filtering import Filters


def _per_row(name: str, value: ArrayLike, rows: int) -> Array:
    array = jnp.asarray(value, jnp.float32)
    if array.shape not in ((), (rows,)):
        raise ValueError(f"{name} must be a scalar or have shape ({rows},), not {array.shape}")
    return jnp.broadcast_to(array, (rows,))


def _row_keys(key: Array, rows: int) -> Array:
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    if key.shape not in ((), (rows,)):
        raise ValueError(f"key must be one key or {rows} keys, not shape {key.shape}")
    return key if key.shape else jax.random.split(key, rows)


def filtered_probs(
    logits: Array,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    *,
    implementation: str = "auto",
    interpret: bool = False,
) -> Array:
    """Turn `[B, V]` logits into `[B, V]` float32 probabilities, renormalised.

    The order is temperature, min-p, top-k, top-p, and ties at a filter's edge all stay. Settings
    are scalars or `[B]`. Temperature 0 is greedy: one-hot at the lowest best id. A `top_k` of 0 or
    at least V is off. A row with a NaN, `+inf` or no finite logit comes back as NaN.
    """
    if logits.ndim != 2:
        raise ValueError(f"logits must have shape [B, V], not {logits.shape}")
    rows, vocab = logits.shape
    k = _per_row("top_k", top_k, rows)
    filters = Filters(
        temperature=_per_row("temperature", temperature, rows),
        top_k=jnp.where(k < vocab, k, 0.0),
        top_p=_per_row("top_p", top_p, rows),
        min_p=_per_row("min_p", min_p, rows),
    )
    return backend(implementation, interpret).filter_rows(jnp.asarray(logits, jnp.float32), filters)


def draw(
    keys: Array,
    probs: Array,
    minus: Array | None = None,
    *,
    implementation: str = "auto",
    interpret: bool = False,
) -> Array:
    """Draw `[B]` ids, with `[B]` keys, in proportion to `max(probs - minus, 0)`, both `[B, V]`.

    A row with a NaN or with nothing to draw yields -1.
    """
    p = probs.astype(jnp.float32)
    q = jnp.zeros_like(p) if minus is None else minus.astype(jnp.float32)
    return backend(implementation, interpret).draw_rows(p, q, make_noise(keys, p.shape[1]))


def verify_chain(
    accept_keys: Array,
    residual_keys: Array,
    draft_probs: Array,
    draft_token_ids: Array,
    target_probs: Array,
    *,
    implementation: str = "auto",
    interpret: bool = False,
) -> tuple[Array, Array]:
    """`chain_speculative_sampling` for a caller that derives both sets of `[B]` keys itself."""
    rows, count, vocab = draft_probs.shape
    row = jnp.arange(rows)
    if count == 0:
        last = draw(
            residual_keys, target_probs[:, 0], implementation=implementation, interpret=interpret
        )
        return last[:, None], jnp.zeros(rows, jnp.int32)

    def leading(flags: Array) -> Array:
        return jnp.cumprod(flags, axis=1).sum(axis=1).astype(jnp.int32)

    drafted = (draft_token_ids >= 0) & (draft_token_ids < vocab)
    at = (row[:, None], jnp.arange(count), jnp.where(drafted, draft_token_ids, 0))
    uniform = jax.vmap(lambda key: jax.random.uniform(key, (count,), jnp.float32))(accept_keys)
    accepted = leading(drafted & (uniform * draft_probs[at] < target_probs[at]))

    rejected = accepted < leading(drafted)
    minus = jnp.where(rejected[:, None], draft_probs[row, jnp.minimum(accepted, count - 1)], 0)
    last = draw(
        residual_keys,
        target_probs[row, accepted],
        minus,
        implementation=implementation,
        interpret=interpret,
    )
    kept = jnp.where(jnp.arange(count) < accepted[:, None], draft_token_ids, -1)
    tokens = jnp.pad(kept.astype(jnp.int32), ((0, 0), (0, 1)), constant_values=-1)
    return tokens.at[row, accepted].set(last), accepted


def chain_speculative_sampling(
    key: Array,
    draft_probs: Array,
    draft_token_ids: Array,
    target_probs: Array,
    *,
    implementation: str = "auto",
    interpret: bool = False,
) -> tuple[Array, Array]:
    """Accept a prefix of each draft and draw one more token, so that all follow the target.

    A draft `x` stays with probability `min(1, p(x) / q(x))`, and the first rejection is redrawn
    from `max(p - q, 0)` (Leviathan et al. 2023, Chen et al. 2023).

    Args:
        key: One key or `[B]` keys, independent of those that drew the drafts.
        draft_probs: `[B, K, V]`, the distributions that the drafts were really drawn from.
        draft_token_ids: `[B, K]`; -1 ends a row's draft.
        target_probs: `[B, K + 1, V]`.

    Returns:
        Token ids `[B, K + 1]` padded with -1, and the accepted prefix length `[B]`.
    """
    shapes = (draft_probs.shape, draft_token_ids.shape, target_probs.shape)
    b, k, v = shapes[0] if len(shapes[0]) == 3 else (0, 0, 0)
    if shapes != ((b, k, v), (b, k), (b, k + 1, v)):
        raise ValueError(f"expected shapes [B, K, V], [B, K] and [B, K + 1, V], not {shapes}")
    keys = jax.vmap(jax.random.split)(_row_keys(key, b))
    return verify_chain(
        keys[:, 0],
        keys[:, 1],
        jnp.asarray(draft_probs, jnp.float32),
        jnp.asarray(draft_token_ids),
        jnp.asarray(target_probs, jnp.float32),
        implementation=implementation,
        interpret=interpret,
    )
