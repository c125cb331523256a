"""The public ops.

Each takes `implementation` ("auto", "xla", "gpu" or "tpu") and `interpret`, which runs a kernel on
the CPU. Inputs are float32, bfloat16 or float16, and all arithmetic is float32. Settings are
scalars or `[B]`, and `key` is one key or `[B]` keys. All work under `jit`. Where an op takes
`[B, V]` it also takes one row `[V]`, and its result then has no batch axis.
"""

from typing import Any, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_kernels import arguments, programs, rules
from pallas_kernels.filtering import Form, Order


def softmax(
    logits: ArrayLike,
    temperature: ArrayLike = 1.0,
    *,
    implementation: str = "auto",
    interpret: bool = False,
) -> Array:
    """Turn `[B, V]` logits into `[B, V]` float32 probabilities.

    Temperature 0 is greedy: one-hot at the argmax, where the lowest id wins a tie. A row with a
    NaN, `+inf` or no finite logit comes back as NaN.
    """
    values, single = arguments.one_or_more_rows("logits", logits)
    settings = _settings(values, temperature=temperature)
    backend = arguments.backend(implementation, interpret, values)
    probs = programs.probs(backend, Form(logits=True, order=None), values, settings)
    return probs[0] if single else probs


def filtered_probs(
    logits: ArrayLike,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    *,
    filter_apply_order: str = "top_k_first",
    implementation: str = "auto",
    interpret: bool = False,
) -> Array:
    """Return `softmax` after min-p, top-k and top-p, renormalised.

    Tokens that tie at a filter's threshold are all kept. A `top_k` of 0, -1 or at least V disables
    top-k. With "top_k_first", top-p applies to the renormalised result of top-k. With "joint", both
    apply to the result of min-p, and a token must pass both.
    """
    values, single = arguments.one_or_more_rows("logits", logits)
    settings = _settings(values, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    form = Form(logits=True, order=_order(filter_apply_order))
    probs = programs.probs(
        arguments.backend(implementation, interpret, values), form, values, settings
    )
    return probs[0] if single else probs


def top_k_top_p_sampling_from_logits(
    key: Array,
    logits: ArrayLike,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    *,
    temperature: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    filter_apply_order: str = "top_k_first",
    implementation: str = "auto",
    interpret: bool = False,
) -> Array:
    """Sample `[B]` ids from `filtered_probs(logits)`, without materialising the probabilities.

    A row with a NaN, `+inf` or no finite logit yields -1.
    """
    values, single = arguments.one_or_more_rows("logits", logits)
    ids = programs.sample(
        arguments.backend(implementation, interpret, values),
        Form(logits=True, order=_order(filter_apply_order)),
        arguments.keys(key, len(values)),
        values,
        _settings(values, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p),
    )
    return ids[0] if single else ids


def top_k_top_p_sampling_from_probs(
    key: Array,
    probs: ArrayLike,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    *,
    temperature: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    filter_apply_order: str = "top_k_first",
    implementation: str = "auto",
    interpret: bool = False,
) -> Array:
    """Draw `[B]` ids from `[B, V]` probabilities, which need not sum to 1.

    With the same key, `softmax(x)` gives the ids that `top_k_top_p_sampling_from_logits` draws
    from `x` under the same settings, up to ties in rounding. A row with a NaN, `+inf` or nothing
    positive yields -1.
    """
    values, single = arguments.one_or_more_rows("probs", probs)
    settings = _settings(values, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    # Temperature and min-p are defined on logits. If both are known to be off, skip the log.
    plain = all(
        not isinstance(settings[name], Array) and np.all(settings[name] == off)
        for name, off in (("temperature", 1), ("min_p", 0))
    )
    ids = programs.sample(
        arguments.backend(implementation, interpret, values),
        Form(logits=not plain, order=_order(filter_apply_order)),
        arguments.keys(key, len(values)),
        values if plain else jnp.log(jnp.maximum(values.astype(jnp.float32), 0.0)),
        settings,
    )
    return ids[0] if single else ids


def chain_speculative_sampling(
    key: Array,
    draft_probs: ArrayLike,
    draft_token_ids: ArrayLike,
    target_probs: ArrayLike,
    rule: str = "block",
    *,
    implementation: str = "auto",
    interpret: bool = False,
) -> tuple[Array, Array]:
    """Accept a prefix of each draft and sample one more token, preserving the target distribution.

    Args:
        key: Independent of the keys that drew the drafts, and new for each call.
        draft_probs: `[B, K, V]`, the distributions that the drafts were really drawn from: one-hot
            for a draft that was chosen by argmax or copied.
        draft_token_ids: `[B, K]`; -1 ends a row's draft.
        target_probs: `[B, K + 1, V]`.
        rule: "token" is standard rejection sampling, one draft token at a time. "block" (block
            verification) tests whole prefixes, and on average accepts at least as many tokens.

    Returns:
        Token ids `[B, K + 1]` padded with -1, and the accepted prefix length `[B]`. A position with
        a NaN or with nothing to draw ends the row with -1, if the row reaches it.
    """
    q = arguments.rows("draft_probs", draft_probs, "B", "K", "V")
    rows, count, vocab = q.shape
    ids = arguments.ids("draft_token_ids", draft_token_ids)
    p = arguments.rows("target_probs", target_probs, "B", "K + 1", "V")
    return programs.verify(
        arguments.backend(implementation, interpret, p),
        arguments.choice("rule", rule, get_args(rules.Rule)),
        arguments.keys(key, rows),
        q,
        arguments.shaped("draft_token_ids", ids, (rows, count), "draft_probs"),
        arguments.shaped("target_probs", p, (rows, count + 1, vocab), "draft_probs"),
    )


def _order(value: str) -> Order:
    return arguments.choice("filter_apply_order", value, get_args(Order))


def _settings(values: Array, **settings: Any) -> dict[str, Array]:
    return {name: arguments.setting(name, value, len(values)) for name, value in settings.items()}
