"""The host's part of a round under a grammar: forced tokens, a checked draft, and its masks.

Exactness rests on the masks alone, and on keeping a sampled draft's first forbidden token. All
other choices here only change how many tokens a round gives.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jspec.decoding.guided import Checked, Opening
from jspec.decoding.logits import words_for
from jspec.drafters.tree import ROOT, Tree
from jspec.engine import packing
from jspec.engine.executables import Call
from jspec.engine.runner import Runner
from jspec.engine.work import Rounds, Row
from jspec.loading.compilation import Stopwatch
from jspec.loading.limits import Limits
from jspec.text.guide import Guide, Path

EVERY_TOKEN = 2**32 - 1


class Node(NamedTuple):
    path: Path  # the tokens from the end of the text, its own included
    parent: int
    chance: float


def launch_guided(runner: Runner, rounds: Rounds) -> None:
    """Draft, check that against the rows' grammars, and start verifying it."""
    on_host = Stopwatch()
    with on_host.running():
        guidance = Guidance(rounds, runner.limits)
        opening = guidance.opening() if rounds.plan.shape.nodes else None
    tree, probs, seconds = (None, None, 0.0) if opening is None else runner.draft(rounds, opening)
    with on_host.running():
        checked = guidance.checked(tree, probs)
    runner.decode(rounds, checked, seconds + on_host.seconds)


def guided_calls(runner: Runner, rounds: Rounds) -> Iterator[Call]:
    """Yield the calls of `launch_guided`, but for one that needs a sampled draft."""
    guidance = Guidance(rounds, runner.limits)
    if rounds.plan.shape.nodes:
        yield runner.draft_call(rounds, guidance.opening())
    if not rounds.plan.shape.nodes or rounds.plan.verification == "coupled":
        yield runner.rounds_call(rounds, guidance.checked())


class Guidance:
    """One round of a batch in which some rows have a grammar."""

    def __init__(self, rounds: Rounds, limits: Limits):
        self._rounds = rounds
        self._limits = limits
        self._rows = (limits.shards, rounds.size)
        self._places = list(packing.places(packing.rows_by_shard(rounds.rows, limits)))
        self._words = words_for(rounds.rows[0].job.vocab_size)
        self._forced: dict[Row, Path] = {}
        for row in rounds.rows:
            if row.job.guides:
                row.guide = row.guide or row.job.guides()
                row.guide.follow(row.tokens[len(row.job.prompt) :])

    def opening(self) -> Opening:
        depth = self._rounds.plan.shape.depth
        forced: Any = np.full((*self._rows, depth), -1, np.int32)
        masks: Any = np.full((*self._rows, self._words), EVERY_TOKEN, np.uint32)
        for place, row in self._places:
            if guide := row.guide:
                room = row.job.limit - len(row.tokens)
                tokens = self._forced[row] = guide.forced(())[: min(depth, room)]
                forced[place][: len(tokens)] = tokens
                masks[place] = guide.mask(tokens)[: self._words]
        return Opening(forced, masks, packing.predicted(self._rounds, self._limits, self._forced))

    def checked(self, drafts: Tree | None = None, probs: Any = None) -> Checked:
        """Take the device's draft, unless the round has none."""
        shape = (*self._rows, self._rounds.plan.shape.nodes)
        empty: Any = [np.full(shape, x) for x in (np.int32(-1), np.int32(ROOT), np.float32(0))]
        tree: Any = Tree(*empty)
        masks: Any = np.full((*self._rows, shape[2] + 1, self._words), EVERY_TOKEN, np.uint32)
        for place, row in self._places:
            nodes: list[Node] = []
            if drafts is not None:
                of_row = jax.tree.map(lambda x: x[place].tolist(), drafts)  # noqa: B023
                choose = self._likeliest if probs is None else self._sampled
                nodes = choose(row, _after(self._forced.get(row, ()), of_row))
            for index, (path, parent, chance) in enumerate(nodes):
                for array, value in zip(tree, (path[-1], parent, chance), strict=True):
                    array[place][index] = value
            if guide := row.guide:
                # In sorted order, the matcher has the least to roll back.
                for path, index in sorted((x.path, i) for i, x in enumerate([_ROOT, *nodes])):
                    if guide.allows(path) and not guide.ends(path):
                        masks[place][index] = guide.mask(path)[: self._words]
                if guide.error:  # With no token to draw, the row fails.
                    masks[place] = 0
        return Checked(tree, probs, masks)

    def _sampled(self, row: Row, chain: Sequence[Node]) -> list[Node]:
        """A forbidden token stays, and is rejected. To cut it instead would bias the next draw."""
        guide = row.guide
        kept = []
        for node in chain[: self._rounds.plan.shape.nodes]:
            if node.path[-1] < 0:
                break
            kept.append(node)
            if guide and (not guide.allows(node.path) or guide.ends(node.path)):
                break
        return kept

    def _likeliest(self, row: Row, drafted: Sequence[Node]) -> list[Node]:
        """Grow a tree, best first, from the drafts that are allowed and from forced tokens."""
        guide = row.guide
        rounds = self._rounds
        shape = self._rounds.plan.shape
        shares = defaultdict[Path, dict[int, float]](dict)  # of each path's chance, by next token
        for path, parent, chance in drafted:
            if path[-1] >= 0:
                before = 1.0 if parent == ROOT else drafted[parent].chance
                shares[path[:-1]][path[-1]] = min(chance / max(before, 1e-30), 1.0)
        nodes = list[Node]()
        waiting = [(-1.0, _ROOT)]
        # Only a row with a grammar or a prediction holds the pages for a tree that was widened.
        most = shape.nodes if guide or row.job.prediction else rounds.unguided_nodes or 0
        while waiting and len(nodes) <= most:
            nodes.append(node := heapq.heappop(waiting)[1])
            if len(node.path) < shape.depth and len(nodes) <= most:
                children = shares[node.path]
                for token, share in (
                    _under(guide, node.path, children) if guide else children
                ).items():
                    child = Node((*node.path, token), len(nodes) - 2, node.chance * share)
                    heapq.heappush(waiting, (-child.chance, child))
        return [node for node in nodes[1:] if node.chance >= rounds.price]


_ROOT = Node((), ROOT, 1.0)


def _after(forced: Path, draft: Tree) -> list[Node]:
    """Return the forced tokens, and then the draft that follows them."""
    nodes = [Node(forced[: i + 1], i - 1, 1.0) for i in range(len(forced))]
    for token, parent, chance in zip(*draft, strict=True):
        parent += len(forced)
        nodes.append(Node((*(nodes[parent].path if parent >= 0 else ()), token), parent, chance))
    return nodes


def _under(guide: Guide, path: Path, shares: dict[int, float]) -> dict[int, float]:
    """Return the chance of each token after `path`, once the forbidden ones are left out."""
    if guide.ends(path):
        return {}
    if forced := guide.forced(path):
        return {forced[0]: 1.0}
    kept = {token: share for token, share in shares.items() if guide.allows((*path, token))}
    left = max(1 - sum(shares.values()), 0) + sum(kept.values())
    return {token: share / max(left, 1e-30) for token, share in kept.items()}
