"""Shards, pickles and the hub."""

import json
import os
import pickle
import re
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import errors
from safetensors.numpy import load_file, save_file

from jspec import LLM, JspecError
from jspec.api.llm import engine_of
from jspec.checkpoints import tensors, torch_file
from jspec.checkpoints.stored import Stored
from jspec.cli.main import run
from jspec.families.checkpoint import Checkpoint
from tests import quantizers, tiny

PICKLED_HEAD = Path(__file__).parents[1] / "fixtures" / "heads" / "eagle1"
ITS_MODEL = PICKLED_HEAD.with_name("verifier")


@pytest.fixture
def sharded(model_copy):
    whole = load_file(model_copy / "model.safetensors")
    (model_copy / "model.safetensors").unlink()
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(sorted(whole))}
    for file in set(files.values()):
        save_file({name: x for name, x in whole.items() if files[name] == file}, model_copy / file)
    tiny.write_json(model_copy / "model.safetensors.index.json", {"weight_map": files})
    return model_copy


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x.unlink(), "has no part-1.safetensors, which .*index.json lists"),
        (lambda x: os.truncate(x, x.stat().st_size - 1), "part-1.safetensors: it is cut short"),
        (lambda x: x.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda x: shutil.copy(x.with_stem("part-0"), x), "part-1.safetensors holds none"),
    ],
)
def test_a_damaged_shard_is_named(sharded, damage, message):
    damage(sharded / "part-1.safetensors")
    with pytest.raises(JspecError, match=message):
        LLM(sharded)


@pytest.mark.parametrize("listed", [{"x": "../model.safetensors"}, {"x": 1}, [], None])
def test_an_index_lists_only_files_beside_it(sharded, listed):
    tiny.edit_config(sharded, "model.safetensors.index.json", weight_map=listed)
    with pytest.raises(JspecError, match=r"weight_map in .*index\.json"):
        LLM(sharded)


def test_the_index_decides_where_a_tensor_is(model_copy):
    whole, norm = load_file(model_copy / "model.safetensors"), "model.norm.weight"
    more = {"mtp.fc.weight": np.ones(1), norm: 2 * whole[norm]}
    save_file(more, model_copy / "model_mtp.safetensors")
    for file, factor in (("model.safetensors", 1), ("model_mtp.safetensors", 2)):
        places = dict.fromkeys(whole, "model.safetensors") | {norm: file}
        places["mtp.fc.weight"] = "model_mtp.safetensors"
        tiny.write_json(model_copy / "model.safetensors.index.json", {"weight_map": places})
        found = Checkpoint.open(model_copy).tensors()
        assert "mtp.fc.weight" in found
        np.testing.assert_array_equal(found.peek(norm).read(), factor * whole[norm])
    del places[norm]
    tiny.write_json(model_copy / "model.safetensors.index.json", {"weight_map": places})
    with pytest.raises(JspecError, match=r"norm\.weight is in both .* and model_mtp"):
        LLM(model_copy)
    (model_copy / "model_mtp.safetensors").unlink()
    with pytest.raises(JspecError, match="has no model_mtp"):
        LLM(model_copy)


def test_a_load_shows_progress_and_holds_little_on_the_host(sharded, monkeypatch, capsys):
    import jax

    monkeypatch.setattr(tensors, "BAR", tensors.BAR | {"disable": False, "delay": 0, "leave": True})
    # A CPU may adopt an aligned array instead of copying it, as an accelerator must.
    monkeypatch.setattr(jax, "device_put", lambda tree: jax.tree.map(np.shape, tree))
    checkpoint = Checkpoint.open(sharded)
    checkpoint.load()
    assert "Loading the model: 100%" in capsys.readouterr().err
    sizes, read = [], Stored.read

    def watched(stored):
        domain = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        arrays = tracemalloc.take_snapshot().filter_traces([domain]).traces
        sizes.append(sum(x.size for x in arrays if x.size > 1000))  # and not lists of row numbers
        return read(stored)

    monkeypatch.setattr(Stored, "read", watched)
    tracemalloc.start()
    checkpoint.load()
    tracemalloc.stop()
    assert 0 < max(sizes) <= 4 * tiny.INNER * tiny.HIDDEN  # the other part of a joined matrix


@pytest.mark.oracle
def test_a_pickle_reads_as_torch_reads_it(tmp_path):
    import torch

    flat = torch.randn(100)
    state = torch.nn.Linear(3, 2).state_dict()  # an OrderedDict with `_metadata`
    state |= {"view": flat[10:34].view(4, 6), "strided": flat.view(10, 10).T[2:5, ::3]}
    state |= {"parameter": torch.nn.Parameter(flat[:3]), "one": flat[7], "none": flat[:0]}
    types = ["bfloat16", "float16", "float64", "float8_e4m3fn", "int8", "int32", "int64", "bool"]
    state |= {name: (5 * flat[:9]).to(getattr(torch, name)) for name in types}
    torch.save(state, tmp_path / "any name.bin")
    stored = torch_file.index(tmp_path / "any name.bin")
    assert list(stored) == list(state)
    for name, tensor in state.items():
        assert stored[name].dtype == str(tensor.dtype).removeprefix("torch.")
        np.testing.assert_array_equal(stored[name].read().astype(float), tensor.data.double())


@pytest.fixture
def pickled(tmp_path):
    model = shutil.copytree(ITS_MODEL, tmp_path / "model")
    tiny.write_tokenizer(model)
    return model, shutil.copytree(PICKLED_HEAD, tmp_path / "head")


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in entries.items():
            archive.writestr(name, change(name, data))


def test_a_pickles_code_never_runs(pickled, tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (model, head), code = pickled, pickle.dumps({"fc.weight": Runs()})
    rewrite(head / "pytorch_model.bin", lambda name, x: code if name.endswith(".pkl") else x)
    with pytest.raises(JspecError, match=r"pytorch_model\.bin: it asks to run \w+\.mkdir"):
        LLM(model, drafter=head)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: os.truncate(x, x.stat().st_size // 2), "cut short"),
        (lambda x: rewrite(x, lambda n, data: data[:-2] if "data/" in n else data), "past the end"),
        (lambda x: rewrite(x, lambda n, data: data[:99] if ".pkl" in n else data), ""),
        (lambda x: rewrite(x, lambda n, _: pickle.dumps({"step": 1})), "big-endian"),
    ],
)
def test_a_damaged_pickle_is_named(pickled, damage, message):
    model, head = pickled
    damage(head / "pytorch_model.bin")
    with pytest.raises(JspecError, match=f"Could not read .*pytorch_model.bin: .*{message}"):
        LLM(model, drafter=head)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Stand in for the hub's client. Return the repositories that it serves."""
    repositories = {}

    def download(repo_id, allow_patterns, revision="commit", **_):
        repository = repositories[repo_id]
        if isinstance(repository, dict):  # by revision
            repository = repository.get(revision, errors.RevisionNotFoundError)
        if isinstance(repository, type):
            raise repository.__new__(repository)
        folder = tmp_path / "cache" / repo_id / revision
        folder.mkdir(parents=True, exist_ok=True)
        names = os.listdir(repository)
        for name in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            shutil.copy(repository / name, folder)
        return str(folder)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return repositories


def downloaded(tmp_path):
    return {path.name for path in tmp_path.glob("cache/*/*/*/*") if path.suffix != ".json"}


def test_only_the_weights_that_are_read_are_downloaded(hub, sharded, tmp_path):
    for spare in ("pytorch_model.bin", "consolidated.safetensors", "optimizer.pt"):
        (sharded / spare).touch()
    hub["a/model"] = sharded
    LLM("a/model")
    assert downloaded(tmp_path) == {"part-0.safetensors", "part-1.safetensors"}


@pytest.mark.oracle
@pytest.mark.slow
def test_bench_takes_an_fp8_model_and_a_pickled_head_from_the_hub(hub, pickled, tmp_path, capsys):
    """The formats of RedHatAI's FP8-dynamic Llama and of yuhuili's EAGLE head."""
    model, hub["a/head"] = pickled
    skip = ("embed_tokens", "lm_head")
    hub["a/model"], _ = quantizers.quantize(model, tmp_path / "fp8", "fp8 dynamic", skip)
    config = json.loads((hub["a/model"] / "config.json").read_text())["quantization_config"]
    del config["config_groups"]["group_0"]["format"]  # as releases of 2024 wrote it
    config |= {"format": "naive-quantized", "quantization_status": "frozen", "ignore": ["lm_head"]}
    config["sparsity_config"] = {"format": "dense", "global_sparsity": 0.01}
    tiny.edit_config(hub["a/model"], quantization_config=config, dtype=None, torch_dtype="bfloat16")
    (hub["a/model"] / "tokenizer_config.json").unlink()
    (tmp_path / "mt_bench.jsonl").write_text('{"question_id": 1, "turns": ["ABC", "D"]}\n')
    flags = ["--num-draft-tokens", "5", "--prompts", str(tmp_path / "mt_bench.jsonl")]
    assert run(["bench", "--model", "a/model", "--drafter", "a/head", *flags]) == 0
    out = capsys.readouterr().out
    assert "a/model with FP8 compressed-tensors weights in bfloat16" in out
    assert "EAGLE-1 head (a/head) reading the final state" in out
    assert re.search(r"Acceptance by position +(\d\.\d\d ?){5}\n", out)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError, "drafter 'a/head' is gated"),
        (errors.RepositoryNotFoundError, "Unknown drafter 'a/head'"),
        (ConnectionError, "Could not download the drafter 'a/head'"),
    ],
)
def test_a_bad_hub_id_is_named_before_any_weights_are_downloaded(
    hub, model, tmp_path, error, message
):
    hub["a/model"], hub["a/head"] = model, error
    with pytest.raises(JspecError, match=message):
        LLM("a/model", drafter="a/head")
    assert not downloaded(tmp_path)


def test_revisions_choose_the_files_of_the_model_and_the_drafter(hub, model, tmp_path):
    hub["a/model"] = {"commit": model, "v1": tiny.write_model(tmp_path / "v1", seed=1)}
    hub["a/head"] = {"v2": tiny.write_head(tmp_path / "v2", range(9))}
    llm = LLM("a/model", revision="v1", drafter="a/head", drafter_revision="v2")
    assert (
        engine_of(llm).models.verifier.digest() == Checkpoint.open(tmp_path / "v1").load().digest()
    )
    assert "a/model@v1 " in repr(llm) and "(a/head@v2)" in repr(llm)
    flags = ["--model=a/model", "--revision=v1", "--drafter=a/head", "--drafter-revision=v2"]
    assert run(["export", *flags, f"--out={tmp_path / 'out'}"]) == 0
    with pytest.raises(JspecError, match="model 'a/model' has no revision 'v3'"):
        LLM("a/model", revision="v3")


@pytest.mark.parametrize(
    "lacking", ["original/tokenizer.model", "vocab.json", "generation_config.json"]
)
def test_offline_a_cache_needs_only_the_files_that_transformers_needs(
    model, tmp_path, monkeypatch, lacking
):
    """The client keeps a list of a repository's files, and compares its cache with that."""
    from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

    repository, commit = tmp_path / "models--a--model", "a" * 40
    shutil.copytree(model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    files = {name: TreeCacheEntry(size=1, blob_id=commit) for name in (*os.listdir(model), lacking)}
    write_tree_cache(str(repository), commit, files)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    if lacking == "generation_config.json":  # Without it, the model would sample differently.
        with pytest.raises(JspecError, match="Could not download"):
            LLM("a/model")
    else:
        assert "a/model" in repr(LLM("a/model"))
