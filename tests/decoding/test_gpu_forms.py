"""The forms that a round takes for a GPU, run on the CPU against the CPU's. Tiny random weights."""

import jax
import numpy as np
import pytest

from jspec import SamplingParams
from jspec.api.llm import engine_of
from jspec.decoding.programs import GPU_OPTIONS, ModelDef, Program
from jspec.ops.kernels import Kernels
from tests.decoding.test_exactness import EVERY_SETTING
from tests.helpers import tiered, variant, with_tree

SAMPLED = {"temperature": 0.4, "min_p": 0.02, "top_k": 30, "top_p": 0.9, "seed": 0}
REQUESTS = {
    "a tree": [EVERY_SETTING | SAMPLED, EVERY_SETTING | {"temperature": 0}, {"max_tokens": 3}],
    "a grammar": [SAMPLED | {"structured_outputs": {"regex": "[a-z]{9}#838[0-9]{9}"}}],
    "one plain row": [SAMPLED | {"max_tokens": 20}],
}


def as_on_a_gpu(llm):
    verifier = jax.tree.map(lambda x: x, engine_of(llm).setup.verifier)
    verifier.kernels = Kernels("gpu")
    return variant(llm, verifier=verifier)


@pytest.mark.parametrize(
    "name", tiered(REQUESTS, quick=["a tree"], slow=["a grammar", "one plain row"])
)
def test_tokens_logprobs_and_acceptance_are_those_of_the_cpu(llm_with, name):
    plain = name == "one plain row"
    llm = llm_with(None if plain else "eagle3", kernels="xla")
    llm = llm if plain else with_tree(llm, 12, 4, 3)
    params = [SamplingParams(**{"logprobs": 2, "seed": 1} | x) for x in REQUESTS[name]]
    prompts = ["<s>u#838</s><s>a", "abab", "c"][: len(params)]
    expected, results = (x.generate(prompts, params) for x in (llm, as_on_a_gpu(llm)))
    for ours, right in zip(results, expected, strict=True):
        assert ours.token_ids == right.token_ids
        assert ours.stats.num_accepted_by_position == right.stats.num_accepted_by_position
        logprobs = ([[y.logprob, y.top[1].logprob] for y in x.logprobs] for x in (ours, right))
        np.testing.assert_allclose(*logprobs, atol=1e-4)
    assert plain or results[0].stats.num_accepted_by_position[1] > 0


def test_only_a_program_for_a_gpu_takes_our_compiler_options(llm_with, monkeypatch):
    llm = llm_with("ngram")
    models = [ModelDef.of(engine_of(x).models)[0] for x in (llm, as_on_a_gpu(llm))]
    assert [model.platform for model in models] == ["cpu", "gpu"]
    monkeypatch.setitem(GPU_OPTIONS, "no_such_option", True)
    program = Program(lambda model, state, plan: state + plan, static="plan")
    assert program(models[0], np.int32(1), 2) == 3
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        program(models[1], np.int32(1), 2)
