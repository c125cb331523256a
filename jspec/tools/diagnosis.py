"""Checking that a head's config matches its training, by trying fixes for common mistakes."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from jspec.api.collapse import LOW_ACCEPTANCE, UNUSED
from jspec.api.llm_engine import LLMEngine
from jspec.api.outputs import Completion
from jspec.api.params import SamplingParams
from jspec.checkpoints.hub import read_json
from jspec.drafters.config import HeadConfig
from jspec.drafters.copy_first import CopyFirstDrafter
from jspec.drafters.formats.checkpoint import DrafterCheckpoint
from jspec.drafters.formats.keys import FROM_ANCHOR
from jspec.drafters.formats.overrides import NORM_KEYS, Readings, flag_readings, tap_readings
from jspec.drafters.formats.taps import default_taps
from jspec.errors import JspecError
from jspec.families.common.rope import DEFAULT_THETA, rope_settings
from jspec.loading.drafter_choice import Chosen, describe
from jspec.loading.head_trials import Search, Text, Trial
from jspec.tools.bench import BUILT_IN_PROMPTS, requests_for

PARAMS = SamplingParams(temperature=0, max_tokens=96)
ROPE_BASES = (1e4, 1e5, 5e5, 1e6)


def answer(engine: LLMEngine, checkpoint: DrafterCheckpoint | None = None) -> list[Completion]:
    """Answer the built-in prompts, drafting without n-gram lookup, or with `checkpoint` instead."""
    chosen = engine.setup.chosen
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", LOW_ACCEPTANCE)  # The diagnosis reports this in detail.
        warnings.filterwarnings("ignore", UNUSED)
        if checkpoint is not None:
            warnings.simplefilter("ignore", UserWarning)  # The first load already showed these.
            drafter = checkpoint.load(engine.models.verifier)
            chosen = Chosen(drafter, describe(checkpoint, "with overrides"), checkpoint)
        elif isinstance(chosen.drafter, CopyFirstDrafter):
            chosen = chosen._replace(drafter=chosen.drafter.other)
        prompts = requests_for(engine, BUILT_IN_PROMPTS, PARAMS)
        # With one plan, even a head that does not pay goes on drafting.
        plan = replace(engine.plan, prunes=False)
        ended = dict(engine.variant(chosen=chosen, plans=[plan]).complete(prompts))
    answers = [ended[index] for index in range(len(prompts))]
    if error := next((result.error for result in answers if result.error), None):
        raise JspecError(error)
    return answers


def best_overrides(
    engine: LLMEngine, answers: Sequence[Completion], report: Callable[[Trial], None]
) -> DrafterCheckpoint:
    """Return the head with the overrides that suit it best, which may be those it came with."""
    head = engine.setup.chosen.checkpoint
    assert head is not None
    texts = [Text(x.prompt_token_ids, x.token_ids) for x in answers]
    search = Search(engine.models.verifier, head, texts, partial(_suspects, engine), report)
    return search.best().checkpoint


def _suspects(engine: LLMEngine, config: HeadConfig) -> Iterator[Readings]:
    """Unlike a load, doubt what the config states too."""
    depth = engine.setup.checkpoint.config.num_layers
    if not config.reads_final_state:
        yield tap_readings(config, depth, [default_taps(depth)])
    if config.block:
        yield flag_readings([FROM_ANCHOR])
    if config.method == "eagle3":
        yield flag_readings(NORM_KEYS)
    raw = read_json(engine.setup.checkpoint.source.config_file)
    scaling = rope_settings(raw.get("text_config") or raw)
    theta = scaling.pop("rope_theta", DEFAULT_THETA)
    bases: Readings = [{"rope_theta": base} for base in ROPE_BASES]
    yield [*bases, {"rope_scaling": None}, {"rope_theta": theta, "rope_scaling": scaling or None}]
