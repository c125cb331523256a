"""`LLM.update_weights`, against loading the same tensors from a file. Tiny random weights."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jspec import LLM, JspecError, SamplingParams, functional
from jspec.api.llm import engine_of
from jspec.checkpoints.names import EMBEDDING, LM_HEAD
from tests import quantizers, tiny, tiny_hybrid, tiny_vision
from tests.conftest import made_once
from tests.families.configs import save_with_transformers
from tests.helpers import assert_same_weights, compilations, tiered, transformers_model, variant

pytestmark = pytest.mark.filterwarnings("ignore:The head in")
PROMPT = list(range(40, 90))
GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)


def changed(folder, copy, every=1):
    """Copy a checkpoint with new values for some of its tensors, and return those."""
    shutil.copytree(folder, copy)
    tensors, rng = load_file(copy / "model.safetensors"), np.random.default_rng(0)
    new = {x: rng.normal(0, 0.3, tensors[x].shape).astype("f4") for x in sorted(tensors)[::every]}
    save_file(tensors | new, copy / "model.safetensors", {"format": "pt"})
    return new


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize(
    "options", [{}, {"dtype": "bfloat16", "quantization": "int8", "drafter_quantization": "int8"}]
)
def test_the_model_and_what_its_head_borrows_equal_a_fresh_load(model, tmp_path, options, every):
    options = options | {"drafter": tiny.write_head(tmp_path / "head", range(0, tiny.VOCAB, 2))}
    llm, arrays = LLM(model, **options), changed(model, tmp_path / "new", every)
    assert "lm_head.weight" in arrays
    llm.update_weights(arrays)
    assert_same_weights(llm, LLM(tmp_path / "new", **options))


def test_an_eagle1_head_follows_the_final_norm_and_a_tied_table(model_copy, tmp_path):
    tiny.edit_config(model_copy, tie_word_embeddings=True)
    tiny.edit_tensors(model_copy, lambda tensors: tensors.pop("lm_head.weight"))
    llm = LLM(model_copy, drafter=(head := tiny.write_eagle1(tmp_path / "head")))
    arrays = changed(model_copy, tmp_path / "new")
    llm.update_weights(arrays | {"lm_head.weight": arrays["model.embed_tokens.weight"].copy()})
    assert_same_weights(llm, LLM(tmp_path / "new", drafter=head))


@pytest.mark.oracle
@pytest.mark.parametrize(
    "family",
    tiered(["minimax", "qwen3 experts", "qwen2", "vision"], ["minimax"], ["qwen2", "vision"]),
)
def test_transformers_state_dict_reaches_every_tensor(tmp_path, family):
    import transformers

    old = tmp_path / "old"
    if family == "vision":
        tiny_vision.save(tiny_vision.new_model(), old)
    else:
        save_with_transformers(old, family, max_shard_size="1GB")
        tiny.write_tokenizer(old)
    changed(old, tmp_path / "new")
    kind = "AutoModelForImageTextToText" if family == "vision" else "AutoModelForCausalLM"
    state = getattr(transformers, kind).from_pretrained(tmp_path / "new").state_dict()
    llm = LLM(old, dtype="float32")
    llm.update_weights({name: jnp.asarray(x.float().numpy()) for name, x in state.items()})
    assert_same_weights(llm, LLM(tmp_path / "new", dtype="float32"))


@pytest.mark.wheel
def test_nothing_compiles_and_prefixes_are_dropped(llm_with, model, tmp_path):
    llm, old = variant(llm_with("eagle3")), load_file(model / "model.safetensors")
    arrays = jax.device_put(changed(model, tmp_path / "new"), jax.devices()[0])
    (before,) = llm.generate(PROMPT, GREEDY)
    llm.update_weights(jax.device_put(old, jax.devices()[0]))  # This compiles its own small copies.
    with compilations() as events:
        (same,) = llm.generate(PROMPT, GREEDY)
        llm.update_weights(arrays)
        for array in arrays.values():  # as an optimiser that donates them does
            array.delete()
        (after,) = llm.generate(PROMPT, GREEDY)
    assert (events, same.token_ids, after.stats.num_cached_tokens) == ([], before.token_ids, 0)
    fresh = LLM(tmp_path / "new", drafter=None, max_num_seqs=4).generate(PROMPT, GREEDY)
    assert before.token_ids != after.token_ids == fresh[0].token_ids
    assert llm_with("eagle3").generate(PROMPT, GREEDY)[0].token_ids == before.token_ids


@pytest.mark.parametrize("kernels", ["xla", "cpu"])
def test_no_value_visits_the_host(model, tmp_path, kernels):
    """A CPU has no transfer guard, but a traced array cannot be read."""
    options = {"quantization": "int8", "drafter_quantization": "int4", "kernels": kernels}
    options["drafter"] = tiny.write_head(tmp_path / "head", range(0, tiny.VOCAB, 2))
    weights = functional.get_weights(LLM(model, **options))
    new = jax.jit(functional.update_weights)(weights, changed(model, tmp_path / "new"))
    fresh = functional.get_weights(LLM(tmp_path / "new", **options))
    for ours, theirs in zip(new._leaves, fresh._leaves, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, strict=True)


def test_an_open_stream_finishes_on_the_weights_that_it_began_with(llm_with, model, tmp_path):
    llm = variant(llm_with("eagle3"))
    (before,), stream = llm.generate(PROMPT, GREEDY), llm.stream(PROMPT, GREEDY)
    first = next(stream)
    llm.update_weights(changed(model, tmp_path / "new"))
    assert [i for chunk in (first, *stream) for i in chunk.token_ids] == before.token_ids


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"model.layers.9.mlp.up_proj.weight": np.ones(3)}, "no tensor model.layers.9.mlp.up_proj"),
        ({"model.norm.weight": np.ones(3)}, r"model.norm.weight .* has shape \(3,\)"),
        ({"model.norm.weight": np.ones(tiny.HIDDEN, int)}, "is int64"),
        ({"model.norm.weight": [1.0]}, "JAX or NumPy array"),
        ({"model.layers.0.mlp.up_proj.lora_A.weight": np.ones(3)}, "Merge the adapter"),
        ({3: np.ones(3)}, "transformers' names"),
    ],
)
def test_a_wrong_array_changes_nothing(llm_with, wrong, message):
    llm = variant(llm_with("eagle3"))
    (before,) = llm.generate(PROMPT, GREEDY)
    with pytest.raises(JspecError, match=message):
        llm.update_weights({"lm_head.weight": np.zeros((tiny.VOCAB, tiny.HIDDEN))} | wrong)
    (after,) = llm.generate(PROMPT, GREEDY)
    assert (after.token_ids, after.stats.num_cached_tokens) == (before.token_ids, 48)


@pytest.mark.oracle
def test_a_tensor_that_the_checkpoint_quantized_is_refused_by_name(model, tmp_path):
    llm = LLM(quantizers.quantize(model, tmp_path / "q", "fp8 block")[0])
    with pytest.raises(JspecError, match=r"up_proj\.weight was loaded from a quantized checkpoint"):
        llm.update_weights(
            {"model.layers.0.mlp.up_proj.weight": np.ones((tiny.INNER, tiny.HIDDEN))}
        )
    llm.update_weights({"model.norm.weight": np.full(tiny.HIDDEN, 2.0)})
    assert (engine_of(llm).models.verifier.norm.scale[...] == 2).all()


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("stored", ["a copy", "another"])
@pytest.mark.parametrize("left_out", [LM_HEAD, EMBEDDING, None])
def test_a_tied_table_that_was_stored_twice_is_replaced_under_any_name(
    model_copy, tmp_path, stored, quantization, left_out
):
    tiny.edit_config(model_copy, tie_word_embeddings=True)
    if stored == "a copy":
        tiny.edit_tensors(model_copy, lambda x: x.update({LM_HEAD: x[EMBEDDING].copy()}))
    arrays = changed(model_copy, new := tmp_path / "new")
    arrays[LM_HEAD] = arrays[EMBEDDING].copy()
    arrays.pop(left_out, None)  # as `named_parameters()` or `save_model` does
    save_file(arrays, new / "model.safetensors")
    llm, fresh = (LLM(x, drafter=None, quantization=quantization) for x in (model_copy, new))
    llm.update_weights(arrays)
    ours, theirs = (engine_of(x).models.verifier for x in (llm, fresh))
    jax.tree.map(np.testing.assert_array_equal, *([x.embedding, x.lm_head] for x in (ours, theirs)))


@pytest.mark.oracle
@pytest.mark.parametrize(
    "prefix", ["", "module._orig_mod.", "base_model.model.", "pretrained_model."]
)
def test_a_trainers_named_parameters_are_taken_as_they_are(model, tmp_path, prefix):
    changed(model, tmp_path / "new")
    trained = transformers_model(tmp_path / "new", "bfloat16").requires_grad_(True)
    trained.save_pretrained(tmp_path / "new")
    llm = LLM(model, drafter=None)
    wrapped = ("mlp.", "_checkpoint_wrapped_module.mlp.") if prefix else ("", "")
    llm.update_weights(
        (prefix + name.replace(*wrapped), x) for name, x in trained.named_parameters()
    )
    assert_same_weights(llm, LLM(tmp_path / "new", drafter=None, dtype="float32"))


@pytest.mark.oracle
@pytest.mark.parametrize("drafter", tiered(["auto", "mtp", None], quick=["auto"], slow=[None]))
def test_an_mtp_head_is_updated_with_its_model(tmp_path, drafter):
    llm = LLM(folder := made_once("hybrid", tiny_hybrid.write), drafter=drafter)
    arrays, fresh = changed(folder, tmp_path / "new"), LLM(tmp_path / "new", drafter=drafter)
    new = functional.update_weights(functional.get_weights(llm), arrays)
    new = functional.update_weights(new, {k: x for k, x in arrays.items() if "mtp." not in k})
    jax.tree.map(np.testing.assert_array_equal, new._leaves, functional.get_weights(fresh)._leaves)
    llm.update_weights(arrays)
    assert_same_weights(llm, fresh)
