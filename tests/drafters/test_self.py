"""A 4-bit copy as the drafter, on tiny random weights."""

import jax
import pytest
from safetensors.numpy import load_file

from jspec import LLM, JspecError, SamplingParams
from jspec.api.llm import engine_of
from jspec.drafters.draft_model import SelfDrafter
from tests import tiny
from tests.helpers import tiered, variant, with_tree

PROMPTS = [list(range(40, 90)), [7]]
PARAMS = SamplingParams(temperature=0, max_tokens=50, ignore_eos=True, logprobs=0)
WAYS = ["chain", "cascade", "tree", "cascade of a chain", "cascade of a chain on xla"]


def drafting(model, way):
    kernels = "xla" if "xla" in way else "auto"
    rule = "coupled" if "cascade" in way else "auto"
    llm = LLM(
        model,
        drafter="self",
        num_draft_tokens=3,
        verification=rule,
        kernels=kernels,
        max_num_seqs=2,
    )
    if "cascade" not in way:
        chosen = engine_of(llm).setup.chosen
        llm = variant(llm, chosen=chosen._replace(drafter=chosen.drafter.other))
    return llm if "chain" in way else with_tree(llm, 7, 7, 2 if "cascade" in way else 3)


@pytest.mark.parametrize("way", tiered(WAYS, quick=["cascade of a chain"], slow=WAYS))
def test_it_drafts_from_the_models_cache_and_leaves_that_exact(model, llm_with, way):
    llm = drafting(model, way)
    for result, plain in zip(
        *(x.generate(PROMPTS, PARAMS) for x in (llm, llm_with(None))), strict=True
    ):
        assert result.token_ids == plain.token_ids
        assert result.cumulative_logprob == pytest.approx(plain.cumulative_logprob, abs=1e-3)
        assert result.stats.mean_acceptance_length > 2
    state = engine_of(llm).core.runner.state
    assert sum(x.size for x in jax.tree.leaves(state.drafter)) < 1000


@pytest.mark.slow
def test_guesses_save_the_copy_some_of_its_passes(model, monkeypatch):
    passes, step = [], SelfDrafter.step

    def counted(*arguments):
        jax.debug.callback(lambda: passes.append(1))
        return step(*arguments)

    monkeypatch.setattr(SelfDrafter, "step", counted)
    jax.clear_caches()
    llm = drafting(model, "cascade of a chain")
    counts = []
    for _ in range(2):  # The second time, it can copy its own answer.
        llm.generate(PROMPTS[0], PARAMS)
        counts.append(len(passes) - sum(counts))
    jax.clear_caches()
    assert 0 < counts[1] < 0.7 * counts[0]


@pytest.mark.slow
def test_the_copy_follows_new_weights(model, tmp_path):
    other = tiny.write_model(tmp_path, seed=1)
    llm = drafting(model, "chain")
    llm.update_weights(load_file(other / "model.safetensors"))
    results = (x.generate(PROMPTS[0], PARAMS)[0] for x in (llm, drafting(other, "chain")))
    ours, fresh = ((x.token_ids, x.origins) for x in results)
    assert ours == fresh


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "int4"}, "it runs in int4, so the copy would be no faster"),
        ({"quantization": "int8", "drafter_quantization": "int8"}, "it runs in int8"),
        ({"drafter_overrides": {"rope_theta": 5}}, "this drafter has none"),
        ({"drafter_revision": "main"}, "needs a drafter from the hub"),
    ],
)
def test_what_cannot_work_is_refused(model, options, message):
    with pytest.raises(JspecError, match=message):
        LLM(model, drafter="self", **options)
