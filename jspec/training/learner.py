"""A head under training: its weights, its optimiser, and their saved state."""

from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jspec.checkpoints.writing import write_tensors
from jspec.drafters.block import BlockHead
from jspec.drafters.config import HeadConfig
from jspec.drafters.eagle import Head
from jspec.drafters.formats.block import CONFIDENCE, MARKOV
from jspec.drafters.unrolled.steps import Borrowed, Examples
from jspec.training import block_start, losses
from jspec.training.folder import open_tensors
from jspec.training.recipe import LEARNING_RATE, Recipe
from jspec.training.weights import Weights, as_head

WARMUP_STEPS = 30
DECAY_SHARE = 0.6  # the last fraction of the run, over which the learning rate decays
WEIGHT_DECAY = 0.05
BY_ADAM = (MARKOV, CONFIDENCE)  # Muon suits neither tables of tokens nor a single row.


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

    def _optimizer(self, steps: int | Array) -> Any:
        def schedule(step: Any) -> Array:
            ramps = jnp.minimum((step + 1) / WARMUP_STEPS, (steps - step) / (DECAY_SHARE * steps))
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
        self, weights: Weights, state: Any, borrowed: Borrowed, examples: Examples, steps: Array
    ) -> tuple[Any, Any, Array]:
        def loss_of(weights: Weights) -> Array:
            head = as_head(self._config, weights, borrowed)
            recipe = self._recipe
            return losses.loss(head, borrowed, examples, recipe.steps, recipe.loss)

        loss, gradients = jax.value_and_grad(loss_of)(weights)
        updates, state = self._optimizer(steps).update(gradients, state, weights)
        sizes = block_start.step_sizes(weights, borrowed) if self._config.block else {}
        updates = {name: x * sizes.get(name, 1) for name, x in updates.items()}
        return optax.apply_updates(weights, updates), state, loss

    def learn(self, examples: Examples, steps: int) -> float:
        """Take one step of a run that should have `steps`, and return the loss before it."""
        self.weights, self._optimizer_state, loss = self._update(
            self.weights, self._optimizer_state, self._borrowed, examples, steps
        )
        self.step += 1
        return float(loss)

    def _state(self) -> dict[str, Any]:
        return {"step": self.step, "weights": self.weights, "optimizer": self._optimizer_state}

    def save(self, path: Path) -> None:
        write_tensors(path, _named(self._state()))

    def restore(self, path: Path) -> None:
        with open_tensors(path) as file:
            leaves = [jnp.asarray(file.get_tensor(name)) for name in _named(self._state())]
        state = jax.tree.unflatten(jax.tree.structure(self._state()), leaves)
        self.step = int(state["step"])
        self.weights = state["weights"]
        self._optimizer_state = state["optimizer"]
