"""The settings of a training run."""

from dataclasses import dataclass

from jspec.errors import check_int, check_number

MIN_ANSWER_ROOM = 8


@dataclass(frozen=True)
class Recipe:
    """The options of `jspec train`, which describes them."""

    epochs: float = 4.0
    max_length: int = 256
    draft_vocab_size: int = 12288
    unroll_steps: int = 3
    batch_size: int = 8
    learning_rate: float = 0.012
    max_num_seqs: int = 64
    save_every: float = 120.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("draft_vocab_size", "batch_size", "max_num_seqs"):
            check_int(name, getattr(self, name), 1)
        for name in ("epochs", "learning_rate"):
            check_number(name, getattr(self, name), 0, above=True)
        check_int("max_length", self.max_length, 2 * MIN_ANSWER_ROOM)
        check_int("unroll_steps", self.unroll_steps, 1, MIN_ANSWER_ROOM)
        check_number("save_every", self.save_every, 0)
        check_int("seed", self.seed, 0, 2**32 - 1)
