"""Draft trees, whose tokens are chosen by rank, not sampled. A chain is a tree of width 1."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jspec.ops import buffers, kernels

ROOT = -1  # as a parent: the last token of the text


@dataclass(frozen=True)
class Shape:
    """The static size of a draft."""

    nodes: int
    depth: int  # the most tokens on a path
    width: int = 1  # nodes that a network expands at each level
    adaptive: bool = False  # whether a chain may end early, as any tree may

    @classmethod
    def chain(cls, length: int) -> "Shape":
        return cls(length, length)

    @property
    def branches(self) -> bool:
        return self.width > 1

    @property
    def ends_early(self) -> bool:
        """Whether drafting stops once a further level is unlikely to pay."""
        return self.branches or self.adaptive


class Tree(NamedTuple):
    """A parent comes before its children, and is at least as likely."""

    tokens: Int[Array, "B N"]  # -1 where there is no node
    parents: Int[Array, "B N"]
    chances: Float[Array, "B N"]  # the estimated chance that the path to the node is accepted

    @classmethod
    def chain(cls, tokens: Int[Array, "B N"], chances: Float[Array, "B N"] | None = None) -> "Tree":
        parents = buffers.span(jnp.full(len(tokens), ROOT, jnp.int32), tokens.shape[1])
        return cls(
            tokens,
            parents,
            jnp.where(tokens < 0, 0, jnp.float32(1) if chances is None else chances),
        )

    @classmethod
    def empty(cls, rows: int, count: int) -> "Tree":
        nothing = jnp.full((rows, count), -1, jnp.int32)
        return cls(nothing, nothing, jnp.zeros((rows, count), jnp.float32))

    def with_root(self) -> "Tree":
        """Return the verifier's block, whose first node stands for the last token of the text."""
        first = Tree.empty(len(self.tokens), 1)
        rest = self._replace(parents=self.parents + 1)
        return jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), first, rest)

    def endings(self, text: Int[Array, "B L"]) -> Int[Array, "B N+1 L"]:
        """Return the last L tokens at the root and at each node, given those of the text."""
        size = text.shape[1]
        tokens = jnp.concatenate([text, self.tokens], axis=1)
        parents = jnp.concatenate([Tree.chain(text).parents, self.parents + size], axis=1)
        places = [buffers.span(jnp.full(len(text), size - 1), self.tokens.shape[1] + 1)]
        while len(places) < size:
            places.insert(0, buffers.read(parents, places[0]))
        return jnp.stack([buffers.read(tokens, x) for x in places], axis=2)

    def best(self, count: int) -> "Tree":
        """Keep the `count` likeliest nodes, in that order."""
        chances = jnp.where(self.tokens < 0, -1, self.chances)
        kept = jnp.argsort(-chances, axis=1, stable=True)[:, :count]
        tokens, parents, chances = (buffers.read(x, kept) for x in self)
        found = parents[:, :, None] == kept[:, None]
        placed = found.any(axis=2) & (tokens >= 0)
        parents = jnp.where(placed, found.argmax(axis=2).astype(jnp.int32), ROOT)
        return Tree(tokens, parents, chances)

    def pruned(self, price: Float[Array, ""]) -> "Tree":
        """Keep the nodes whose chance is at least the price of verifying one."""
        return self._replace(tokens=jnp.where(self.chances >= price, self.tokens, -1))

    def joined(self, path: "Tree", shape: Shape) -> "Tree":
        """Merge a chain into a tree. Where a draft cannot branch, take the more promising one."""
        if shape.branches:
            return self.merged(path).padded(shape.nodes).best(shape.nodes)
        own, other = (x.padded(shape.nodes) for x in (self, path))
        promise = [
            jnp.where(x.tokens < 0, 0, x.chances).sum(1, keepdims=True) for x in (own, other)
        ]
        return jax.tree.map(partial(jnp.where, promise[1] > promise[0]), other, own)

    def padded(self, count: int) -> "Tree":
        rows, size = self.tokens.shape
        rest = Tree.empty(rows, max(count - size, 0))
        return jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), self, rest)

    def merged(self, path: "Tree") -> "Tree":
        """Add a chain. Nodes that the tree already has are shared, and their chances combined."""
        size = self.tokens.shape[1]
        slots = jnp.arange(self.tokens.shape[1])

        def add(carry: Any, node: Any) -> Any:
            chances, parent = carry
            token, chance, index = node
            same = (
                (self.parents == parent[:, None])
                & (self.tokens == token[:, None])
                & (self.tokens >= 0)
            )
            # Rounding could put this below both chances, hence the maximum that follows.
            either = 1 - (1 - chances) * (1 - chance[:, None])
            chances = jnp.where(
                same, jnp.maximum(either, jnp.maximum(chances, chance[:, None])), chances
            )
            known = same.any(axis=1)
            node_index = jnp.where(known, (same * slots).sum(axis=1), index).astype(jnp.int32)
            return (chances, node_index), (jnp.where(known, -1, token), parent)

        nodes = (path.tokens.T, path.chances.T, size + jnp.arange(path.tokens.shape[1]))
        start = (self.chances, path.parents[:, 0])
        unroll = kernels.current().host_drives_loops
        (chances, _), (tokens, parents) = lax.scan(add, start, nodes, unroll=unroll)
        parts = ((self.tokens, tokens.T), (self.parents, parents.T), (chances, path.chances))
        return Tree(*(jnp.concatenate(pair, axis=1) for pair in parts))


def lineage(parents: Int[Array, "B N"]) -> Bool[Array, "B N N"]:
    """Return whether node `j` is node `i` or one of its ancestors, at `[:, i, j]`."""
    nodes = jnp.arange(parents.shape[1])
    related = (nodes[:, None] == nodes) | (parents[:, :, None] == nodes)
    for _ in range(max(len(nodes) - 2, 0).bit_length()):  # Each step doubles the reach.
        related = (related[:, :, :, None] & related[:, None]).any(axis=2)
    return related
