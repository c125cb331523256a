"""What drafting keeps from one request to the next: earlier answers, and tokens' successors.

Each scope has a part of its own, of a fixed size, and a row reads and writes only its scope's.
Zeros mean that nothing is known. The successors are Token Recycling (arXiv 2408.08696), with an
average in the place of the last ranking, and with keys of several lengths.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jspec.ops import buffers
from jspec.ops.sampling import best_of

NO_SCOPE = 2**20  # It reads zeros, and a write to it is dropped.
ANSWER_TOKENS = 2**17  # in each scope's ring
ENTRIES = 2**15  # of each hash table
MATCHES = (4, 2)  # the lengths of the endings by which earlier answers are indexed
KEPT = 7  # successors in an entry, after its key
RANKED = 4  # that one pass adds
# For each table: the tokens in a key, and the weight of a new ranking in an entry
ORDERS = (0, 1, 2)
RATES = (0.02, 0.25, 0.5)
SHARPNESS = 1.5  # The best token is taken more often than its probability says.
ENDING = max(ORDERS)
STEPS = 2048  # A successor is `token * STEPS + chance * (STEPS - 1)`.


class Learned(NamedTuple):
    answers: Int[Array, "S A"]  # a ring of token ids plus 1, with a 0 between two answers
    ends: Int[Array, " S"]  # where the next answer goes
    places: Int[Array, "S M*E"]  # in the ring, of what last followed an ending
    successors: Int[Array, "S M*E 1+K"] | None

    @classmethod
    def empty(cls, scopes: int, successors: bool) -> "Learned":
        def zeros(*shape: int) -> Array:
            return jnp.zeros((scopes, *shape), jnp.int32)

        table = zeros(len(RATES) * ENTRIES, 1 + KEPT) if successors else None
        return cls(zeros(ANSWER_TOKENS), zeros(), zeros(len(MATCHES) * ENTRIES), table)

    def without(self, scope: Int[Array, ""]) -> "Learned":
        return jax.tree.map(lambda x: x.at[scope].set(0, mode="drop"), self)

    def with_answers(
        self, scope: Int[Array, ""], text: Int[Array, " T"], count: Array
    ) -> "Learned":
        """Append the first `count` of `text`, in which -1 ends an answer."""
        steps = jnp.arange(len(text), dtype=jnp.int32)
        owners = jnp.where(steps < count, scope, NO_SCOPE)
        at = (_read(self.ends, scope) + steps) % ANSWER_TOKENS
        answers = self.answers.at[owners, at].set(text + 1, mode="drop")
        before = (at[:, None] - np.arange(max(MATCHES), 0, -1)) % ANSWER_TOKENS
        slots = _slots(_keys(_read(answers, scope, before) - 1, MATCHES))
        return self._replace(
            answers=answers,
            ends=self.ends.at[scope].set((at[0] + count) % ANSWER_TOKENS, mode="drop"),
            places=self.places.at[owners[:, None], slots].set(at[:, None], mode="drop"),
        )


class Recall(NamedTuple):
    """What some rows may use of all that was learned."""

    learned: Learned
    scopes: Int[Array, " B"]

    def copy(
        self, ending: Int[Array, "B L"], count: int
    ) -> tuple[Int[Array, "B K"], Int[Array, " B"]]:
        """Return what followed the longest match in an earlier answer, and that match's length."""
        scopes = self.scopes[:, None]
        size = ending.shape[1]
        places = _read(self.learned.places, scopes, _slots(_keys(ending, MATCHES)))
        around = (places[..., None] + np.arange(-size, count)) % ANSWER_TOKENS
        texts = _read(self.learned.answers, scopes[..., None], around) - 1
        same = (texts[..., :size] == ending[:, None]) & (texts[..., :size] >= 0)
        matched = size - jnp.where(same, 0, np.arange(1, size + 1)).max(axis=2)
        following = buffers.read(texts[..., size:], matched.argmax(axis=1, keepdims=True))[:, 0]
        longest = matched.max(axis=1).astype(jnp.int32)
        end = jnp.where(following < 0, np.arange(count), count).min(axis=1) * (longest > 0)
        return jnp.where(np.arange(count) < end[:, None], following, -1), longest

    def successors(self, endings: Int[Array, "B N L"]) -> tuple[Int[Array, "B N C"], Array]:
        """Return the tokens that may follow each ending, with chances that sum to at most 1."""
        ids, chances = self._entries(_keys(endings, ORDERS))
        ids, chances = _summed(lax.collapse(ids, 2), lax.collapse(chances, 2))
        return ids, chances / jnp.maximum(chances.sum(axis=2, keepdims=True), 1)

    def noting(
        self, endings: Int[Array, "B N L"], logits: Float[Array, "B N V"], live: Bool[Array, "B N"]
    ) -> Learned:
        """Add the verifier's ranking after each node. Of a row's equal keys, the first wins."""
        table = self.learned.successors
        if table is None:
            return self.learned
        keys = _keys(endings, ORDERS)
        old_ids, old = self._entries(keys)
        best, new_ids = (jnp.stack([x] * len(ORDERS), axis=2) for x in best_of(logits, RANKED))
        rates = np.array(RATES, np.float32)[:, None]
        new = rates * jnp.nan_to_num(jax.nn.softmax(SHARPNESS * best))
        ids, chances = _summed(
            jnp.concatenate([new_ids, old_ids], axis=3),
            jnp.concatenate([new, (1 - rates) * old], axis=3),
        )
        chances, order = best_of(chances, KEPT)
        codes = (chances * (STEPS - 1) + 0.5).astype(jnp.int32).clip(0, STEPS - 1)
        packed = jnp.take_along_axis(ids, order, axis=3, mode="clip") * STEPS + codes
        slots = _slots(keys)
        earlier = np.tri(live.shape[1], k=-1, dtype=bool)[..., None] & live[:, None, :, None]
        first = ~((slots[:, :, None] == slots[:, None]) & earlier).any(axis=2)
        owners = jnp.where(first & live[..., None], self.scopes[:, None, None], NO_SCOPE)
        entries = jnp.concatenate([keys[..., None], packed.astype(jnp.int32)], axis=3)
        return self.learned._replace(successors=table.at[owners, slots].set(entries, mode="drop"))

    def _entries(self, keys: Int[Array, "B N M"]) -> tuple[Int[Array, "B N M K"], Array]:
        assert self.learned.successors is not None
        entries = _read(self.learned.successors, self.scopes[:, None, None], _slots(keys))
        ids, codes = jnp.divmod((entries[..., :1] == keys[..., None]) * entries[..., 1:], STEPS)
        return ids, codes.astype(jnp.float32) / (STEPS - 1)


def _read(array: Array, *indices: Array) -> Array:
    return array.at[indices].get(mode="fill", fill_value=0)


def _keys(endings: Int[Array, "*batch L"], lengths: tuple[int, ...]) -> Int[Array, "*batch M"]:
    """Hash the last tokens of each ending, for each of the `lengths`."""
    size = endings.shape[-1]
    powers = np.cumprod(np.full(size, 0x9E3779B1, np.uint32), dtype=np.uint32)[::-1]
    factors = powers * (np.arange(size, 0, -1) <= np.array(lengths)[:, None])
    sums = ((endings[..., None, :] + 2).astype(jnp.uint32) * factors).sum(-1, dtype=jnp.uint32)
    return (sums >> 1).astype(jnp.int32)


def _slots(keys: Int[Array, "*batch M"]) -> Int[Array, "*batch M"]:
    """Each length of key has a table of its own, in which a key's highest bits place it."""
    return keys // (2**31 // ENTRIES) + ENTRIES * np.arange(keys.shape[-1], dtype=np.int32)


def _summed(ids: Int[Array, "*batch C"], chances: Float[Array, "*batch C"]) -> tuple[Array, Array]:
    """Give each token's whole chance to its first place, and 0 to the others."""
    same = ids[..., None] == ids[..., None, :]
    repeats = (same & np.tri(ids.shape[-1], k=-1, dtype=bool)).any(axis=-1)
    return ids, jnp.where(repeats, 0, (same * chances[..., None, :]).sum(axis=-1))
