"""transformers, llama.cpp and another jspec, greedy, behind the interface of `timing.Mode`."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

from comparison.inputs import SMALL_MODEL
from comparison.timing import Answers, Mode, Prompts
from jspec import LLM
from jspec.api.llm import engine_of
from jspec.checkpoints.hub import read_json
from jspec.checkpoints.tensors import Tensors
from jspec.cpu.library import thread_count
from jspec.families.checkpoint import Checkpoint
from pallas_kernels.user_cache import cache_folder

LOOKUP_TOKENS = 10  # the value in transformers' guide to prompt lookup
# The fastest, on other prompts, of: 1 or 2 threads, flash attention or not, n-grams of (3, 3),
# (2, 3) or (4, 7), and 3, 5 or up to 7 drafts from a model.
LLAMA_ON_CPU = ["--gpu-layers", 0, "--flash-attn", "on"]
LLAMA_NGRAMS = [
    *("--spec-type", "ngram-simple"),
    *("--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 3),
]
LLAMA_DRAFTING = ["--spec-type", "draft-simple", "--spec-draft-n-max", 7, "--spec-draft-p-min", 0.5]


def transformers_modes(llm: LLM, max_tokens: int, batch: int = 1) -> dict[str, Mode]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    end = min(engine_of(llm).setup.reader.end_token_ids)
    folder = engine_of(llm).setup.checkpoint.source.folder
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(
        device
    )

    def mode(lookup: int | None) -> Mode:
        def answer(prompts: Prompts) -> Answers:
            found = []
            for start in range(0, len(prompts), batch):
                group = prompts[start : start + batch]
                width = max(map(len, group))
                ids = torch.tensor([[-1] * (width - len(x)) + x for x in group], device=device)
                rows = model.generate(
                    ids.clamp(min=0),
                    attention_mask=(ids >= 0).long(),
                    do_sample=False,
                    max_new_tokens=max_tokens,
                    prompt_lookup_num_tokens=lookup,
                    pad_token_id=end,
                )
                found += rows[:, width:].tolist()
            return Answers([row[: row.index(end) + 1] if end in row else row for row in found])

        return answer

    return {"transformers": mode(None), "transformers lookup": mode(LOOKUP_TOKENS)}


def sorted_by_length(mode: Mode) -> Mode:
    """Let prompts of like length share a batch, which spares it most of the padding."""

    def answer(prompts: Prompts) -> Answers:
        order = np.argsort([len(x) for x in prompts], kind="stable")
        found = mode([prompts[index] for index in order]).token_ids
        return Answers([found[index] for index in np.argsort(order)])

    return answer


@contextmanager
def other_checkout(folder: Path, drafter: str | None, max_tokens: int) -> Iterator[Mode]:
    """Run another version of jspec through its public API, in a process that waits its turn."""
    program = f"""
import json, sys, jspec
llm = jspec.LLM({SMALL_MODEL!r}, drafter={drafter!r}, max_num_seqs=1, max_model_len=1024)
llm.warmup()
for line in sys.stdin:
    params = jspec.SamplingParams(temperature=0, max_tokens={max_tokens})
    print(json.dumps([x.token_ids for x in llm.generate(json.loads(line), params)]), flush=True)
"""
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], cwd=folder, **pipes) as child:

        def answer(prompts: Prompts) -> Answers:
            assert child.stdout
            print(json.dumps(prompts), file=child.stdin, flush=True)
            return Answers(json.loads(child.stdout.readline()))

        yield answer


def gguf_file(name: str, kind: str) -> Path:
    """Return a SmolLM2 model with matrices of that kind. It is kept, since writing is slow."""
    path = cache_folder("gguf") / f"{name.rpartition('/')[2]}-{kind}.gguf"
    if not path.exists():
        _write_gguf(Checkpoint.open(name), kind, unfinished := path.with_suffix(".part"))
        unfinished.replace(path)
    return path


def q4_0_file(name: str, server: str) -> Path:
    """Quantize with the `llama-quantize` beside the server, which gives the LM head more bits."""
    source = gguf_file(name, "F16")
    if not (path := source.with_name(source.name.replace("F16", "Q4_0"))).exists():
        unfinished = path.with_suffix(".part")
        command = [Path(server).with_name("llama-quantize"), source, unfinished, "Q4_0"]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        unfinished.replace(path)
    return path


def rounded_as_q4_0(name: str) -> dict[str, np.ndarray]:
    """Return a SmolLM2 model's matrices as Q4_0 holds them, with its table in Q8_0."""
    import gguf

    tensors = Tensors.of(Checkpoint.open(name).source)
    rounded = {}
    for key in [x for x in tensors if len(tensors.shape(x)) == 2]:
        kind = gguf.GGMLQuantizationType["Q8_0" if "embed" in key else "Q4_0"]
        array = tensors.read(key, *tensors.shape(key)).astype(np.float32)
        rounded[key] = gguf.dequantize(gguf.quantize(array, kind), kind).astype(jnp.bfloat16)
    return rounded


def _write_gguf(checkpoint: Checkpoint, kind: str, path: Path) -> None:
    import gguf

    source = checkpoint.source
    config = checkpoint.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_layers)
    writer.add_context_length(config.max_positions)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.feed_forward.width)
    writer.add_head_count(config.attention.heads.queries)
    writer.add_head_count_kv(config.attention.heads.keys)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_freq_base(read_json(source.config_file)["rope_theta"])
    bpe = read_json(source.folder / "tokenizer.json")["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in bpe["merges"]])
    writer.add_eos_token_id(min(checkpoint.end_token_ids))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_layers)
    tensors = Tensors.of(source)
    stored = gguf.GGMLQuantizationType[kind]
    for name in tensors:
        array = tensors.read(name, *tensors.shape(name)).astype(np.float32)
        if ".q_proj." in name or ".k_proj." in name:  # It rotates neighbouring channels.
            halves = array.reshape(-1, 2, config.attention.heads.dim // 2, config.hidden_size)
            array = halves.swapaxes(1, 2).reshape(array.shape)
        own = str(names.get_name(name, try_suffixes=[".weight"]))
        if array.ndim == 1:
            writer.add_tensor(own, array)
        else:
            writer.add_tensor(own, gguf.quantize(array, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_cpp(program: str, model: Path, max_tokens: int, *options: object) -> Iterator[Mode]:
    """Run `llama-server` on loopback, so that it can take turns with the others."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def ask(method: str, path: str, body: object = None) -> Any:
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(method, path, body and json.dumps(body))  # type: ignore[arg-type]
            return json.load(connection.getresponse())

    def ready() -> bool:
        with suppress(OSError):
            return ask("GET", "/health").get("status") == "ok"
        return False

    def answer(prompts: Prompts) -> Answers:
        body = {"n_predict": max_tokens, "temperature": 0, "samplers": ["top_k"], "top_k": 1}
        body |= {"cache_prompt": False, "return_tokens": True}
        replies = [ask("POST", "/completion", body | {"prompt": x}) for x in prompts]
        if errors := [x["error"] for x in replies if "error" in x]:
            raise SystemExit(f"{program} failed: {errors[0]}")
        return Answers([x["tokens"] for x in replies])

    flags = ["--model", model, "--host", "127.0.0.1", "--port", port, "--ctx-size", 1024, *options]
    flags += ["--parallel", 1, "--threads", thread_count(), "--cache-ram", 0, "--log-disable"]
    flags += LLAMA_ON_CPU if jax.default_backend() == "cpu" else ["--gpu-layers", 999]
    with subprocess.Popen([program, *map(str, flags)], stderr=subprocess.DEVNULL) as server:
        try:
            while not ready():
                if server.poll() is not None:
                    raise SystemExit(f"{program} ended with status {server.returncode}.")
                time.sleep(0.1)
            yield answer
        finally:
            server.kill()
