"""gpt-oss in MXFP4 and with heads, on tiny random weights."""

import jax
import numpy as np
import pytest

from jspec import LLM, SamplingParams, functional
from jspec.api.llm import engine_of
from jspec.ops.buffers import size_in_bytes
from tests import tiny
from tests.checkpoints import test_adapters
from tests.families.configs import save_with_transformers
from tests.helpers import model_logits, tiered, transformers_model
from tests.sharded import compare

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore:The drafter's first token")]
IDS = np.random.default_rng(0).integers(256, size=(2, 24))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Return a checkpoint in MXFP4, and its twin, which transformers has dequantized."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed, plain = (tmp_path_factory.mktemp(name) for name in ("packed", "plain"))
    random, codes = np.random.default_rng(0), {}

    def expand(tensors):
        for name in [x for x in tensors if x.endswith(("gate_up_proj", "down_proj"))]:
            count, inputs, outputs = tensors[name].shape
            shape = (count, outputs, inputs // 32)
            codes[name] = {
                f"{name}_blocks": random.integers(256, size=(*shape, 16), dtype=np.uint8),
                f"{name}_scales": random.integers(121, 125, size=shape, dtype=np.uint8),
            }
            both = map(torch.tensor, codes[name].values())
            tensors[name] = convert_moe_packed_tensors(*both, dtype=torch.float32).numpy()

    def pack(tensors):
        for name, own in codes.items():
            del tensors[name]
            tensors.update(own)

    for folder, change in ((plain, expand), (packed, pack)):
        save_with_transformers(folder, "gpt-oss", max_shard_size="1GB", intermediate_size=64)
        tiny.write_tokenizer(folder)
        tiny.edit_tensors(folder, change)
    tiny.edit_config(packed, quantization_config={"quant_method": "mxfp4"})
    return packed, plain


@pytest.mark.parametrize("kernels", ["cpu", "xla"])
def test_mxfp4_experts_stay_4_bit_and_give_transformers_logits(folders, kernels):
    import torch

    packed, plain = folders
    reference = transformers_model(plain)
    llm = LLM(packed, drafter=None, kernels=kernels)
    verifier = engine_of(llm).models.verifier
    with verifier.kernels.in_use():
        ours = model_logits(verifier, IDS)
    np.testing.assert_allclose(ours, reference(torch.tensor(IDS)).logits, atol=2e-4)
    theirs = {
        k: x for k, x in reference.named_parameters() if k.endswith("0.mlp.experts.down_proj")
    }
    jax.tree.map(
        np.testing.assert_array_equal,
        functional.get_arrays(llm, "0.mlp.experts.down_proj$"),
        theirs,
    )
    stacks = verifier.layers[0].feed_forward.experts
    assert 8 * size_in_bytes(stacks[:2]) == 4.5 * 4 * 3 * 64 * tiny.HIDDEN


@pytest.mark.parametrize("kind", tiered(["eagle3", "dspark"], slow=["eagle3", "dspark"]))
def test_a_head_drafts_for_it(folders, tmp_path, kind):
    import torch

    head = {"eagle3": tiny.write_head, "dspark": tiny.write_dspark}[kind](
        tmp_path, range(tiny.VOCAB)
    )
    llm = LLM(folders[0], drafter=head, num_draft_tokens=2)
    (ours,) = llm.generate(IDS[0].tolist(), SamplingParams(temperature=0, max_tokens=30))
    options = {"do_sample": False, "max_new_tokens": 30}
    theirs = transformers_model(folders[1]).generate(torch.tensor(IDS[:1]), **options)
    assert ours.token_ids == theirs[0, 24:].tolist() and ours.stats.num_drafts


@pytest.mark.slow
def test_an_adapter_of_attention_merges_beside_mxfp4(folders, tmp_path):
    expected = test_adapters.write_adapter(folders[1], tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(path.read_text().replace(str(folders[1]), str(folders[0])))
    np.testing.assert_allclose(test_adapters.logits(tmp_path), expected, atol=2e-4)


@pytest.mark.sweep
def test_mxfp4_experts_are_shared_out(folders):
    compare({"tensor_parallel_size": 2}, model=folders[0], drafter="ngram", learns=False)
