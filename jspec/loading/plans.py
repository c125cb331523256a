"""Choosing the shapes of draft that rounds are compiled for."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast, get_args

import jax

from jspec.cpu import library
from jspec.decoding.state import Plan, Verification
from jspec.drafters.tree import Shape
from jspec.errors import JspecError, check_choice, check_int
from jspec.layers.decoder import Decoder

CPU_DRAFTS = 2  # A CPU pays more for each extra token in a pass.
ACCELERATOR_DRAFTS = 3
CHAINS = (1, 3, 5)  # in the place of trees
CPU_TREES: tuple[Shape, ...] = (Shape.chain(1), Shape(2, 2, 2), Shape(7, 7, 4), Shape(15, 10, 4))
ACCELERATOR_TREES = (Shape(3, 3, 2), Shape(15, 10, 4), Shape(47, 15, 8))
MAX_DRAFTS = 16


def verifies_trees(verifier: Decoder) -> bool:
    """A store without pages takes only chains, and the TPU's attention kernel has no mask."""
    return verifier.config.paged and verifier.kernels.attention != "tpu"


def check_drafting(num_draft_tokens: int | str, verification: str, drafting: bool) -> int | None:
    """Return the fixed length of a draft, or `None` where the engine chooses."""
    check_choice("verification", verification, ("auto", *get_args(Verification)))
    if num_draft_tokens == "auto":
        return None if drafting else 0
    count = check_int('num_draft_tokens, unless "auto",', num_draft_tokens, 0, MAX_DRAFTS)
    if count and not drafting:
        raise JspecError(f"num_draft_tokens={count} needs a drafter; give one, or leave it out.")
    return count


def choose_plans(
    count: int | None,
    verification: str,
    kernels: str,
    most_drafts: int | None = None,
    branching: bool = True,
) -> list[Plan]:
    """Return the rounds to choose among, from small to large. A block head has `most_drafts`.

    Without `branching` (see `verifies_trees`), they all draft chains.
    """
    if verification == "auto":
        verification = "block" if count else "coupled"
    plain = Plan(Shape.chain(0), kernels, cast(Verification, verification))
    if count is not None:
        return [replace(plain, shape=Shape.chain(count))]
    if (kernels, verification) == ("cpu", "coupled"):
        # With the last token, the tree fills one tile of a product. A second tile did not pay.
        size = library.tile_rows - 1
        tree = Shape(size, size, 2) if branching else Shape(size, size, adaptive=True)
        # In a batch, a tree's padding costs more than its further nodes gain.
        pruned = (replace(plain, shape=x, prunes=True) for x in (Shape.chain(1), tree))
        return [replace(plain, defers=True), *pruned]
    cpu = jax.devices()[0].platform == "cpu"
    trees = CPU_TREES if cpu else ACCELERATOR_TREES
    if not branching:
        sizes = {min(x, most_drafts or x) for x in (*CHAINS, most_drafts or 1)}
        trees = tuple(Shape(x, x, adaptive=True) for x in sorted(sizes))
    usual = CPU_DRAFTS if cpu else ACCELERATOR_DRAFTS
    most = most_drafts or usual
    lengths = sorted({min(usual, most), *([] if cpu else [most])})
    shapes = trees if verification == "coupled" else list(map(Shape.chain, lengths))
    return [replace(plain, defers=True), *(replace(plain, shape=shape) for shape in shapes)]


def describe_plans(plans: Sequence[Plan]) -> str:
    *smaller, largest = (str(plan.shape.nodes) for plan in plans)
    sizes = f"{', '.join(smaller)} or {largest}" if smaller else largest
    sizes = f"up to {largest}" if plans[-1].prunes else sizes
    form = " in a tree" if plans[-1].shape.branches else ""
    return f"{sizes} drafts a round{form}, {plans[-1].verification} verification"
