"""Distilling a loaded head further, so that it follows a model that is being trained."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jspec.checkpoints.tensors import Given
from jspec.decoding.programs import ModelDef
from jspec.decoding.state import Models
from jspec.distillation import batches
from jspec.distillation.learner import Learner
from jspec.distillation.recipe import FITTING_HEAD_RATE, Recipe
from jspec.distillation.recording import recorded
from jspec.distillation.weights import as_learned, as_saved, feature_sizes
from jspec.drafters.base import Drafter
from jspec.drafters.copy_first import head_of
from jspec.drafters.formats.checkpoint import BORROWABLE
from jspec.drafters.head import HeadDrafter
from jspec.drafters.unrolled.steps import Borrowed
from jspec.errors import JspecError
from jspec.layers.linear import RMSNorm
from jspec.loading.compilation import announcing_compilation
from jspec.loading.held import Held
from jspec.loading.placement import Place
from jspec.loading.setup import Setup
from jspec.loading.updates import held, with_copied_rows
from jspec.ops.float16 import learning_type
from jspec.ops.matrices import Dense

logger = logging.getLogger("jspec")

RECIPE = Recipe(learning_rate=FITTING_HEAD_RATE, warmup_steps=4)
HELD_OUT_EVERY = 8
MOST_HELD_OUT = 32
LEAST_CAPACITY = 1024  # Each larger power of two compiles the model's pass once.

Text = tuple[Sequence[int], Sequence[int]]  # a prompt, and its answer


@dataclass(frozen=True)
class DrafterTraining:
    """Mean acceptance lengths of 4 greedy drafts on the held-out completions."""

    before: float
    after: float
    kept: bool  # whether the new head took the place of the old one


class Follower:
    """It keeps the head's float32 weights and the optimiser's state from one call to the next."""

    def __init__(self, setup: Setup):
        self._setup = setup
        head = head_of(setup.chosen.drafter)
        if head is None or setup.chosen.checkpoint is None:
            raise JspecError(
                f"train_drafter needs a head, but this LLM has {setup.chosen.description}. Load it "
                'with drafter="bundled", "mtp" or the folder of a head, which `jspec train` makes.'
            )
        if setup.verifier.rotation is not None or jax.process_count() > 1:
            raise JspecError("train_drafter takes neither a QuaRot model nor several hosts.")
        self._checkpoint = setup.chosen.checkpoint
        self._config = head.head.config
        located = self._checkpoint.locations.items()
        self._locations = {x: at for x, at in located if not x.startswith(tuple(BORROWABLE))}
        if not all(at.arrange for at in self._locations.values()):
            raise JspecError(
                "This head is stored quantized, so it cannot be trained; load a plain one, with "
                "drafter_quantization if you wish."
            )
        self._learner: Learner | None = None
        self._installed: list[Any] = []  # the head's own arrays, as the last call left them
        self._capacity = LEAST_CAPACITY

    def train(self, texts: Sequence[Text], steps: int) -> tuple[Drafter, DrafterTraining]:
        """Return the drafter to use from now on."""
        setup = self._setup
        models = Models(setup.verifier, setup.chosen.drafter)
        model, _ = ModelDef.of(models)
        place = Place(model.mesh, models)
        with place.in_use():
            store, checks = self._record(models, texts, steps)
            token_ids = self._vocabulary(models, store)
            old, new = self._borrowed(model, models, store, token_ids)
            weights = self._weights(model, models)
        with place.outside():
            if weights is not None or self._learner is None:
                learned = as_learned(self._config, weights, old)
                self._learner = Learner(self._config, old, learned, RECIPE)
                # A step commits its counters to the device, and would then compile again.
                self._learner.state = jax.tree.map(_alone, jax.device_put(self._learner.state))
            saved, report = self._learn(self._learner, store, checks, (old, new), steps)
        drafter = models.drafter
        if report.kept:
            with place.in_use():
                tensors = {name: Given(x) for name, x in saved.items()}
                drafter = held(model, models)[1].updated(self._locations, tensors, place)
                _head(drafter).use_tokens(token_ids, place.like)
                drafter = with_copied_rows(
                    model, Models(models.verifier, drafter), self._checkpoint, place
                )
        self._installed = self._own_arrays(drafter)
        return drafter, report

    def _learn(
        self,
        learner: Learner,
        store: batches.InMemory,
        checks: batches.InMemory,
        borrowed: tuple[Borrowed, Borrowed],
        steps: int,
    ) -> tuple[dict[str, Any], DrafterTraining]:
        """The learner goes back to its old state unless the head is at least as good as it was."""
        old, new = borrowed
        rows = batches.pack(store.lengths, RECIPE.max_length)
        learner.borrow(old)
        with announcing_compilation("the head's training"):
            before = 1 + float(learner.accepted(checks, checks.lengths).mean())
            state = jax.tree.map(jnp.copy, learner.state)
            kept = False
            try:
                learner.borrow(new)
                first = learner.step
                for step in range(steps):
                    chosen = batches.rows_for_step(rows, step, RECIPE.batch_size, first)
                    examples = batches.load(store, chosen, len(chosen), RECIPE.max_length)
                    loss = learner.learn(examples, steps, first)
                after = 1 + float(learner.accepted(checks, checks.lengths).mean())
                kept = math.isfinite(loss) and after >= before
            finally:
                if not kept:
                    learner.state = state
        verdict = "the new head drafts" if kept else "the old head stays"
        logger.info("Held-out acceptance length: %.2f, then %.2f; %s.", before, after, verdict)
        return as_saved(self._config, learner.weights, new), DrafterTraining(before, after, kept)

    def _record(
        self, models: Models, texts: Sequence[Text], steps: int
    ) -> tuple[batches.InMemory, batches.InMemory]:
        """Read only as many texts as the steps can use, since their features are large."""
        training, held_out = _split(texts)
        longest = max(len(prompt) + len(answer) for prompt, answer in texts)
        self._capacity = max(self._capacity, 2 ** math.ceil(math.log2(longest)))
        most = steps * RECIPE.batch_size * RECIPE.max_length

        def read(texts: Sequence[Text], most: float) -> batches.InMemory:
            answers: list[batches.Answer] = []
            for text in texts:
                if sum(len(x.features) for x in answers) < most:
                    answers += recorded(models, *text, self._capacity, RECIPE.max_length)
            return batches.InMemory(answers)

        with announcing_compilation("the model's pass for the head's training"):
            return read(training, most), read(held_out, MOST_HELD_OUT * RECIPE.max_length)

    def _vocabulary(self, models: Models, store: batches.InMemory) -> Int[np.ndarray, " W"]:
        """A head that copies its rows from the model takes in the tokens that it could not draft.

        They replace the highest ids that these answers lack, which in BPE are the rarest.
        """
        ids = np.asarray(_head(models.drafter).token_ids[...])
        block = self._config.block
        if not self._checkpoint.copies_rows or (block and block.markov_rank):
            return ids
        seen, counts = np.unique(np.concatenate([x.answer for x in store]), return_counts=True)
        unused = np.setdiff1d(ids, seen)[::-1]
        lacking = seen[np.argsort(-counts, kind="stable")]
        lacking = lacking[~np.isin(lacking, ids)][: len(unused)]
        return np.union1d(np.setdiff1d(ids, unused[: len(lacking)]), lacking).astype(np.int32)

    def _borrowed(
        self, model: ModelDef, models: Models, store: batches.InMemory, token_ids: np.ndarray
    ) -> tuple[Borrowed, Borrowed]:
        """Return the frozen tables on one device, for the old draft vocabulary and the new."""
        verifier, drafter = held(model, models)
        dtype = learning_type(models.verifier.dtype)

        def table(owner: Held, locations: Any, *names: str) -> Any:
            found = [locations[f"{x}.weight"] for x in names if f"{x}.weight" in locations]
            return _alone(next(owner.read({"": found[:1]}))[1]) if found else None

        of_model = (verifier, self._setup.locations)
        of_head = (drafter, self._checkpoint.locations)
        embedding = table(*of_head, "embed_tokens")
        embedding = table(*of_model, "model.embed_tokens") if embedding is None else embedding
        scoring = table(*of_model, "lm_head", "model.embed_tokens")
        own_rows = table(*of_head, "lm_head")
        norm = RMSNorm(_alone(models.verifier.norm.scale[...]), models.verifier.norm.eps)

        def borrowed(ids: np.ndarray) -> Borrowed:
            with jax.set_mesh(None):
                teacher = Dense(scoring[ids].astype(dtype))
                rows = teacher if own_rows is None else Dense(own_rows.astype(dtype))
                sizes = feature_sizes(store.read(0, "features"), self._config)
                parts = (Dense(embedding), norm, rows, jnp.asarray(ids), sizes)
                softcap = models.verifier.config.softcap
                return Borrowed(*parts, None if own_rows is None else teacher, softcap)

        return borrowed(np.asarray(_head(models.drafter).token_ids[...])), borrowed(token_ids)

    def _weights(self, model: ModelDef, models: Models) -> Any:
        """Read the head's tensors, unless the learner holds them. New weights may replace MTP's."""
        own = self._own_arrays(models.drafter)
        if self._installed and all(x is y for x, y in zip(own, self._installed, strict=True)):
            return None
        _, drafter = held(model, models)
        weights = {}
        for name, at in self._locations.items():
            array = next(drafter.read({name: [at]}))[1]
            weights[name] = _alone((array if at.expert is None else array[at.expert]).astype("f4"))
        return weights

    def _own_arrays(self, drafter: Drafter) -> list[Any]:
        leaves = jax.tree.leaves(drafter)
        return [leaves[at.target[0]] for at in self._locations.values()]


def _head(drafter: Drafter) -> HeadDrafter:
    head = head_of(drafter)
    assert head is not None
    return head


def _alone(array: jax.Array) -> jax.Array:
    """A head learns on one device."""
    with jax.set_mesh(None):
        return jax.device_put(array, min(array.devices(), key=lambda device: device.id))


def _split(texts: Sequence[Text]) -> tuple[list[Text], list[Text]]:
    """Hold out whole prompts if there are several, since answers to one prompt are much alike."""
    several = len({tuple(prompt) for prompt, _ in texts}) >= HELD_OUT_EVERY
    keys = [tuple(prompt) if several else index for index, (prompt, _) in enumerate(texts)]
    held_out = set(list(dict.fromkeys(keys))[::HELD_OUT_EVERY])
    order = np.random.default_rng(0).permutation(len(texts))
    return (
        [texts[i] for i in order if keys[i] not in held_out],
        [texts[i] for i in order if keys[i] in held_out],
    )
