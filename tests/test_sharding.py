"""Sharded runs against the one-device run, in float32, on simulated devices."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from jspec import LLM, JspecError
from jspec.checkpoints.shards import Shards
from jspec.cli.main import run
from tests import quantizers, quarot, tiny, tiny_hybrid, tiny_vision
from tests.families.configs import save_with_transformers
from tests.helpers import tiered
from tests.sharded import compare, launch, outputs, rollouts

OVER_8 = {"tensor_parallel_size": 8}


def family(folder, name, **changes):
    save_with_transformers(folder, name, **changes)
    tiny.write_tokenizer(folder)
    return folder


@pytest.mark.slow
@pytest.mark.wheel
@pytest.mark.parametrize("kernels", ["cpu", "xla"])
def test_eight_devices_share_two_key_heads(model, trained_head, kernels):
    (report,) = compare(OVER_8, model=model, drafter=trained_head, kernels=kernels, learns=True)
    assert sum(accepted for _, accepted in report["outputs"]) > 10
    assert report["weights"] == report["cache"] == 1 / 8


@pytest.mark.parametrize(
    "options", tiered([{"drafter": "self"}, {"quantization": "int4"}], slow=[{"drafter": "self"}])
)
def test_four_bits_at_load_over_a_mesh(model, options):
    compare(
        {"mesh": {"model": 2, "data": 2}},
        model=model,
        **{"drafter": "ngram"} | options,
        learns=True,
    )


@pytest.mark.sweep
def test_a_quarot_build_is_corrected_over_a_mesh(model_copy, tmp_path):
    tiny.edit_tensors(model_copy, lambda tensors: tensors.pop("lm_head.weight"))
    head = tiny.write_head(tmp_path / "head", range(0, tiny.VOCAB, 2), fc_norm=True)
    slim = quarot.write(model_copy, tmp_path / "slim")
    compare({"tensor_parallel_size": 2}, model=slim, drafter=head)


@pytest.mark.slow
def test_two_processes_give_the_same_ids(model, trained_head, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    mesh = {"mesh": {"model": 4, "data": 2}}
    first, second = compare(mesh, processes=2, model=model, drafter=trained_head)
    assert first["unseeded"] == second["unseeded"]
    assert (first["weights"], first["cache"]) == (1 / 4, 1 / 8)
    assert not list(tmp_path.iterdir())  # A kept program would hang the next run.


@pytest.mark.sweep
def test_two_processes_agree_on_adaptive_trees_in_a_batch_that_shrinks(model, trained_head):
    expected = [ids for ids, _ in outputs(LLM(model, drafter=None), guided=True)]
    options = {"model": model, "drafter": trained_head, "max_num_seqs": 4, "max_model_len": 256}
    first, second = launch(2, mesh={"model": 4, "data": 2}, warm=True, **options)
    assert first == second
    assert first["rollouts"] == rollouts(LLM(model, drafter=None))
    assert [ids for ids, _ in first["outputs"]] == expected


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("name", "processes"), tiered([("minimax", 2), ("qwen3 experts", 1)], slow=[("minimax", 2)])
)
def test_experts_are_shared_out(tmp_path, name, processes):
    sizes = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 8}
    model = family(tmp_path / "model", name, **sizes)
    head = tiny.write_head(tmp_path / "head", range(0, tiny.VOCAB, 2))
    report, *_ = compare(OVER_8, processes, model=model, drafter=head, kernels="xla")
    assert report["weights"] == pytest.approx(1 / 8, rel=0.05)  # Each device has the routers.
    stored = sum(path.stat().st_size for path in model.glob("*.safetensors"))
    assert report["bytes"] < 1.1 * stored


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("scheme", "drafter", "devices"),
    tiered(
        [("w4a16 asymmetric", "eagle1", 8), ("fp8 block", "model", 3), ("int8", "eagle3", 4)],
        slow=[("w4a16 asymmetric", "eagle1", 8)],
    ),
)
def test_quantized_weights_are_cut_anywhere(tmp_path, scheme, drafter, devices):
    model, options = family(tmp_path / "model", "qwen2", max_shard_size="1GB"), {}
    if scheme == "int8":
        options = {"quantization": "int8", "drafter_quantization": "int8"}
    else:
        model, _ = quantizers.quantize(model, tmp_path / "quantized", scheme)
    drafters = {
        "eagle1": tiny.write_eagle1(tmp_path / "1"),
        "eagle3": tiny.write_head(tmp_path / "3", range(0, tiny.VOCAB, 2)),
        "model": model,
    }
    compare({"tensor_parallel_size": devices}, model=model, drafter=drafters[drafter], **options)


@pytest.mark.sweep
@pytest.mark.oracle
def test_images_reach_a_sharded_model(tmp_path):
    model = tiny_vision.save(tiny_vision.new_model(), tmp_path / "model")
    tiny_vision.noise(60, 40).save(tmp_path / "a.png")
    compare({"mesh": {"data": 2, "model": 2}}, image=tmp_path / "a.png", model=model)


@pytest.mark.parametrize("devices", range(1, 13))
@pytest.mark.parametrize(("queries", "keys"), [(9, 3), (28, 4), (48, 8), (4, 2), (5, 5), (7, 1)])
def test_each_query_head_lies_once_beside_its_key_head(devices, queries, keys):
    class Many(Shards):
        count = devices

    of_queries, of_keys = Many().heads(queries, keys)
    assert sorted(of_queries[of_queries >= 0]) == list(range(queries))
    beside = np.repeat(of_keys, of_queries.shape[1] // of_keys.shape[1], axis=1)
    assert (of_queries // (queries // keys) == beside)[of_queries >= 0].all()
    assert len(set(np.bincount(of_keys[of_keys >= 0]))) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 2}, r"With 1 device\(s\), tensor_parallel_size .* not 2"),
        ({"tensor_parallel_size": 1, "mesh": ["model"]}, "not both"),
        ({"mesh": 8}, "must be a jax.sharding.Mesh"),
        ({"mesh": ["data"]}, 'needs the axis "model"'),
        ({"mesh": ["model", "stage"]}, "stage"),
    ],
)
def test_a_mesh_that_cannot_serve_is_refused(model, options, message):
    if isinstance(names := options.get("mesh"), list):
        options = options | {"mesh": Mesh(np.reshape(jax.devices(), [1] * len(names)), names)}
    with pytest.raises(JspecError, match=message):
        LLM(model, **options)


def test_the_flag_reaches_the_mesh(model, capsys):
    assert run(["generate", "Hi", "--model", str(model), "--tensor-parallel-size", "2"]) == 1
    assert "With 1 device(s)" in capsys.readouterr().err


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("name", "shards"), tiered([("moe", 2), ("next", 2), ("dense", 4)], slow=[("moe", 2)])
)
def test_recurrent_layers_and_an_mtp_head_are_shared_out(tmp_path, name, shards):
    """With 4 shards, half of them hold only padding for the 2 key heads."""
    mesh = {"mesh": {"model": shards, "data": 8 // shards}}
    compare(mesh, model=tiny_hybrid.write(tmp_path, name), drafter="mtp", learns=True)
