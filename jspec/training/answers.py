"""The verifier's answers to the training prompts, kept on disk with their features."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from jspec.api.llm_engine import LLMEngine
from jspec.api.params import SamplingParams
from jspec.checkpoints.writing import open_tensors, write_tensors
from jspec.decoding.state import Models, Plan
from jspec.distillation.batches import Answer, recorded_taps
from jspec.drafters.base import Drafter, Verified
from jspec.drafters.tree import Shape
from jspec.errors import JspecError
from jspec.families.checkpoint import Checkpoint
from jspec.layers.decoder import Decoder
from jspec.loading.drafter_choice import Chosen
from jspec.loading.limits import choose_limits
from jspec.loading.setup import Setup
from jspec.ops import buffers
from jspec.ops.attention import PAGE_SIZE, write_entries
from jspec.stores.pages import KVCache
from jspec.text.prompts import Encoded, PromptReader

SHARD_BYTES = 64 * 2**20


class Question(NamedTuple):
    number: int
    prompt: Encoded
    seed: int
    temperature: float


class Recorder(Drafter):
    """A drafter that only records its input features, so training sees the same as drafting."""

    def __init__(self, verifier: Decoder, taps: Sequence[int]):
        config = verifier.config
        super().__init__(config.vocab_size, recorded_taps(taps, config.num_layers))
        self.width = verifier.config.hidden_size

    def empty_state(self, rows: int, pages: int) -> KVCache:
        shape = (pages, PAGE_SIZE, len(self.taps), self.width)
        return KVCache(jnp.zeros(shape, buffers.stored_type(jnp.bfloat16)), layers=1)

    def observe(self, state: KVCache, block: Verified) -> KVCache:
        features = jnp.stack(list(block.features), axis=2).astype(jnp.bfloat16)
        indices = buffers.span(block.start, features.shape[1])
        pages = write_entries(state.pages, 1, 0, block.page_tables, indices, features)
        return replace(state, pages=pages)


def recording_engine(
    checkpoint: Checkpoint,
    reader: PromptReader,
    verifier: Decoder,
    sampling: str,
    taps: Sequence[int],
    max_num_seqs: int,
    max_length: int,
) -> LLMEngine:
    """Return an engine that decodes without drafts, and keeps the features at `taps`."""
    recorder = Recorder(verifier, taps)
    plans = [Plan(Shape.chain(0), sampling)]
    limits = choose_limits(Models(verifier, recorder), max_num_seqs, max_length, None)
    limits = replace(limits, first_pages=limits.pages)
    # Prefix caching is off: with it, rounding would depend on where an interrupted run had stopped.
    parts = (checkpoint, reader, verifier, Chosen(recorder, "recorder"), plans, limits)
    return LLMEngine(Setup(*parts, prefix_caching=False, locations={}))


def answer(engine: LLMEngine, questions: Sequence[Question]) -> Iterator[tuple[int, Answer]]:
    """Yield (question number, answer) as each ends."""
    jobs = []
    answers = dict[int, list[int]]()
    for question in questions:
        params = SamplingParams(
            temperature=question.temperature, seed=question.seed, max_tokens=None
        )
        jobs.append(engine.job(engine.requests.build(question.prompt, params), streaming=False))
        jobs[-1].keeps_drafter_entries = True
    with closing(engine.run(jobs)) as chunks:
        for index, chunk in chunks:
            job = jobs[index]
            number, prompt, *_ = questions[index]
            if chunk.error:
                raise JspecError(f"Prompt {number + 1}: {chunk.error}")
            answers.setdefault(index, []).extend(chunk.token_ids)
            if chunk.finish_reason:
                features = job.drafter_entries
                job.drafter_entries = None
                assert features is not None
                asked, new = (np.array(x, np.int32) for x in (prompt.ids, answers.pop(index)))
                yield number, Answer(asked, new, features.view(jnp.bfloat16))


class AnswerStore:
    """Answers in shard files of bounded size. Only each one's path and length stay in memory."""

    def __init__(self, folder: Path):
        self._folder = folder
        self._paths: dict[int, Path] = {}
        self.lengths: dict[int, int] = {}  # positions that have features
        for path in sorted(folder.glob("answers-*.safetensors")):
            self._index(path)

    def _index(self, path: Path) -> None:
        with open_tensors(path) as file:
            for number in {int(name.partition(".")[0]) for name in file.keys()}:
                self._paths[number] = path
                self.lengths[number] = file.get_slice(f"{number}.features").get_shape()[0]

    def read(self, number: int, field: str) -> np.ndarray:
        """Return one field of an `Answer`."""
        with open_tensors(self._paths[number]) as file:
            return file.get_tensor(f"{number}.{field}")

    def extend(
        self, answers: Iterator[tuple[int, Answer]], total: int, saved: Callable[[], None]
    ) -> None:
        """`saved` is called after each shard."""
        pending: dict[int, Answer] = {}
        done = len(self.lengths)
        for number, new in tqdm(answers, "Answering", total, initial=done, unit="prompt"):
            pending[number] = new
            if sum(kept.features.nbytes for kept in pending.values()) >= SHARD_BYTES:
                self._write(pending)
                pending.clear()
                saved()
        if pending:
            self._write(pending)
            saved()

    def _write(self, answers: dict[int, Answer]) -> None:
        path = self._folder / f"answers-{min(answers):07d}.safetensors"
        fields = ((n, *field) for n, kept in answers.items() for field in kept._asdict().items())
        write_tensors(path, {f"{number}.{name}": value for number, name, value in fields})
        self._index(path)
