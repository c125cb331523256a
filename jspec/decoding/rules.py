"""The two ways to draft and verify. Both preserve the verifier's distribution exactly.

A request must keep one rule throughout. Under the coupled rule, a draft tree depends on the noise
of later positions, so switching to rejection sampling after such a round would bias the output.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

from jspec.decoding import keys
from jspec.decoding.logits import (
    Logprobs,
    allowed,
    distributions,
    masked,
    output_logprobs,
    penalised,
)
from jspec.decoding.settings import Settings
from jspec.decoding.state import Plan, State
from jspec.drafters.base import Context, Drafter
from jspec.drafters.tree import Shape, Tree, lineage
from jspec.ops import buffers, kernels
from pallas_kernels import rules
from pallas_kernels.drawing import BLOCK

Probs = Float[Array, "B K V"] | None  # what a chain was sampled from; `None` for a chosen tree
FirstMasks = UInt32[Array, "B W"] | None  # a grammar's, for the first token of a draft
Masks = UInt32[Array, "B T W"] | None  # a grammar's, for each position of the verifier's block


class Outcome(NamedTuple):
    """A round's result. The verifier's block starts with the last token: node `i` is at `i + 1`."""

    accepted: Int[Array, " B"]
    tokens: Int[Array, "B T"]  # the accepted drafts, one drawn token, and then -1
    path: Int[Array, "B T"]  # where in the block each token was drawn
    scores: Logprobs


class _Walk(NamedTuple):
    depth: Int[Array, ""]
    going: Bool[Array, " B"]
    place: Int[Array, " B"]  # in the block
    outcome: Outcome


class Rejection:
    """The token or block rule, on a chain that is sampled under the request's own settings."""

    def __init__(self, state: State, plan: Plan):
        self._state = state
        self._plan = plan
        count = plan.shape.nodes
        vocab = state.counts.shape[1]
        self._random = keys.for_round(state.settings.seed, state.length, count, vocab)

    def draft(
        self, drafter: Drafter, own: Any, context: Context, shape: Shape, first: FirstMasks
    ) -> tuple[Tree, Probs, Any]:
        """`own` is the drafter's state, which is returned as the draft leaves it."""
        state = self._state
        plan = self._plan

        def sample(logits: Array, earlier: Sequence[Array]) -> tuple[Array, Array]:
            drafts = jnp.array(earlier, jnp.int32).reshape(-1, len(logits)).T
            logits = logits if earlier else masked(logits, first)
            count = jnp.full((1, 1), len(earlier))
            q = distributions(logits[:, None], drafts[:, None], count, state, plan)
            q = jax.tree.map(lambda x: x[:, 0], q)
            return plan.backend.draw(q, self._random.draw(len(earlier))), plan.backend.write(q)

        draft, after = drafter.propose(own, context, shape.nodes, sample)
        tokens = jnp.where(context.live[:, None], draft.tokens, -1)
        return Tree.chain(tokens), draft.probs, after

    def accept(self, draft: Tree, q: Probs, logits: Float[Array, "B T V"], masks: Masks) -> Outcome:
        plan = self._plan
        random = self._random
        steps = jnp.arange(logits.shape[1], dtype=jnp.int32)
        assert plan.verification != "coupled" and q is not None
        kept = masked(logits, masks)
        p = distributions(kept, draft.tokens[:, None], steps[None], self._state, plan)
        tokens, accepted = rules.verify_chain(
            plan.backend,
            plan.verification,
            random.uniforms,
            random.draw(-1),
            q,
            draft.tokens,
            p,
        )
        scores = output_logprobs(logits, p, tokens, self._state, plan)
        return Outcome(accepted, tokens, jnp.broadcast_to(steps, tokens.shape), scores)


class Coupled:
    """Sample from the verifier, and descend the tree while it has that token (Daliri et al. 2024).

    The samples never depend on the tree, so the drafter may use the same noise to predict them.
    """

    def __init__(self, state: State, plan: Plan):
        self._state = state
        self._plan = plan

    def draft(
        self, drafter: Drafter, own: Any, context: Context, shape: Shape, first: FirstMasks
    ) -> tuple[Tree, Probs, Any]:
        tree, after = drafter.grow(own, context, shape, partial(self._rank, first))
        return tree, None, after

    def accept(self, tree: Tree, _: Probs, logits: Float[Array, "B N V"], masks: Masks) -> Outcome:
        at_once = self._plan.shape.nodes and kernels.current().host_drives_loops
        return (self._sample_all if at_once else self._walk)(tree, logits, masks)

    def _sample_all(self, tree: Tree, logits: Float[Array, "B N V"], masks: Masks) -> Outcome:
        """Give the outcome of `_walk` with no loop, by sampling at every node."""
        state = self._state
        plan = self._plan
        block = tree.with_root()
        related = lineage(block.parents)
        depths = related.sum(axis=2, dtype=jnp.int32) - 1
        steps = jnp.arange(plan.shape.depth + 1)
        at_depth = (depths[..., None] == steps) * jnp.arange(depths.shape[1])[:, None]
        # The path from the root to each node.
        paths = (related[..., None] * at_depth[:, None]).sum(axis=2, dtype=jnp.int32)
        earlier = buffers.read(block.tokens, lax.collapse(paths, 1)).reshape(paths.shape)[..., 1:]

        p = distributions(masked(logits, masks), earlier, depths, state, plan)
        positions = state.length[:, None] + depths
        noise = keys.at_position(state.settings.seed, positions, logits.shape[2])
        drawn = jnp.where(state.active[:, None], plan.backend.draw(p, noise), -1)
        scores = output_logprobs(logits, p, drawn, state, plan)

        matches = (tree.tokens == buffers.read(drawn, tree.parents + 1)) & (tree.tokens >= 0)
        reached = (matches[:, None] | ~related[..., 1:]).all(axis=2) & (depths <= plan.shape.depth)
        last = jnp.where(reached, depths, -1).argmax(axis=1, keepdims=True)
        accepted = buffers.read(depths, last)
        path = buffers.read(paths, last)[:, 0]
        tokens = jnp.where(steps <= accepted, buffers.read(drawn, path), -1)
        scores = jax.tree.map(lambda x: buffers.read(x, path), scores)
        return Outcome(accepted[:, 0], tokens, path, scores)

    def _walk(self, tree: Tree, logits: Float[Array, "B N V"], masks: Masks) -> Outcome:
        state = self._state
        plan = self._plan
        rows, nodes = tree.tokens.shape

        def descend(walk: _Walk) -> _Walk:
            depth, going, place, (accepted, *columns) = walk
            at_node = buffers.read(logits, place[:, None])
            kept = (
                at_node if masks is None else masked(at_node, buffers.read(masks, place[:, None]))
            )
            earlier = walk.outcome.tokens[:, None, :-1]
            p = distributions(kept, earlier, depth[None, None], state, plan)
            token = plan.backend.draw(jax.tree.map(lambda x: x[:, 0], p), self._noise(depth))
            token = jnp.where(going, token, -1)[:, None]
            new = [token, place[:, None], output_logprobs(at_node, p, token, state, plan)]
            columns = jax.tree.map(lambda old, x: old.at[:, depth].set(x[:, 0]), columns, new)
            child = (tree.parents + 1 == place[:, None]) & (tree.tokens == token) & (token >= 0)
            place = (child * jnp.arange(1, nodes + 1, dtype=jnp.int32)).max(axis=1, initial=0)
            going = (place > 0) & (depth < plan.shape.depth)
            return _Walk(depth + 1, going, place, Outcome(accepted + going, *columns))

        zeros = jnp.zeros((rows, plan.shape.depth + 1), jnp.int32)
        nothing = Outcome(zeros[:, 0], zeros - 1, zeros, Logprobs.zeros(zeros.shape))
        walk = _Walk(jnp.int32(0), state.active, zeros[:, 0], nothing)
        return (
            lax.while_loop(lambda x: x.going.any(), descend, walk) if nodes else descend(walk)
        ).outcome

    def _noise(self, depth: Int[Array, "*B"]) -> keys.Noise:
        state = self._state
        return keys.at_position(state.settings.seed, state.length + depth, state.counts.shape[1])

    def _rank(
        self,
        first: FirstMasks,
        logits: Float[Array, "B W C"],
        ids: Int[Array, "B W C"],
        depth: Int[Array, "*B"],
    ) -> Float[Array, "B W C"]:
        """Estimate each candidate's chance to be sampled. An error here only lowers acceptance."""
        state = self._state
        s = self._state.settings
        noise = self._noise(depth)
        earlier = depth.reshape(-1, 1)

        def beside(values: Array, indices: Array = ids) -> Array:
            return buffers.read(values, lax.collapse(indices, 1)).reshape(ids.shape)

        if first is not None:
            possible = (earlier[..., None] > 0) | beside(allowed(first, state.counts.shape[1]))
            logits = jnp.where(possible, logits, -jnp.inf)
        logits = penalised(logits, beside(state.counts), earlier, state, beside)
        sampled = _with_noise(
            logits, ids, s, beside(noise.blocks, ids // BLOCK), beside(noise.lanes, ids % BLOCK)
        )
        return jax.nn.softmax(jnp.where(s.temperature[:, None, None] > 0, sampled, logits), axis=2)


def rule_for(state: State, plan: Plan) -> Coupled | Rejection:
    return (Coupled if plan.verification == "coupled" else Rejection)(state, plan)


def _with_noise(
    logits: Float[Array, "B W C"],
    ids: Int[Array, "B W C"],
    s: Settings,
    block_noise: Float[Array, "B W C"],
    lane_noise: Float[Array, "B W C"],
) -> Float[Array, "B W C"]:
    """Return logit-scale scores, whose argmax is what sampling among the candidates would pick."""
    temperature = jnp.maximum(s.temperature, 1e-6)[:, None, None]
    top_k, top_p, min_p = (x[:, None, None] for x in (s.top_k, s.top_p, s.min_p))
    weights = jnp.exp((logits - logits.max(axis=2, keepdims=True)) / temperature)
    better = logits[:, :, None] > logits[..., None]
    kept = ((top_k <= 0) | (better.sum(axis=3) < top_k)) & (weights >= min_p)
    kept &= (better * weights[:, :, None]).sum(axis=3) < top_p * (kept * weights).sum(2)[..., None]

    # Mirror the two-stage sampler: pick a block of ids by its mass, and then an id inside it.
    def in_block(values: Array) -> Float[Array, "B W C C"]:
        together = (ids[..., None] // BLOCK == ids[:, :, None] // BLOCK) & kept[:, :, None]
        return jnp.where(together, values[:, :, None], -jnp.inf)

    of_block = jax.nn.logsumexp(in_block(logits / temperature), axis=3) + jnp.log(block_noise)
    inside = logits + temperature * jnp.log(lane_noise)
    scores = temperature * of_block + inside - in_block(inside).max(axis=3)
    return jnp.where(kept & (logits > -jnp.inf), scores, -jnp.inf)
