"""Scoring variants of a head's config on some text, and searching for the best.

The model runs once, and every layer's hidden state is kept. Each variant is then loaded as an
override, and drafts from every position of the answers in one pass. Its score is the overlap of its
distribution with the model's, which is the chance that a sampled draft is accepted. On a few
hundred tokens, counting matches would be too noisy to rank variants that are nearly right.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jspec.checkpoints.hub import read_json
from jspec.decoding import programs
from jspec.decoding.state import Models
from jspec.decoding.visual import Images, Picture, Visual, before_deepstack, plain_text
from jspec.drafters.assistant import AssistantDrafter
from jspec.drafters.base import Drafter
from jspec.drafters.config import HeadConfig
from jspec.drafters.formats.checkpoint import DrafterCheckpoint
from jspec.drafters.formats.overrides import BEFORE_DEEPSTACK, Overrides, Readings
from jspec.drafters.formats.remembered import Remembered
from jspec.drafters.head import HeadDrafter
from jspec.drafters.unrolled.steps import Borrowed, Examples, ahead
from jspec.drafters.unrolled.unroll import unroll
from jspec.errors import JspecError
from jspec.layers.decoder import Decoder, DecoderOutput
from jspec.loading.compilation import announce, announcing_compilation
from jspec.loading.limits import unless_out_of_memory
from jspec.loading.trial_pictures import pictured_questions
from jspec.ops.attention import consecutive_pages
from jspec.ops.meshes import broadcast
from jspec.ops.products import project
from jspec.stores.base import Placement
from jspec.text.conversations import user_turn
from jspec.text.prompt_files import FilePrompt
from jspec.text.prompts import PromptReader

FLOOR = 0.15  # of a first draft's acceptance. The bundled heads keep 0.4 or more.
DEPTH = 3
# A change is adopted if the overlap improves by both this fraction and this many standard errors.
LEAST_GAIN = 0.005
LEAST_ERRORS = 3.0


class Text(NamedTuple):
    prompt: list[int]
    answer: list[int]
    pictures: Sequence[Picture] = ()


class Trial(NamedTuple):
    checkpoint: DrafterCheckpoint
    overlap: Float[np.ndarray, " N"]  # from each position, the mean over the draft's depths
    first_acceptance: float  # how often the first greedy draft is the model's greedy token

    def beats(self, other: "Trial") -> bool:
        gains = self.overlap - other.overlap
        noise = gains.std() / len(gains) ** 0.5
        return bool(gains.mean() > max(LEAST_GAIN * other.overlap.mean(), LEAST_ERRORS * noise))


class Search:
    """Changes one setting at a time, for as long as that helps."""

    def __init__(
        self,
        verifier: Decoder,
        start: DrafterCheckpoint,
        texts: Sequence[Text],
        suspects: Callable[[HeadConfig], Iterable[Readings]],
        report: Callable[[Trial], None] = lambda _: None,
    ):
        self._verifier = verifier
        self._start = start
        self._suspects = suspects
        self._report = report
        self._ids, self._visual, self._examples = _examples(verifier, texts)
        self._tried: dict[object, Trial] = {}

    def best(self) -> Trial:
        """Return the trial of the best overrides. Its checkpoint is `start` if no change helps."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # A load shows these.
            first = best = self._try({})
            while (better := self._sweep(best)) is not best:
                best = better
            found = self._start if best is first else self._pruned(best.checkpoint)
        return best._replace(checkpoint=found)

    def _sweep(self, best: Trial) -> Trial:
        assert isinstance(best.checkpoint.config, HeadConfig)
        for group in self._suspects(best.checkpoint.config):
            trials = []
            for change in group:
                with suppress(JspecError):  # The model's RoPE may not fit the head's size.
                    trials.append(self._try(best.checkpoint.overrides | change))
            leader = max([best, *trials], key=lambda trial: trial.overlap.mean())
            best = leader if leader.beats(best) else best
        return best

    def _try(self, changes: Overrides) -> Trial:
        checkpoint = self._start.with_overrides(self._start.overrides | changes)
        if checkpoint.config not in self._tried:
            self._tried[checkpoint.config] = self._score(checkpoint)
            self._report(self._tried[checkpoint.config])
        return self._tried[checkpoint.config]

    def _score(self, checkpoint: DrafterCheckpoint) -> Trial:
        drafter = checkpoint.load(self._verifier)
        models = Models(self._verifier, drafter)
        examples = self._examples
        if isinstance(drafter, AssistantDrafter):
            scores = _run(_assistant_scores, models, self._ids, examples.segments)
        else:
            assert isinstance(drafter, HeadDrafter)
            chosen = examples._replace(features=self._features(drafter))
            # The features are chosen already, so heads that differ only so can share a program.
            drafter.taps = (0,) * len(drafter.taps)
            same = {"taps": drafter.taps, "taps_before_deepstack": False}
            drafter.head.config = replace(drafter.head.config, **same)
            scores = _run(_scores, models, chosen, examples.features[:, :, -1])
        drafting = examples.answering[:, 1:]
        overlap, matches = (broadcast(x[:, :-1][drafting], self._verifier.mesh) for x in scores)
        return Trial(checkpoint, overlap, float(matches.mean()))

    def _features(self, drafter: HeadDrafter) -> Float[np.ndarray, "B T F H"]:
        features: Any = [self._examples.features[:, :, tap] for tap in drafter.taps]
        if drafter.taps_before_deepstack and self._visual is not None:
            _, *sides = self._verifier.split(jnp.asarray(self._visual.embeddings))
            features = before_deepstack(features, drafter.taps, sides)
        return np.stack(features, axis=2).astype(self._examples.features.dtype)

    def _pruned(self, checkpoint: DrafterCheckpoint) -> DrafterCheckpoint:
        """Leave out each added override that only repeats the config."""
        for key in [key for key in checkpoint.overrides if key not in self._start.overrides]:
            rest = {name: x for name, x in checkpoint.overrides.items() if name != key}
            other = checkpoint.with_overrides(rest)
            checkpoint = other if other.config == checkpoint.config else checkpoint
        return checkpoint


def _run(function: Callable[..., Any], models: Models, *arguments: Any) -> Any:
    with announcing_compilation("a trial of the head"):
        return jax.device_get(programs.call(*programs.ModelDef.of(models), function, *arguments))


def _whole_pass(
    verifier: Decoder, ids: Int[Array, "B T"], taps: Sequence[int], visual: Visual | None = None
) -> tuple[DecoderOutput, Placement]:
    rows, length = ids.shape
    tables, pages = consecutive_pages(rows, length)
    at = Placement.chain(tables, jnp.zeros(rows, jnp.int32), length)
    embeddings = verifier.embed(ids)
    if visual is not None:
        embeddings = visual.over(embeddings)
        at = at._replace(positions=jnp.asarray(visual.positions[:, :-1]))
    return verifier(embeddings, at, verifier.empty_cache(pages), taps), at


def every_state(
    models: Models, ids: Int[Array, "B T"], visual: Visual | None = None
) -> Float[Array, "B T L H"]:
    verifier = models.verifier
    output, _ = _whole_pass(verifier, ids, range(verifier.config.num_layers + 1), visual)
    wide = verifier.dtype == jnp.float32  # float16 might not hold a residual stream.
    return jnp.stack(output.features, axis=2).astype(jnp.float32 if wide else jnp.bfloat16)


def _examples(
    verifier: Decoder, texts: Sequence[Text]
) -> tuple[Int[np.ndarray, "B T+1"], Visual | None, Examples]:
    rows = [text.prompt + text.answer for text in texts]
    width = max(map(len, rows))
    ids = np.array([row + [0] * (width - len(row)) for row in rows], np.int32)
    following = np.arange(1, width)
    inside = following < np.array([[len(row)] for row in rows])
    answering = inside & (following >= np.array([[len(text.prompt)] for text in texts]))
    visual = _visual(verifier, texts, width - 1)
    models = Models(verifier, Drafter(verifier.config.vocab_size))
    states = _run(every_state, models, ids[:, :-1], visual)
    return ids, visual, Examples(states, ids[:, 1:], inside.astype(np.int32), answering)


def _visual(verifier: Decoder, texts: Sequence[Text], length: int) -> Visual | None:
    if verifier.vision is None or not any(text.pictures for text in texts):
        return None
    visual = plain_text(np.zeros(len(texts), int), length, verifier.image_width)
    for index, (_, _, pictures) in enumerate(texts):
        images = Images(pictures, {x: verifier.encode_image(x.tile()) for x in pictures})
        images.fill(Visual(*(x[index] for x in visual)), 0)
    return visual


def _assistant_scores(
    models: Models, ids: Int[Array, "B T+1"], inside: Int[Array, "B T"]
) -> tuple[Float[Array, "B T"], Bool[Array, "B T"]]:
    """Like `_scores`, for first drafts. Positions go in turn, since Gemma's logits are large."""
    verifier, drafter = models
    assert isinstance(drafter, AssistantDrafter)
    output, at = _whole_pass(verifier, ids[:, :-1], ())
    drafted, _ = drafter.run(output.cache, drafter.entered(output.hidden), ids[:, 1:], at)

    def of_position(states: tuple[Array, Array]) -> tuple[Array, Array]:
        own, target = drafter.logits(states[0]), verifier.logits(states[1])
        overlap = jnp.minimum(jax.nn.softmax(own), jax.nn.softmax(target)).sum(-1)
        return overlap, own.argmax(-1) == target.argmax(-1)

    by_position = (drafted.swapaxes(0, 1), ahead(output.hidden, 1).swapaxes(0, 1))
    overlap, matches = jax.lax.map(of_position, by_position)
    return overlap.T * ahead(inside, 1), matches.T


def _scores(
    models: Models, examples: Examples, final: Float[Array, "B T H"]
) -> tuple[Float[Array, "B T"], Bool[Array, "B T"]]:
    """Return the overlap from each position, and whether its first greedy draft is accepted."""
    verifier, drafter = models
    assert isinstance(drafter, HeadDrafter)
    if drafter.rotation is not None:
        plain: Any = project(jnp.asarray(examples.features), drafter.rotation)
        examples = examples._replace(features=plain)
    borrowed = Borrowed.of(drafter, verifier.norm)
    logits = verifier.logits(final)
    target = jax.nn.softmax(logits)[..., borrowed.token_ids]
    steps = list(unroll(drafter.head, borrowed, examples, DEPTH))
    drafts = [jax.nn.softmax(step.logits(drafter.head, borrowed)) for step in steps]
    total = jnp.zeros(examples.segments.shape)
    for depth, (step, draft) in enumerate(zip(steps, drafts, strict=True)):
        total += step.valid * jnp.minimum(draft, ahead(target, depth + 1)).sum(-1)
    return total / DEPTH, borrowed.token_ids[drafts[0].argmax(-1)] == ahead(logits.argmax(-1), 1)


ANSWERS = Path(__file__).with_name("trial_answers.json")  # by their questions; model-written
LONGEST = 192  # tokens of a question and its answer
UNKNOWN = -1


def best_reading(
    head: DrafterCheckpoint, verifier: Decoder, reader: PromptReader
) -> tuple[DrafterCheckpoint, str]:
    """Return the head as it is best read, and what the load message should add."""
    remembered = Remembered(head, verifier.digest())
    # Hosts have caches of their own, and all follow the first one's.
    known = remembered.read()
    index = UNKNOWN if known is None else remembered.choices.index(known)
    index = int(broadcast(np.array(index, np.int32), verifier.mesh))
    settings = ", ".join(head.open_settings)
    if index != UNKNOWN:
        reading = remembered.choices[index]
    elif (measured := unless_out_of_memory(lambda: _measure(head, verifier, reader))) is None:
        warnings.warn(
            f"There is too little memory, or too little text that the tokenizer can encode, to "
            f"measure the head's {settings}; using the defaults.",
            stacklevel=1,
        )
        return head, ""
    else:
        reading = measured
        remembered.write(reading)
    outcome = "chosen" if reading else "left as read"
    when = "now" if index == UNKNOWN else "at an earlier load"
    return head.with_reading(reading), f" ({settings} {outcome} by measuring {when})"


def _measure(head: DrafterCheckpoint, verifier: Decoder, reader: PromptReader) -> Overrides | None:
    """Return the overrides to add, or `None` if the tokenizer leaves too little text."""
    if not (texts := _texts(reader, verifier)):
        return None
    if BEFORE_DEEPSTACK in head.open_settings:
        with suppress(JspecError):  # The model may lack a template or its image settings.
            texts += _pictured_texts(reader)
    announce("Trying the readings of the head's config; this happens once for each model.")
    best = Search(verifier, head, texts, lambda _: head.readings).best()
    # A head that predicts nothing overlaps most where its distribution is flattest.
    if best.first_acceptance < FLOOR:
        return {}
    return {key: x for key, x in best.checkpoint.overrides.items() if key not in head.overrides}


def questions(reader: PromptReader, verifier: Decoder) -> list[Text]:
    """Return the built-in questions with their answers, in ids that the model has."""
    texts = []
    for question, answer in read_json(ANSWERS).items():
        try:
            prompt = reader.from_file(FilePrompt(ANSWERS.name, user_turn(question))).ids
        except JspecError:  # A request may bring a template that works.
            prompt = reader.tokenizer.encode(question)
        both = (prompt, reader.tokenizer.encode(answer, special_tokens=False))
        asked, said = ([x for x in ids if x < verifier.config.vocab_size] for ids in both)
        texts.append(Text(asked, said))
    return texts


def _pictured_texts(reader: PromptReader) -> list[Text]:
    encoded = ((reader.chat(asked), answer) for asked, answer in pictured_questions())
    encode = reader.tokenizer.encode
    return [Text(x.ids, encode(answer, special_tokens=False), x.pictures) for x, answer in encoded]


def _texts(reader: PromptReader, verifier: Decoder) -> list[Text]:
    longest = min(LONGEST, verifier.config.max_positions)
    texts = []
    for whole, answer, _ in questions(reader, verifier):
        prompt = whole[-(longest // 2) :]
        texts.append(Text(prompt, answer[: longest - len(prompt)]))
    return [text for text in texts if len(text.answer) > DEPTH]
