"""The settings of a training run."""

from dataclasses import dataclass

from jspec.errors import JspecError, check_choice, check_int, check_number

MIN_ANSWER_ROOM = 8
DRAFT_VOCAB_SIZE = 12288
EAGLE_STEPS = 3
BLOCK_SIZE = 7
EPOCHS = 4.0
MOST_TIMED_EPOCHS = 8.0  # A run with minutes to spare ends sooner.
MINUTES = 30.0
LEARNING_RATE = 0.012
FITTING_HEAD_RATE = 0.004
LOSSES = ("cross-entropy", "acceptance", "hybrid")


@dataclass(frozen=True)
class Recipe:
    """The options of `jspec train`. See its `--help` for their meanings."""

    method: str = "eagle3"
    loss: str = "cross-entropy"
    epochs: float | None = None
    minutes: float | None = None
    max_length: int = 256
    draft_vocab_size: int | None = None
    unroll_steps: int | None = None
    batch_size: int = 8
    learning_rate: float | None = None
    max_num_seqs: int = 64
    save_every: float = 120.0
    seed: int = 0
    warmup_steps: int = 30

    def __post_init__(self) -> None:
        check_choice("method", self.method, ("eagle3", "eagle1", "dspark"))
        check_choice("loss", self.loss, LOSSES)
        if self.draft_vocab_size is not None:
            check_int("draft_vocab_size", self.draft_vocab_size, 1)
            if self.method == "eagle1":
                raise JspecError(
                    "An EAGLE-1 head drafts every token; leave out --draft-vocab-size."
                )
        for name in ("batch_size", "max_num_seqs"):
            check_int(name, getattr(self, name), 1)
        for name in ("epochs", "minutes", "learning_rate"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 0, above=True)
        check_int("max_length", self.max_length, 2 * MIN_ANSWER_ROOM)
        check_int("unroll_steps", self.steps, 1, MIN_ANSWER_ROOM)
        check_number("save_every", self.save_every, 0)
        check_int("seed", self.seed, 0, 2**32 - 1)

    @property
    def steps(self) -> int:
        """The depth of draft that the loss covers, which for DSpark is the size of its block."""
        usual = BLOCK_SIZE if self.method == "dspark" else EAGLE_STEPS
        return usual if self.unroll_steps is None else self.unroll_steps

    @property
    def most_epochs(self) -> float:
        return self.epochs or (EPOCHS if self.minutes is None else MOST_TIMED_EPOCHS)

    def draft_tokens(self, vocab: int) -> int:
        """Return how many of a model's tokens the head can propose."""
        wanted = vocab if self.method == "eagle1" else self.draft_vocab_size or DRAFT_VOCAB_SIZE
        return min(wanted, vocab)
