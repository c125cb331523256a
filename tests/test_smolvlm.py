"""The real SmolVLM and its bundled head, on photographs. The first run downloads 510 MB."""

import pytest
from oracles.reference import chat_inputs
from PIL import Image

from jspec import LLM, SamplingParams
from jspec.api.outputs import total
from tests.helpers import blinded, tiered, transformers_model
from tests.tiny_vision import chat

pytestmark = [pytest.mark.optimised, pytest.mark.oracle]

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
UNSPLIT = {"do_image_splitting": False}
OPTIONS = {"unsplit": UNSPLIT, "3 tiles": {"size": {"longest_edge": 768}}, "13 tiles": {}}


def about(name):
    """The head has not seen these two."""
    from skimage import data

    return chat(Image.fromarray(getattr(data, name)()), "Describe this image in detail.")


@pytest.mark.parametrize("options", tiered(OPTIONS, slow=["3 tiles"]))
def test_greedy_ids_equal_transformers_in_float32(options):
    llm = LLM(SMOLVLM, dtype="float32", num_draft_tokens=3, mm_processor_kwargs=OPTIONS[options])
    reference = transformers_model(SMOLVLM)
    for name in ("chelsea", "rocket"):
        (ours,) = llm.chat(about(name), SamplingParams(temperature=0, max_tokens=32))
        inputs = chat_inputs(SMOLVLM, about(name), OPTIONS[options])
        expected = reference.generate(**inputs, do_sample=False, max_new_tokens=32)
        assert ours.prompt_token_ids + ours.token_ids == expected[0].tolist()
        assert ours.stats.num_accepted_tokens > 0


@pytest.mark.slow
def test_the_bundled_head_gets_its_features_behind_the_tower():
    def acceptance(llm):
        results = llm.chat(
            [about("chelsea"), about("rocket")], SamplingParams(temperature=0, max_tokens=96)
        )
        return total(x.stats for x in results).mean_acceptance_length

    llm = LLM(SMOLVLM, drafter="bundled", num_draft_tokens=4, mm_processor_kwargs=UNSPLIT)
    assert acceptance(llm) > 1.8
    assert acceptance(blinded(llm)) < 1.4
