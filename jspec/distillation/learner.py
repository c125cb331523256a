"""A head under training: its weights, its optimiser, and their saved state."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Int

from jspec.checkpoints.writing import open_tensors, write_tensors
from jspec.distillation import batches, block_start, losses
from jspec.distillation.recipe import LEARNING_RATE, Recipe
from jspec.distillation.weights import Weights, as_head, as_learned, as_saved
from jspec.drafters.block import BlockHead
from jspec.drafters.config import HeadConfig
from jspec.drafters.eagle import Head
from jspec.drafters.formats.block import CONFIDENCE, MARKOV
from jspec.drafters.unrolled import unroll
from jspec.drafters.unrolled.steps import Borrowed, Examples
from jspec.ops.kernels import Kernels

VALIDATION_DRAFTS = 4
DECAY_SHARE = 0.6  # the last fraction of the run, over which the learning rate decays
WEIGHT_DECAY = 0.05
BY_ADAM = (MARKOV, CONFIDENCE)  # Muon suits neither tables of tokens nor a single row.


_accepted_drafts = jax.jit(unroll.accepted_drafts, static_argnames="steps")


def _named(tree: Any) -> dict[str, Any]:
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


class Learner:
    def __init__(self, config: HeadConfig, borrowed: Borrowed, weights: Weights, recipe: Recipe):
        self.weights = weights
        self._config = config
        self._borrowed = borrowed
        self._recipe = recipe
        self.step = 0
        self._optimizer_state = self._optimizer(1).init(self.weights)

    @property
    def head(self) -> Head | BlockHead:
        return as_head(self._config, self.weights, self._borrowed)

    def borrow(self, borrowed: Borrowed) -> None:
        """Take the tables of a model that has changed, and keep the head the same function."""
        saved = as_saved(self._config, self.weights, self._borrowed)
        self.weights = as_learned(self._config, saved, borrowed)
        self._borrowed = borrowed

    def _optimizer(self, steps: int | Array, first: int | Array = 0) -> Any:
        def schedule(count: Any) -> Array:
            step = count - first
            warming = (step + 1) / self._recipe.warmup_steps
            ramps = jnp.minimum(warming, (steps - step) / (DECAY_SHARE * steps))
            return (self._recipe.learning_rate or LEARNING_RATE) * jnp.clip(ramps, 0.0, 1.0)

        axes = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=0)
        return optax.chain(
            optax.clip_by_global_norm(1.0),
            optax.contrib.muon(
                schedule,
                weight_decay=WEIGHT_DECAY,
                muon_weight_dimension_numbers={
                    name: axes if weight.ndim == 2 and not name.startswith(BY_ADAM) else None
                    for name, weight in self.weights.items()
                },
            ),
        )

    @partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
    def _update(
        self,
        weights: Weights,
        state: Any,
        borrowed: Borrowed,
        examples: Examples,
        run: tuple[Array, Array],
    ) -> tuple[Any, Any, Array]:
        def loss_of(weights: Weights) -> Array:
            head = as_head(self._config, weights, borrowed)
            recipe = self._recipe
            return losses.loss(head, borrowed, examples, recipe.steps, recipe.loss)

        with Kernels(jax.default_backend(), gradients=True).in_use():
            loss, gradients = jax.value_and_grad(loss_of)(weights)
        updates, state = self._optimizer(*run).update(gradients, state, weights)
        sizes = block_start.step_sizes(weights, borrowed) if self._config.block else {}
        updates = {name: x * sizes.get(name, 1) for name, x in updates.items()}
        return optax.apply_updates(weights, updates), state, loss

    def learn(self, examples: Examples, steps: int, first: int = 0) -> float:
        """Take one of the `steps` of a run that began at `first`, and return the loss before it."""
        self.weights, self._optimizer_state, loss = self._update(
            self.weights, self._optimizer_state, self._borrowed, examples, (steps, first)
        )
        self.step += 1
        return float(loss)

    def accepted(self, store: batches.Answers, lengths: Mapping[int, int]) -> Int[np.ndarray, " R"]:
        """Return how many greedy drafts each round would have got right on these answers."""
        width = self._recipe.max_length
        rows = batches.pack(lengths, width)
        head = self.head
        rounds = []
        for examples in batches.in_order(store, rows, self._recipe.batch_size, width):
            accepted = _accepted_drafts(head, self._borrowed, examples, VALIDATION_DRAFTS)
            rounds += unroll.replay(np.asarray(accepted), examples)
        return np.array(rounds or [0])

    @property
    def state(self) -> dict[str, Any]:
        return {"step": self.step, "weights": self.weights, "optimizer": self._optimizer_state}

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        self.step = int(state["step"])
        self.weights = state["weights"]
        self._optimizer_state = state["optimizer"]

    def save(self, path: Path) -> None:
        write_tensors(path, _named(self.state))

    def restore(self, path: Path) -> None:
        with open_tensors(path) as file:
            leaves = [jnp.asarray(file.get_tensor(name)) for name in _named(self.state)]
        self.state = jax.tree.unflatten(jax.tree.structure(self.state), leaves)
