"""A training run from start to end: answer the prompts, distil, validate, save."""

import logging
import math
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from jspec.checkpoints.hub import Source, locate
from jspec.checkpoints.weight_files import WEIGHTS_FILE
from jspec.checkpoints.writing import write_json, write_tensors
from jspec.distillation import batches, block_start
from jspec.distillation.learner import VALIDATION_DRAFTS, Learner
from jspec.distillation.recipe import FITTING_HEAD_RATE, MINUTES, Recipe
from jspec.distillation.weights import (
    Weights,
    as_saved,
    can_start_from,
    feature_sizes,
    new_weights,
    read_weights,
)
from jspec.drafters.formats import new
from jspec.drafters.formats.config import head_config
from jspec.drafters.unrolled.steps import Borrowed
from jspec.errors import JspecError, check_int
from jspec.families.checkpoint import Checkpoint
from jspec.layers.decoder import digest, with_kernels
from jspec.loading import own_heads
from jspec.loading.compilation import announcing_compilation
from jspec.loading.device import for_this_device, warn_of_unused_accelerator
from jspec.loading.drafter_choice import bundled_head_for
from jspec.loading.kernel_choice import choose_kernels, start_kernels
from jspec.ops.float16 import learning_type
from jspec.ops.matrices import Dense
from jspec.text.prompt_files import FilePrompt
from jspec.text.prompts import Encoded, PromptReader
from jspec.text.templates import NO_OPTIONS, ChatOptions
from jspec.training import folder, own_prompts
from jspec.training import prompts as training_prompts
from jspec.training.answers import AnswerStore, Question, answer, recording_engine
from jspec.training.clock import ANSWERING, TRAINING, WRITING, Clock

logger = logging.getLogger("jspec.training")

ANSWER_TEMPERATURE = 0.8  # for every other prompt; the rest are answered greedily
BIGRAM_TOKENS = 2_000_000  # at most, to which a DSpark head's Markov head is first fitted
START = "start"  # in the working folder: a copy of the head that the run found to start from
VALIDATION_PROMPTS = 100
LEAST_USEFUL_LENGTH = 1.3  # On a CPU, a round of 3 or 4 drafts takes about this many plain steps.


class Trained(NamedTuple):
    folder: Path
    acceptance_length: float  # on the held-out answers


def train(
    model: str,
    prompts: Sequence[FilePrompt] | None,
    out: Path | None,
    recipe: Recipe,
    dtype: str = "auto",
    init: str | Path | None = None,
    revision: str | None = None,
    chat: ChatOptions = NO_OPTIONS,
    kernels: str = "auto",
    image_options: Mapping[str, Any] | None = None,
) -> Trained:
    """Train a head into `out` or else the user's cache, or resume the run there.

    With no `prompts` the run has its own, and a limit on its time.
    """
    if prompts is None and recipe.minutes is None:
        recipe = replace(recipe, minutes=MINUTES)
    clock = Clock(recipe.minutes)
    checkpoint = Checkpoint.open(model, dtype, revision=revision)
    vocab = checkpoint.config.vocab_size
    warn_of_unused_accelerator()
    checkpoint, kernels = for_this_device(checkpoint, dtype, kernels)
    start_kernels(kernels)
    check_int("max_length", recipe.max_length, 1, checkpoint.config.max_positions)
    reader = PromptReader(checkpoint, image_options)
    given = own_prompts.built_in() if prompts is None else prompts
    kept, encoded = training_prompts.encode(reader, given, chat, recipe.max_length, prompts is None)
    held_out = range(0, len(encoded), max(10, len(encoded) // VALIDATION_PROMPTS))
    draft_vocab = recipe.draft_tokens(vocab)
    named = bundled_head_for(checkpoint.config) if init == "bundled" else init
    start = None if named is None or named == "none" else locate(named, "head")
    verifier = checkpoint.load()
    home = out or own_heads.folder_for(checkpoint, verifier, reader.tokenizer)
    # In the cache, "auto" must find only a head whose run has ended.
    run = out or home / "unfinished"
    fitting = None
    if init is None and (run / folder.WORK / folder.RECORD).exists():
        fitting = _if_usable(run / folder.WORK / START)
    elif init is None and recipe.method == "eagle3" and (recipe.minutes or not out):
        heads = own_heads.fitting_heads(checkpoint, verifier, lambda: reader.tokenizer)
        fitting = next(filter(None, (_if_usable(head.folder) for head in heads)), None)
    if not out and not fitting and (home / "config.json").exists():
        raise JspecError(
            f"The cache already holds a head for this model, which this run would replace; give "
            f"--out, or delete {home}."
        )
    if fitting:
        logger.info("Starting from the head in %s.", fitting.folder)
        start = fitting
        recipe = replace(recipe, learning_rate=recipe.learning_rate or FITTING_HEAD_RATE)
    classes = checkpoint.written.get("architectures") or []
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
    init_digest = start and digest(first_weights.values())
    identity = {
        "init_digest": init_digest,
        "method": recipe.method,
        "model_digest": checkpoint.weights_digest(),
        "prompts_digest": training_prompts.digest(encoded),
        "max_length": recipe.max_length,
        "draft_vocab_size": draft_vocab,
        "batch_size": recipe.batch_size,
        "seed": recipe.seed,
    } | ({"block_size": recipe.steps} if config.block else {})
    # A second run from the cache's head would otherwise train on the same answers again.
    seed = recipe.seed ^ (int(init_digest[:8], 16) if fitting and init_digest else 0)
    with folder.claim(run, identity, partial(training_prompts.were_answered, reader, kept)) as work:
        clock.resume(work)
        if fitting and not (work / START).exists():  # By the time it resumes, another may fit.
            (partial_copy := work / f"{START}.partial").mkdir(exist_ok=True)
            for name in ("config.json", WEIGHTS_FILE):
                shutil.copyfile(fitting.folder / name, partial_copy / name)
            partial_copy.rename(work / START)
        store = AnswerStore(work)
        resuming = (state_file := work / folder.STATE).exists()
        if not resuming:
            sizes = (min(recipe.max_num_seqs, len(encoded)), recipe.max_length)
            sampling, chosen_kernels = choose_kernels(kernels)
            verifier = with_kernels(verifier, chosen_kernels)
            engine = recording_engine(checkpoint, reader, verifier, sampling, config.taps, *sizes)
            more: list[Encoded] = []
            if prompts is None:
                logger.info("The model is making up prompts.")
                made = own_prompts.made_up(
                    engine, chat, seed, work, lambda: clock.left(WRITING) > 0
                )
                more = training_prompts.fitting(reader, made, chat, recipe.max_length)[1]
            questions = [
                Question(
                    number,
                    prompt,
                    seed=seed << 32 | number,
                    temperature=0.0 if number in held_out else number % 2 * ANSWER_TEMPERATURE,
                )
                for number, prompt in enumerate([*encoded, *more])
            ]
            if recipe.minutes is not None:
                questions = _mixed(questions, len(encoded), held_out, seed)
            answers = answer(engine, [x for x in questions if x.number not in store.lengths])
            if recipe.minutes is not None:
                answers = _while_allowed(answers, set(store.lengths), held_out, clock, work)
            store.extend(answers, len(questions), clock.save)
            del engine, answers  # Free the KV cache.

        training = {n: length for n, length in store.lengths.items() if n not in held_out}
        checks = {n: length for n, length in store.lengths.items() if n in held_out}
        token_ids = batches.draft_vocabulary(store, training, draft_vocab, vocab)
        ids = jnp.asarray(token_ids)
        lm_head = Dense(verifier.lm_head.rows(ids).astype(learning_type(verifier.dtype)))
        usual = feature_sizes(store.read(min(training), "features"), config)
        borrowed = Borrowed(verifier.embedding, verifier.norm, lm_head, ids, usual)
        borrowed = borrowed._replace(softcap=verifier.config.softcap)
        del verifier
        rows = batches.pack(training, recipe.max_length)
        if config.block and not resuming:
            logger.info("Fitting the Markov head to the answers.")
            sample = rows[:: math.ceil(len(rows) * recipe.max_length / BIGRAM_TOKENS)]
            examples = batches.in_order(store, sample, recipe.batch_size, recipe.max_length)
            first_weights = block_start.started(first_weights, borrowed, examples)
        learner = Learner(config, borrowed, jax.tree.map(jnp.copy, first_weights), recipe)
        validate = partial(_validate, learner, store, checks)
        at_first = validate() if fitting else 0.0
        if resuming:
            learner.restore(state_file)
        logger.info(
            "Training on %d tokens from %d prompts; %d more are held out.",
            *(sum(training.values()), len(training), len(checks)),
        )

        def publish(weights: Weights, target: Path) -> None:
            saved = as_saved(config, weights, borrowed)
            write_tensors(
                target / WEIGHTS_FILE, new.head_tensors(saved, token_ids, vocab, recipe.method)
            )
            write_json(target / "config.json", saved_config)

        def save() -> float:
            learner.save(state_file)
            clock.save()
            publish(learner.weights, run)
            return validate()

        _learn(learner, store, rows, recipe, clock, save)
        length = save()
        if length < at_first:
            logger.warning("Training did not improve the head, so it keeps its first weights.")
            if out or not (home / "config.json").exists():
                publish(first_weights, home)
        elif not out:
            publish(learner.weights, home)
    if not out:
        shutil.rmtree(run)
    if (length := max(length, at_first)) < LEAST_USEFUL_LENGTH:
        advice = "Give more --prompts (a few thousand or more) with a new --out, or raise --epochs"
        logger.warning(
            "With an acceptance length of %.2f, this head will only slow decoding; it needs "
            "about %.1f to pay for its drafts. It had %d step(s) on %d prompt(s). %s.",
            *(length, LEAST_USEFUL_LENGTH, learner.step, len(training)),
            f"{advice} to go on" if recipe.minutes is None else "Give it more --minutes",
        )
    return Trained(home, length)


def _if_usable(head: Path) -> Source | None:
    start = Source(head, "head")
    return start if start.config_file.exists() and can_start_from(start) else None


def _mixed(questions: list[Question], listed: int, held_out: range, seed: int) -> list[Question]:
    """Order the questions so that a run which stops anywhere has some of each kind.

    The first `listed` come from a file or are built in, and the model made up the others.
    """
    random = np.random.default_rng(seed)
    kinds = [
        (9, [x for x in questions if x.number in held_out]),
        (1, [x for x in questions[:listed] if x.number not in held_out]),
        (1, questions[listed:]),
    ]
    turns = {
        x.number: gap * int(turn)
        for gap, kind in kinds
        for x, turn in zip(kind, random.permutation(len(kind)), strict=True)
    }
    return sorted(questions, key=lambda x: turns[x.number])


def _while_allowed(
    answers: Iterator[tuple[int, batches.Answer]],
    done: set[int],
    held_out: range,
    clock: Clock,
    work: Path,
) -> Iterator[tuple[int, batches.Answer]]:
    """Stop when the time is up or the disk half as free, if both kinds of answer have begun."""
    kinds = {number in held_out for number in done}
    least_free = shutil.disk_usage(work).free / 2
    while len(kinds) < 2 or (
        clock.left(ANSWERING) > 0 and shutil.disk_usage(work).free > least_free
    ):
        if (found := next(answers, None)) is None:
            return
        kinds.add(found[0] in held_out)
        yield found


def _learn(
    learner: Learner,
    store: AnswerStore,
    rows: Sequence[batches.Row],
    recipe: Recipe,
    clock: Clock,
    save: Callable[[], object],
) -> None:
    """Take steps until the epochs or the minutes end. The rate decays towards that end."""
    steps = most = math.ceil(recipe.most_epochs * len(rows) / recipe.batch_size)
    if first := learner.step:
        limit = "" if recipe.minutes is None else "at most "
        logger.info("Resuming at step %d of %s%d.", first, limit, steps)
    saved_at = timed_from = time.monotonic()
    with tqdm(desc="Training", total=steps, initial=first, unit="step") as bar:
        while (step := learner.step) < steps and (not step or clock.left(TRAINING) > 0):
            chosen = batches.rows_for_step(rows, step, recipe.batch_size, recipe.seed)
            examples = batches.load(store, chosen, len(chosen), recipe.max_length)
            with announcing_compilation("the training step"):
                loss = learner.learn(examples, steps)
            if not math.isfinite(loss):
                raise JspecError(f"The loss is {loss} at step {step}; lower --learning-rate.")
            if step == first:  # It compiled.
                timed_from = time.monotonic()
            elif recipe.minutes is not None:
                each = (time.monotonic() - timed_from) / (step - first)
                steps = bar.total = min(most, learner.step + int(clock.left(TRAINING) / each))
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update()
            if learner.step < steps and time.monotonic() - saved_at >= recipe.save_every:
                save()
                saved_at = time.monotonic()


def _validate(learner: Learner, store: AnswerStore, lengths: Mapping[int, int]) -> float:
    """Report and return the mean acceptance length on the held-out greedy answers."""
    counts = learner.accepted(store, lengths)
    by_position = " ".join(f"{(counts > slot).mean():.2f}" for slot in range(VALIDATION_DRAFTS))
    length = 1 + float(counts.mean())
    logger.info(
        "Step %d: validation acceptance length %.3f (by position %s).",
        *(learner.step, length, by_position),
    )
    return length
