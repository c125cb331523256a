"""Packing stored answers into training batches."""

import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Int

from jspec.drafters.unrolled.steps import Examples

Row = list[int]  # the numbers of the answers that share a row


class Answer(NamedTuple):
    prompt: np.ndarray  # [P] ids
    answer: np.ndarray  # [N] ids
    features: np.ndarray  # [P + N - 1, F, H]; the last of the F is the final norm's input


def recorded_taps(taps: Sequence[int], depth: int) -> tuple[int, ...]:
    return tuple(taps) if taps[-1] == depth else (*taps, depth)


class Answers(Protocol):
    lengths: dict[int, int]  # positions that have features

    def read(self, number: int, field: str) -> np.ndarray:
        """Return one field of an `Answer`."""


class InMemory(list[Answer]):
    def __init__(self, answers: Iterable[Answer]):
        super().__init__(answers)
        self.lengths = {number: len(x.features) for number, x in enumerate(self)}

    def read(self, number: int, field: str) -> np.ndarray:
        return getattr(self[number], field)


def pack(lengths: Mapping[int, int], width: int) -> list[Row]:
    """Fill rows of `width` positions, always with the longest answer that still fits."""
    left = sorted((length, number) for number, length in lengths.items())
    rows = []
    while left:
        row = []
        room = width
        while fitting := bisect.bisect_left(left, (room + 1, 0)):
            length, number = left.pop(fitting - 1)
            row.append(number)
            room -= length
        rows.append(row)
    return rows


def rows_for_step(rows: Sequence[Row], step: int, count: int, seed: int) -> list[Row]:
    """Choose a step's rows from the step number alone, so a resumed run sees the same batches."""
    places = [divmod(step * count + i, len(rows)) for i in range(count)]
    orders = {
        epoch: np.random.default_rng([seed, epoch]).permutation(len(rows))
        for epoch in {epoch for epoch, _ in places}
    }
    return [rows[orders[epoch][place]] for epoch, place in places]


def load(store: Answers, rows: Sequence[Row], count: int, width: int) -> Examples:
    """Read `rows`, padded with empty ones to `count`."""
    sample = store.read(rows[0][0], "features")
    examples = Examples(
        np.zeros((count, width, *sample.shape[1:]), sample.dtype),
        np.zeros((count, width), np.int32),
        np.zeros((count, width), np.int32),
        np.zeros((count, width), bool),
    )
    for index, row in enumerate(rows):
        start = 0
        for segment, number in enumerate(row, 1):
            prompt = store.read(number, "prompt")
            answer = store.read(number, "answer")
            end = start + store.lengths[number]
            examples.features[index, start:end] = store.read(number, "features")
            examples.next_tokens[index, start:end] = np.concatenate([prompt[1:], answer])
            examples.segments[index, start:end] = segment
            examples.answering[index, end - len(answer) : end] = True
            start = end
    return examples


def in_order(store: Answers, rows: Sequence[Row], size: int, width: int) -> Iterator[Examples]:
    for start in range(0, len(rows), size):
        yield load(store, rows[start : start + size], size, width)


def draft_vocabulary(
    store: Answers, numbers: Iterable[int], size: int, vocab: int
) -> Int[np.ndarray, " W"]:
    """Return the ids, ascending, of the `size` tokens that appear in the most answers."""
    counts = np.zeros(vocab)
    for number in numbers:
        counts[np.union1d(store.read(number, "prompt"), store.read(number, "answer"))] += 1
    # BPE gives low ids to frequent tokens, so this prior favours low ids among rarely seen tokens.
    prior = 2.0 * size / (size + np.arange(vocab))
    return np.sort(np.argsort(-(counts + prior), kind="stable")[:size]).astype(np.int32)
