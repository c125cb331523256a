"""Checking that a head's config matches its training, by trying fixes for common mistakes.

The model runs once on its own greedy answers, and every layer's hidden state is kept. Each variant
of the config is then loaded as an override, and drafts from every position of those answers in one
pass. Its score is the overlap of its distribution with the model's, which is the chance that a
sampled draft is accepted. On a few hundred tokens, counting matches would be too noisy to rank
variants that are nearly right.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jspec.checkpoints.drafter import DrafterCheckpoint
from jspec.checkpoints.heads.keys import FROM_ANCHOR
from jspec.checkpoints.heads.overrides import NORM_KEYS
from jspec.checkpoints.heads.taps import BLOCK_TAPS, TAPS, default_taps
from jspec.checkpoints.hub import read_json
from jspec.checkpoints.rope import DEFAULT_THETA, rope_settings
from jspec.decoding import programs
from jspec.decoding.state import Models
from jspec.drafters.copy_first import CopyFirstDrafter
from jspec.drafters.head import HeadDrafter
from jspec.drafters.unrolled import unroll
from jspec.drafters.unrolled.steps import Borrowed, Examples, ahead
from jspec.engine.collapse import LOW_ACCEPTANCE
from jspec.engine.compilation import announcing_compilation
from jspec.engine.drafter_choice import Chosen, describe
from jspec.engine.engine import Engine
from jspec.engine.outputs import Completion
from jspec.engine.params import SamplingParams
from jspec.errors import JspecError
from jspec.models.cache import Placement, consecutive_pages
from jspec.models.config import HeadConfig
from jspec.models.products import project
from jspec.tools.bench import BUILT_IN_PROMPTS, requests_for

PARAMS = SamplingParams(temperature=0, max_tokens=96)
DEPTH = 3
ROPE_BASES = (1e4, 1e5, 5e5, 1e6)
# A change is adopted if the overlap improves by both this fraction and this many standard errors.
LEAST_GAIN, LEAST_ERRORS = 0.005, 3.0

Overrides = dict[str, Any]


class Trial(NamedTuple):
    checkpoint: DrafterCheckpoint
    overlap: Float[np.ndarray, " N"]  # from each position, the mean over the draft's depths

    def beats(self, other: "Trial") -> bool:
        gains = self.overlap - other.overlap
        noise = gains.std() / len(gains) ** 0.5
        return bool(gains.mean() > max(LEAST_GAIN * other.overlap.mean(), LEAST_ERRORS * noise))


def answer(engine: Engine, checkpoint: DrafterCheckpoint | None = None) -> list[Completion]:
    """Answer the built-in prompts, drafting without n-gram lookup, or with `checkpoint` instead."""
    chosen = engine.setup.chosen
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", LOW_ACCEPTANCE)  # The diagnosis reports this in detail.
        if checkpoint is not None:
            warnings.simplefilter("ignore", UserWarning)  # The first load already showed these.
            drafter = checkpoint.load(engine.models.verifier)
            chosen = Chosen(drafter, describe(checkpoint, "with overrides"), checkpoint)
        elif isinstance(chosen.drafter, CopyFirstDrafter):
            chosen = chosen._replace(drafter=chosen.drafter.other)
        prompts = requests_for(engine, BUILT_IN_PROMPTS, PARAMS)
        ended = dict(engine.variant(chosen=chosen).complete(prompts))
    answers = [ended[index] for index in range(len(prompts))]
    if error := next((result.error for result in answers if result.error), None):
        raise JspecError(error)
    return answers


def _run(function: Callable[..., Array], models: Models, *arguments: Any) -> np.ndarray:
    with announcing_compilation("a trial of the head"):
        return np.asarray(programs.call(*programs.ModelDef.of(models), function, *arguments))


def _every_state(models: Models, ids: Int[Array, "B T"]) -> Float[Array, "B T L H"]:
    verifier, (rows, length) = models.verifier, ids.shape
    tables, pages = consecutive_pages(rows, length)
    at = Placement.chain(tables, jnp.zeros(rows, jnp.int32), length)
    taps = range(verifier.config.num_layers + 1)
    output = verifier(verifier.embed(ids), at, verifier.empty_cache(pages), taps)
    return jnp.stack(output.features, axis=2).astype(verifier.dtype)


def _examples(models: Models, answers: Sequence[Completion]) -> Examples:
    texts = [x.prompt_token_ids + x.token_ids for x in answers]
    width = max(map(len, texts))
    ids = np.array([text + [0] * (width - len(text)) for text in texts], np.int32)
    following = np.arange(1, width)
    inside = following < np.array([[len(text)] for text in texts])
    answering = inside & (following >= np.array([[len(x.prompt_token_ids)] for x in answers]))
    states = _run(_every_state, models, ids[:, :-1])
    return Examples(states, ids[:, 1:], inside.astype(np.int32), answering)


def _overlap(
    models: Models, examples: Examples, final: Float[Array, "B T H"]
) -> Float[Array, "B T"]:
    verifier, drafter = models
    assert isinstance(drafter, HeadDrafter)
    if drafter.rotation is not None:
        plain: Any = project(jnp.asarray(examples.features), drafter.rotation)
        examples = examples._replace(features=plain)
    borrowed = Borrowed.of(drafter, verifier.norm)
    target = jax.nn.softmax(verifier.logits(final))[..., borrowed.token_ids]
    total = jnp.zeros(examples.segments.shape)
    for depth, step in enumerate(unroll.unroll(drafter.head, borrowed, examples, DEPTH)):
        draft = jax.nn.softmax(step.logits(drafter.head, borrowed))
        total += step.valid * jnp.minimum(draft, ahead(target, depth + 1)).sum(-1)
    return total / DEPTH


def _suspects(engine: Engine, config: HeadConfig) -> Iterator[list[Overrides]]:
    """Yield groups of changes, each about one setting."""
    depth = engine.setup.checkpoint.config.num_layers
    if not config.reads_final_state:
        taps = [[tap + shift for tap in config.taps] for shift in (-1, 1)]
        taps += [list(default_taps(depth))] * (len(config.taps) == 3)
        key = BLOCK_TAPS if config.block else TAPS
        yield [{key: ids} for ids in taps if min(ids) >= 0 and max(ids) <= depth]
    if config.block:
        yield [{FROM_ANCHOR: not config.block.from_anchor}]
    if config.method == "eagle3":
        # Together, because one flag can partly make up for the other.
        yield [dict(zip(NORM_KEYS, x, strict=True)) for x in product([False, True], repeat=2)]
    raw = read_json(engine.setup.checkpoint.source.config_file)
    scaling = rope_settings(raw.get("text_config") or raw)
    theta = scaling.pop("rope_theta", DEFAULT_THETA)
    bases: list[Overrides] = [{"rope_theta": base} for base in ROPE_BASES]
    yield [*bases, {"rope_scaling": None}, {"rope_theta": theta, "rope_scaling": scaling or None}]


class Search:
    """Changes one setting at a time, for as long as that helps."""

    def __init__(
        self, engine: Engine, answers: Sequence[Completion], report: Callable[[Trial], None]
    ):
        assert engine.setup.chosen.checkpoint is not None
        self._engine, self._start, self._report = engine, engine.setup.chosen.checkpoint, report
        self._examples = _examples(engine.models, answers)
        self._tried: dict[object, Trial] = {}

    def best(self) -> DrafterCheckpoint:
        """Return the head with the overrides that suit it best, which may be those it came with."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # shown at first load
            first = best = self._try(self._start.overrides)
            while (better := self._sweep(best)) is not best:
                best = better
            return self._start if best is first else self._pruned(best.checkpoint)

    def _sweep(self, best: Trial) -> Trial:
        assert isinstance(best.checkpoint.config, HeadConfig)
        for group in _suspects(self._engine, best.checkpoint.config):
            trials = []
            for change in group:
                with suppress(JspecError):  # The model's RoPE may not fit the head's size.
                    trials.append(self._try(best.checkpoint.overrides | change))
            leader = max([best, *trials], key=lambda trial: trial.overlap.mean())
            best = leader if leader.beats(best) else best
        return best

    def _open(self, overrides: Overrides) -> DrafterCheckpoint:
        start, verifier = self._start, self._engine.setup.checkpoint.config
        return DrafterCheckpoint(start.source, verifier, start.quantization, overrides)

    def _try(self, overrides: Overrides) -> Trial:
        checkpoint, verifier = self._open(overrides), self._engine.models.verifier
        if checkpoint.config not in self._tried:
            drafter = checkpoint.load(verifier)
            states = self._examples.features
            examples = self._examples._replace(features=states[:, :, list(drafter.taps)])
            overlap = _run(_overlap, Models(verifier, drafter), examples, states[:, :, -1])
            drafting = examples.answering[:, 1:]
            self._tried[checkpoint.config] = Trial(checkpoint, overlap[:, :-1][drafting])
            self._report(self._tried[checkpoint.config])
        return self._tried[checkpoint.config]

    def _pruned(self, checkpoint: DrafterCheckpoint) -> DrafterCheckpoint:
        """Leave out each override that only repeats the config."""
        for key in list(checkpoint.overrides):
            other = self._open({k: x for k, x in checkpoint.overrides.items() if k != key})
            checkpoint = other if other.config == checkpoint.config else checkpoint
        return checkpoint
