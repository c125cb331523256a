"""`jspec train`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from jspec.cli import options
from jspec.cli.terminal import printable
from jspec.distillation.recipe import (
    DRAFT_VOCAB_SIZE,
    EPOCHS,
    FITTING_HEAD_RATE,
    LEARNING_RATE,
    MINUTES,
    MOST_TIMED_EPOCHS,
    Recipe,
)
from jspec.loading.compilation import use_persistent_cache
from jspec.text.prompt_files import read_prompts


@options.with_shared(
    only=(
        *("model", "revision", "dtype", "kernels"),
        *("chat_template", "chat_template_kwargs", "mm_processor_kwargs"),
    )
)
def train(
    context: Context,
    minutes: Annotated[
        float | None,
        Option(help=f"The time for the whole run; {MINUTES:g} if it has no --prompts."),
    ] = None,
    prompts: Annotated[
        Path | None,
        Option(help="A text, JSON, JSONL, CSV or TSV file; by default, built-in and made-up ones."),
    ] = None,
    out: Annotated[
        Path | None,
        Option(help="The folder for the head; by default jspec's cache, where auto finds it."),
    ] = None,
    method: Annotated[str, Option(help="The kind: eagle3, eagle1 or dspark.")] = Recipe.method,
    init: Annotated[
        str | None,
        Option(
            help="Start from this head: bundled, one that jspec train made, or none. A run with "
            "a time limit or no --out takes one that fits."
        ),
    ] = None,
    loss: Annotated[str, Option(help="cross-entropy, acceptance or hybrid.")] = Recipe.loss,
    epochs: Annotated[
        float | None,
        Option(
            help=f"Passes over the answers: {EPOCHS:g}, or if timed up to {MOST_TIMED_EPOCHS:g}."
        ),
    ] = None,
    max_length: Annotated[
        int, Option(help="Tokens of prompt plus answer; also the head's attention window.")
    ] = Recipe.max_length,
    draft_vocab_size: Annotated[
        int | None,
        Option(help=f"How many tokens the head can propose; by default {DRAFT_VOCAB_SIZE}."),
    ] = Recipe.draft_vocab_size,
    unroll_steps: Annotated[
        int | None,
        Option(help="Draft steps that the loss covers: by default 3, and a DSpark block of 7."),
    ] = Recipe.unroll_steps,
    batch_size: Annotated[
        int, Option(help="Rows of --max-length tokens in a training step.")
    ] = Recipe.batch_size,
    learning_rate: Annotated[
        float | None,
        Option(
            help=f"Peak rate of Muon: {LEARNING_RATE}, or {FITTING_HEAD_RATE} from a fitting head."
        ),
    ] = None,
    max_num_seqs: Annotated[int, Option(help="Prompts answered together.")] = Recipe.max_num_seqs,
    save_every: Annotated[
        float, Option(help="Seconds between saves, each with a validation.")
    ] = Recipe.save_every,
    seed: Annotated[int, Option(help="For the answers, first weights and order.")] = Recipe.seed,
) -> None:
    """Distil a head from the model's own answers. Run it again to resume."""
    recipe = Recipe(
        method=method.lower(),
        loss=loss.lower(),
        epochs=epochs,
        minutes=minutes,
        max_length=max_length,
        draft_vocab_size=draft_vocab_size,
        unroll_steps=unroll_steps,
        batch_size=batch_size,
        learning_rate=learning_rate,
        max_num_seqs=max_num_seqs,
        save_every=save_every,
        seed=seed,
    )
    from jspec.training import trainer  # Only this command needs optax.

    logging.getLogger("jspec.training").setLevel(logging.INFO)
    use_persistent_cache()
    start = init.lower() if init and init.lower() in ("bundled", "none") else init
    chat = options.chat_options(context)
    model, dtype, revision = (context.params[x] for x in ("model", "dtype", "revision"))
    kernels = context.params["kernels"].lower()
    folder, length = trainer.train(
        model,
        None if prompts is None else read_prompts(prompts),
        out,
        recipe,
        dtype.lower(),
        start,
        revision,
        chat,
        kernels,
        options.image_options(context),
    )
    print(printable(f"Saved the head in {folder}; validation acceptance length {length:.2f}."))
