"""The verifier's answers to the training prompts, kept on disk with their features."""

from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from jspec.checkpoints.writing import write_tensors
from jspec.decoding.batch import Batch
from jspec.decoding.keys import request_seed
from jspec.decoding.settings import Settings
from jspec.decoding.state import FAILED, Models, Plan
from jspec.drafters.base import Drafter, Verified
from jspec.drafters.tree import Shape
from jspec.errors import JspecError
from jspec.models import buffers
from jspec.models.decoder import Decoder
from jspec.text.prompts import Encoded
from jspec.training.folder import open_tensors
from pallas_kernels.backends import resolve

SHARD_BYTES = 64 * 2**20
ROUNDS_PER_CALL = 8


class Question(NamedTuple):
    number: int
    prompt: Encoded
    seed: int
    temperature: float


class Answer(NamedTuple):
    prompt: np.ndarray  # [P] ids
    answer: np.ndarray  # [N] ids
    features: np.ndarray  # [P + N - 1, F, H]; the last of the F is what the final norm reads


class Recorder(Drafter):
    """A drafter that only keeps its features, so training sees what drafting will see."""

    def __init__(self, verifier: Decoder, taps: Sequence[int]):
        final = verifier.config.num_layers
        super().__init__(verifier.config.vocab_size, taps if taps[-1] == final else (*taps, final))
        self.width = verifier.config.hidden_size

    def empty_state(self, rows: int, capacity: int) -> Array:
        return buffers.empty((rows, capacity, len(self.taps), self.width), jnp.bfloat16)

    def observe(self, state: Array, block: Verified) -> Array:
        features = jnp.stack(list(block.features), axis=2).astype(jnp.bfloat16)
        return buffers.write(state, buffers.span(block.start, features.shape[1]), features)


def answer(
    verifier: Decoder,
    taps: Sequence[int],
    questions: Sequence[Question],
    end_token_ids: frozenset[int],
    rows: int,
    capacity: int,
) -> Iterator[tuple[int, Answer]]:
    """Yield (question number, answer) as each ends. A slot that ends takes the next question."""
    models = Models(verifier, Recorder(verifier, taps))
    batch, plan = Batch(models, rows, capacity), Plan(Shape.chain(0), resolve("auto"))
    waiting = deque(questions)
    running: dict[int, Question] = {}
    while waiting or running:
        for slot in range(rows):
            if waiting and slot not in running:
                question = running[slot] = waiting.popleft()
                settings = Settings.of_row(
                    verifier.config.vocab_size,
                    seed=request_seed(question.seed),
                    limit=capacity,
                    end_token_ids=end_token_ids,
                    temperature=question.temperature,
                )
                batch.admit(slot, question.prompt.ids, settings, question.prompt.pictures)
        progress, _ = batch.advance(plan, ROUNDS_PER_CALL, running)
        for slot in [slot for slot in running if not progress[slot].active]:
            number, prompt, *_ = running.pop(slot)
            if progress[slot].status == FAILED:
                raise JspecError(f"The model gave NaN logits on prompt {number + 1}.")
            tokens = np.array(batch.state.tokens[slot])[: int(batch.state.length[slot])]
            features = jax.device_get(batch.state.drafter[slot]).view(jnp.bfloat16)
            parts = np.split(tokens, [len(prompt.ids)])
            yield number, Answer(parts[0], parts[1], features[: len(tokens) - 1])


class AnswerStore:
    """Answers in shards of bounded size. Memory holds only where each is, and its length."""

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

    def extend(self, answers: Iterator[tuple[int, Answer]], total: int) -> None:
        pending: dict[int, Answer] = {}
        done = len(self.lengths)
        for number, new in tqdm(answers, "Answering", total, initial=done, unit="prompt"):
            pending[number] = new
            if sum(kept.features.nbytes for kept in pending.values()) >= SHARD_BYTES:
                self._write(pending)
                pending.clear()
        if pending:
            self._write(pending)

    def _write(self, answers: dict[int, Answer]) -> None:
        path = self._folder / f"answers-{min(answers):07d}.safetensors"
        fields = ((n, *field) for n, kept in answers.items() for field in kept._asdict().items())
        write_tensors(path, {f"{number}.{name}": value for number, name, value in fields})
        self._index(path)
