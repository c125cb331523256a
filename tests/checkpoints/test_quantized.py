"""Quantized checkpoints against the libraries' own reading of them, on tiny random weights."""

import functools
import itertools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec import LLM, JspecError, SamplingParams
from jspec.api.llm import engine_of, llm_over
from jspec.families.checkpoint import Checkpoint
from jspec.ops.matrices import Dense, Quantized
from tests import quantizers, tiny
from tests.helpers import draft_logits, model_logits, tiered, transformers_model, variant

IDS = np.random.default_rng(0).integers(tiny.VOCAB, size=(1, 20))
SKIP = ("embed_tokens", "layers.1.self_attn.k_proj")  # so that one layer's q, k and v differ


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    @functools.cache
    def make(source, scheme):
        if scheme in (None, "int8"):
            return source, source
        return quantizers.quantize(source, tmp_path_factory.mktemp("q") / "q", scheme, SKIP)

    return make


def matrices(module):
    leaves = jax.tree.leaves(module, is_leaf=lambda x: isinstance(x, Dense | Quantized))
    return [leaf for leaf in leaves if isinstance(leaf, Dense | Quantized)]


@pytest.mark.oracle
@pytest.mark.parametrize("scheme", quantizers.SCHEMES)
def test_logits_match_transformers_and_the_weights_stay_quantized(model, quantized, scheme):
    import torch

    folder, twin = quantized(model, scheme)
    decoder = Checkpoint.open(folder).load()
    expected = transformers_model(twin)(torch.tensor(IDS)).logits
    np.testing.assert_allclose(model_logits(decoder, IDS), expected, atol=1e-4)

    kept = [matrix for matrix in matrices(decoder) if isinstance(matrix, Quantized)]
    assert len(matrices(decoder)) - len(kept) == len(SKIP)
    bits = 4 if scheme.startswith(("w4", "awq", "gptq")) and "8" not in scheme else 8
    assert all(8 * x.codes.nbytes == bits * len(x.codes) * x.inputs for x in kept)

    table = transformers_model(twin).lm_head.weight.numpy()
    rows = jax.jit(lambda x: x.rows(jnp.array([1, 0])))(decoder.head.select(np.array([7, 250])))
    np.testing.assert_allclose(rows, table[[250, 7]], atol=1e-6)


@pytest.mark.oracle
def test_int8_activations_are_those_of_the_library(model, quantized):
    import torch
    from compressed_tensors.quantization import QuantizationArgs, fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    folder, twin = quantized(model, "w8a8")
    x = torch.randn(1, 64, tiny.HIDDEN, generator=torch.manual_seed(0))
    args = QuantizationArgs(**quantizers.COMPRESSED["w8a8"][1])
    rounded = fake_quantize(x, *compute_dynamic_scales_and_zp(x, args, None), args)
    exact, theirs = (transformers_model(twin).lm_head(y).numpy() for y in (x, rounded))
    ours = Checkpoint.open(folder, "bfloat16").load().head.project(x.numpy())
    # The library's scale is the largest value over 127.5, and ours over 127.
    assert np.std(ours - exact) == pytest.approx(np.std(theirs - exact), rel=0.1)


@pytest.fixture(scope="module")
def drafters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafters")
    return {
        "eagle1": tiny.write_eagle1(folder / "eagle1"),
        "eagle3": tiny.write_head(folder / "eagle3", range(0, tiny.VOCAB, 2)),
        "eagle3 with rows": tiny.write_head(folder / "rows", range(200), own_rows=True),
        "model": tiny.write_model(folder / "model", seed=2),
    }


KINDS = ["eagle1", "eagle3", "eagle3 with rows", "model"]
PAIRS = [(None, "w4a16"), ("fp8 dynamic", None), ("gptq", "fp8 block"), ("w8a8", "awq")]


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("kind", "schemes"),
    tiered(
        itertools.product(KINDS, PAIRS),
        quick=[("eagle3", PAIRS[2])],
        slow=[("eagle1", PAIRS[1]), ("eagle3 with rows", PAIRS[3]), ("model", PAIRS[0])],
    ),
)
def test_each_side_is_read_by_its_own_config(model, drafters, quantized, kind, schemes):
    (verifier, its_twin), (drafter, twin) = map(quantized, (model, drafters[kind]), schemes)
    llm = LLM(verifier, drafter=drafter)
    expected = draft_logits(engine_of(LLM(its_twin, drafter=twin)).models, IDS, 18)
    np.testing.assert_allclose(draft_logits(engine_of(llm).models, IDS, 18), expected, atol=2e-4)
    own = (
        engine_of(llm).models.drafter.model
        if kind == "model"
        else engine_of(llm).models.drafter.head
    )
    assert any(isinstance(x, Quantized) for x in matrices(own)) == (schemes[1] is not None)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("kind", "scheme"),
    tiered(
        itertools.product(["eagle1", "eagle3", "model"], ["fp8 dynamic", "int8"]),
        slow=[("eagle3", "int8")],
    ),
)
def test_output_is_that_of_the_quantized_verifier(model, drafters, quantized, kind, scheme):
    llm = LLM(
        quantized(model, scheme)[0],
        drafter=drafters[kind],
        quantization="int8" if scheme == "int8" else None,
        drafter_quantization="int8",
    )
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    # Beside so small a model, the engine would choose not to draft.
    both = (variant(llm, plans=[engine_of(llm).plan]), llm_over(engine_of(llm).without_drafter()))
    fast, plain = (x.generate("abc", params)[0] for x in both)
    assert (fast.token_ids, fast.stats.num_drafts > 0) == (plain.token_ids, True)


@pytest.mark.oracle
@pytest.mark.parametrize("layer", ["layers.0", f"model.layers.{tiny.LAYERS}", "midlayer"])
def test_a_heads_layer_may_be_numbered_from_zero_or_from_the_verifiers_depth(
    model, drafters, tmp_path, layer
):
    schemes = {"Linear": "fp8 dynamic", r"re:layers.0.mlp": "w4a16", "layers.0.mlp.up_proj": "w8a8"}
    head, twin = quantizers.quantize(drafters["eagle3"], tmp_path / "q", schemes, ("o_proj",))
    config = json.loads((head / "config.json").read_text())["quantization_config"]
    config["ignore"] = ["layers.0.self_attn.o_proj"]
    renumbered = json.loads(json.dumps(config).replace("layers.0", layer))
    tiny.edit_config(head, quantization_config=renumbered)

    ours, theirs = (engine_of(LLM(model, drafter=x)).models for x in (head, twin))
    np.testing.assert_allclose(*(draft_logits(x, IDS, 18) for x in (ours, theirs)), atol=2e-4)
    own = ours.drafter.head
    assert isinstance(own.attention.out.matrices[0].stored, Dense)
    assert [x.kind for x in own.feed_forward.mlp.gate_up.matrices] == ["uint8", "int8"]


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("scheme", "change", "message"),
    [
        ("w8a8", lambda t: t.pop("lm_head.weight_scale"), "lm_head.weight in .* needs a scale"),
        ("gptq", lambda t: t.pop("lm_head.scales"), r"lm_head\.\w+ in .*, but no lm_head.weight"),
        ("gptq", lambda t: t.pop("lm_head.qzeros"), "lacks the tensor lm_head.qzeros"),
        ("gptq", lambda t: t["lm_head.g_idx"].fill(0), "g_idx in .* 16 inputs in each group"),
        ("gptq", lambda t: t["lm_head.bias"].fill(1), "lm_head.bias in .* is not zero"),
        ("gptq v2 shuffled", lambda t: t.pop("lm_head.g_idx"), "lacks the tensor lm_head.g_idx"),
        ("w4a16 asymmetric", lambda t: t.pop("lm_head.weight_zero_point"), "lacks the tensor"),
    ],
)
def test_an_incomplete_module_is_refused(model, tmp_path, scheme, change, message):
    folder, _ = quantizers.quantize(model, tmp_path / "q", scheme, skip=("embed_tokens", "_proj"))
    tiny.edit_tensors(folder, change)
    with pytest.raises(JspecError, match=message):
        LLM(folder)


def compressed(format="float-quantized", targets=("Linear",), **weights):
    group = {"targets": list(targets), "weights": quantizers.FP8 | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"g": group}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method .*'bitsandbytes'"),
        ({"quant_method": "gptq", "dynamic": {"+:.*up_proj": {"bits": 2}}}, "up_proj: .* not 2"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "not 'NVFP4'"),
        ({"quant_method": "modelopt", "config_groups": {"a": {}}}, "quant_algo"),
        ({"bits": 4, "group_size": 64}, "MLX"),
        ({"quant_method": "gptq", "bits": 3}, "4 or 8, not 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "fp8", "weight_block_size": 128}, "two sizes"),
        (compressed("nvfp4-pack-quantized"), "nvfp4"),
        (compressed(num_bits=4), "must be 8, not 4"),
        (compressed(strategy="tensor_group"), "tensor_group"),
        (compressed(targets=["re:("]), "not a pattern"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("fp8", "must be an object"),
    ],
)
def test_an_unsupported_scheme_is_named_with_its_file(model_copy, config, message):
    tiny.edit_config(model_copy, quantization_config=config)
    with pytest.raises(JspecError, match=f"config.json: .*{message}"):
        LLM(model_copy)


def test_a_quantized_checkpoint_is_not_quantized_again(model_copy):
    tiny.edit_config(model_copy, quantization_config=compressed())
    with pytest.raises(JspecError, match="already quantized"):
        LLM(model_copy, quantization="int8")


@pytest.mark.parametrize(
    ("config", "qweight", "zeros"),
    [
        ({"quant_method": "gptq"}, np.full((1, 8), 0x76543210), 0x66666666),
        ({"quant_method": "gptq", "format": "gptq_v2"}, np.full((1, 8), 0x76543210), 0x77777777),
        ({"quant_method": "awq"}, np.full((8, 1), 0x75316420), 0x77777777),
    ],
)
def test_known_words_hold_0_to_7(tmp_path, config, qweight, zeros):
    from safetensors.numpy import save_file

    from jspec.checkpoints.hub import locate
    from jspec.checkpoints.quantization.choice import choose_scheme
    from jspec.checkpoints.tensors import Tensors

    words = {"x.qweight": qweight.astype("int32"), "x.qzeros": np.array([[zeros]], "int32")}
    save_file(words | {"x.scales": np.ones((1, 8), "float16")}, tmp_path / "model.safetensors")
    tiny.write_json(tmp_path / "config.json", {"quantization_config": config})
    source = locate(tmp_path, "model")
    matrix = choose_scheme(source).read(Tensors.of(source), "x", 8, 8, jnp.float32)
    rows = matrix.rows(jnp.arange(8))
    along_inputs = rows if config["quant_method"] == "gptq" else rows.T
    assert along_inputs.tolist() == [list(range(-7, 1))] * 8


@pytest.mark.parametrize("zeros", [0x77777777, 0x88888888, None])
def test_symmetric_gptq_has_the_zero_point_8_whatever_it_stores(zeros):
    from jspec.checkpoints.quantization.gptq import Gptq
    from jspec.checkpoints.tensors import Given, Tensors

    stored = {"x.qweight": np.full((1, 8), 0x76543210, "int32"), "x.scales": np.ones((1, 8), "f2")}
    stored |= {"x.qzeros": np.array([[zeros]], "uint32").view("int32")} if zeros else {}
    tensors = Tensors({name: Given(x) for name, x in stored.items()}, "")
    matrix = Gptq({"sym": True}, lambda _: []).read(tensors, "x", 8, 8, jnp.float32)
    assert (matrix.rows(jnp.arange(8)).tolist(), list(tensors)) == ([list(range(-8, 0))] * 8, [])


@pytest.mark.oracle
def test_gptqmodels_dynamic_gives_modules_their_own_bits(model, quantized, tmp_path):
    import torch
    from safetensors.numpy import load_file

    folders = [
        shutil.copytree(x, tmp_path / str(i)) for i, x in enumerate(quantized(model, "gptq"))
    ]
    for folder, wide in zip(folders, quantized(model, "gptq 8-bit"), strict=True):
        own = {k: x for k, x in load_file(wide / "model.safetensors").items() if ".0.mlp.up" in k}
        tiny.edit_tensors(folder, lambda tensors, own=own: tensors.update(own))
    dynamic = {"-:.*k_proj": {}, r"+:.*\.0\.mlp\.up_proj": {"bits": 8}, ".*up_proj": {"bits": 4}}
    # As AutoGPTQ did at first, describe it only in a file of its own.
    tiny.edit_config(folders[0], quantization_config=None)
    tiny.write_json(folders[0] / "quantize_config.json", {"group_size": 16, "dynamic": dynamic})
    expected = transformers_model(folders[1])(torch.tensor(IDS)).logits
    np.testing.assert_allclose(
        model_logits(Checkpoint.open(folders[0]).load(), IDS), expected, atol=1e-4
    )


@pytest.mark.oracle
def test_modelopts_own_file_is_read(model, quantized, tmp_path):
    import torch

    folder, twin = quantized(model, "fp8 static")
    tiny.edit_config(
        folder := shutil.copytree(folder, tmp_path / "model"), quantization_config=None
    )
    written = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    tiny.write_json(folder / "hf_quant_config.json", {"producer": {}, "quantization": written})
    expected = transformers_model(twin)(torch.tensor(IDS)).logits
    np.testing.assert_allclose(
        model_logits(Checkpoint.open(folder).load(), IDS), expected, atol=1e-4
    )
    tiny.edit_config(folder, "hf_quant_config.json", quantization={"quant_algo": "NVFP4"})
    with pytest.raises(JspecError, match=r"hf_quant_config\.json: .* not 'NVFP4'"):
        Checkpoint.open(folder)
