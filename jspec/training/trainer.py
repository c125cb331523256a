"""A training run from start to end: answer the prompts, distil, validate, save."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from jspec.checkpoints.hub import locate, read_json
from jspec.checkpoints.weight_files import WEIGHTS_FILE
from jspec.checkpoints.writing import write_json, write_tensors
from jspec.drafters.formats import new
from jspec.drafters.formats.config import head_config
from jspec.drafters.unrolled import unroll
from jspec.drafters.unrolled.steps import Borrowed, Examples
from jspec.errors import JspecError, check_int
from jspec.families.checkpoint import Checkpoint
from jspec.layers.decoder import digest, with_kernels
from jspec.loading.compilation import announcing_compilation
from jspec.loading.device import for_this_device, warn_of_unused_accelerator
from jspec.loading.drafter_choice import bundled_head_for
from jspec.loading.kernel_choice import choose_kernels, start_kernels
from jspec.ops.matrices import Dense
from jspec.text.prompt_files import FilePrompt
from jspec.text.prompts import PromptReader
from jspec.text.templates import NO_OPTIONS, ChatOptions
from jspec.training import batches, block_start, folder
from jspec.training import prompts as training_prompts
from jspec.training.answers import AnswerStore, Question, answer, recording_engine
from jspec.training.learner import Learner
from jspec.training.recipe import Recipe
from jspec.training.weights import as_saved, new_weights, read_weights

logger = logging.getLogger("jspec.training")

ANSWER_TEMPERATURE = 0.8  # for every other prompt; the rest are answered greedily
BIGRAM_TOKENS = 2_000_000  # at most, to which a DSpark head's Markov head is first fitted
VALIDATION_PROMPTS = 100
VALIDATION_DRAFTS = 4
LEAST_USEFUL_LENGTH = 1.3  # On a CPU, a round of 3 or 4 drafts takes about this many plain steps.

_accepted_drafts = jax.jit(unroll.accepted_drafts, static_argnames="steps")


def train(
    model: str,
    prompts: Sequence[FilePrompt],
    out: Path,
    recipe: Recipe,
    dtype: str = "auto",
    init: str | Path | None = None,
    revision: str | None = None,
    chat: ChatOptions = NO_OPTIONS,
    kernels: str = "auto",
    image_options: Mapping[str, Any] | None = None,
) -> float:
    """Train a head into `out`, or resume the run there. Return its validation acceptance length."""
    checkpoint = Checkpoint.open(model, dtype, revision=revision)
    vocab = checkpoint.config.vocab_size
    warn_of_unused_accelerator()
    checkpoint, kernels = for_this_device(checkpoint, dtype, kernels)
    start_kernels(kernels)
    check_int("max_length", recipe.max_length, 1, checkpoint.config.max_positions)
    reader = PromptReader(checkpoint, image_options)
    kept, encoded = training_prompts.encode(reader, prompts, chat, recipe.max_length)
    held_out = range(0, len(encoded), max(10, len(encoded) // VALIDATION_PROMPTS))
    draft_vocab = recipe.draft_tokens(vocab)
    init = bundled_head_for(checkpoint.config) if init == "bundled" else init
    start = None if init is None else locate(init, "head")
    verifier = checkpoint.load()
    classes = read_json(checkpoint.source.config_file).get("architectures") or []
    saved_config = (
        new.eagle1_config(verifier)
        if recipe.method == "eagle1"
        else new.speculators_config(
            recipe.method, verifier, model, classes, draft_vocab, recipe.max_length, recipe.steps
        )
    )
    config, _ = head_config(saved_config, new.LAYOUTS[recipe.method], checkpoint.config)
    first_weights = (
        new_weights(config, verifier, recipe.seed)
        if start is None
        else read_weights(config, start, verifier)
    )
    identity = {
        "init_digest": start and digest(first_weights.values()),
        "method": recipe.method,
        "model_digest": checkpoint.weights_digest(),
        "prompts_digest": training_prompts.digest(encoded),
        "max_length": recipe.max_length,
        "draft_vocab_size": draft_vocab,
        "batch_size": recipe.batch_size,
        "seed": recipe.seed,
    } | ({"block_size": recipe.steps} if config.block else {})
    with folder.claim(out, identity, partial(training_prompts.were_answered, reader, kept)) as work:
        store = AnswerStore(work)
        questions = [
            Question(
                number,
                prompt,
                seed=recipe.seed << 32 | number,
                temperature=0.0 if number in held_out else number % 2 * ANSWER_TEMPERATURE,
            )
            for number, prompt in enumerate(encoded)
            if number not in store.lengths
        ]
        if questions:
            slots = min(recipe.max_num_seqs, len(encoded))
            sizes = (slots, recipe.max_length)
            sampling, chosen_kernels = choose_kernels(kernels)
            verifier = with_kernels(verifier, chosen_kernels)
            engine = recording_engine(checkpoint, reader, verifier, sampling, config.taps, *sizes)
            store.extend(answer(engine, questions), len(encoded))
            del engine  # Free its KV cache.

        training = {n: length for n, length in store.lengths.items() if n not in held_out}
        token_ids = batches.draft_vocabulary(store, training, draft_vocab, vocab)
        ids = jnp.asarray(token_ids)
        # The head learns in this type. Most gradients are too small for float16.
        learning = jnp.float32 if verifier.dtype == jnp.float16 else verifier.dtype
        lm_head = Dense(verifier.lm_head.rows(ids).astype(learning))
        features = store.read(min(training), "features")[:, : len(config.taps)].astype(np.float32)
        usual = jnp.asarray(np.median(np.sqrt(np.mean(features**2, axis=2)), axis=0))
        borrowed = Borrowed(verifier.embedding, verifier.norm, lm_head, ids, usual)
        del verifier
        rows = batches.pack(training, recipe.max_length)
        validation = batches.pack({n: store.lengths[n] for n in held_out}, recipe.max_length)
        steps = math.ceil(recipe.epochs * len(rows) / recipe.batch_size)
        resuming = (state_file := work / folder.STATE).exists()
        if config.block and not resuming:
            logger.info("Fitting the Markov head to the answers.")
            sample = rows[:: math.ceil(len(rows) * recipe.max_length / BIGRAM_TOKENS)]
            first_weights = block_start.started(
                first_weights, borrowed, _in_batches(store, sample, recipe)
            )
        learner = Learner(config, borrowed, first_weights, recipe, steps)
        if resuming:
            learner.restore(state_file)
            logger.info("Resuming at step %d of %d.", learner.step, steps)
        logger.info(
            "Training on %d tokens from %d prompts; %d more are held out.",
            *(sum(training.values()), len(training), len(held_out)),
        )

        def publish() -> float:
            weights = as_saved(config, learner.weights, borrowed)
            tensors = new.head_tensors(weights, token_ids, vocab, recipe.method)
            write_tensors(out / WEIGHTS_FILE, tensors)
            write_json(out / "config.json", saved_config)
            return _validate(learner, borrowed, store, validation, recipe)

        saved_at = time.monotonic()
        todo = range(learner.step, steps)
        for step in (bar := tqdm(todo, "Training", steps, initial=learner.step, unit="step")):
            chosen = batches.rows_for_step(rows, step, recipe.batch_size, recipe.seed)
            with announcing_compilation("the training step"):
                loss = learner.learn(batches.load(store, chosen, len(chosen), recipe.max_length))
            if not math.isfinite(loss):
                raise JspecError(f"The loss is {loss} at step {step}; lower --learning-rate.")
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            if learner.step == steps:
                learner.save(state_file)
            elif time.monotonic() - saved_at >= recipe.save_every:
                learner.save(state_file)
                publish()
                saved_at = time.monotonic()
        if (length := publish()) < LEAST_USEFUL_LENGTH:
            logger.warning(
                "With an acceptance length of %.2f, this head will only slow decoding; it needs "
                "about %.1f to pay for its drafts. It had %d step(s) on %d prompt(s). Give more "
                "--prompts (a few thousand or more) with a new --out, or raise --epochs to go on.",
                *(length, LEAST_USEFUL_LENGTH, steps, len(training)),
            )
        return length


def _in_batches(
    store: AnswerStore, rows: Sequence[batches.Row], recipe: Recipe
) -> Iterator[Examples]:
    for start in range(0, len(rows), size := recipe.batch_size):
        yield batches.load(store, rows[start : start + size], size, recipe.max_length)


def _validate(
    learner: Learner,
    borrowed: Borrowed,
    store: AnswerStore,
    rows: Sequence[batches.Row],
    recipe: Recipe,
) -> float:
    """Report and return the mean acceptance length on the held-out greedy answers."""
    head = learner.head
    rounds = []
    for examples in _in_batches(store, rows, recipe):
        accepted = _accepted_drafts(head, borrowed, examples, VALIDATION_DRAFTS)
        rounds += unroll.replay(np.asarray(accepted), examples)
    counts = np.array(rounds or [0])
    by_position = " ".join(f"{(counts > slot).mean():.2f}" for slot in range(VALIDATION_DRAFTS))
    length = 1 + float(counts.mean())
    logger.info(
        "Step %d: validation acceptance length %.3f (by position %s).",
        *(learner.step, length, by_position),
    )
    return length
