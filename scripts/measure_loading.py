"""Measure the peak memory of loading a synthetic checkpoint of about 4 GB, in a fresh process.

On a CPU the device's memory is the host's, so the peak includes the weights themselves.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

VOCAB = 128_256
HIDDEN = 2048
INNER = 8192
KEYS = 512
LAYERS = 24
CONFIG = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
LAYER = {
    "input_layernorm": (HIDDEN,),
    "post_attention_layernorm": (HIDDEN,),
    **{f"self_attn.{x}_proj": (HIDDEN if x in "qo" else KEYS, HIDDEN) for x in "qkvo"},
    **{f"mlp.{x}_proj": (INNER, HIDDEN) for x in ("gate", "up")},
    "mlp.down_proj": (HIDDEN, INNER),
}
# Linux's high-water mark starts afresh in a new program, where `getrusage` keeps the parent's.
LOAD = """
import re, sys, time, jax
from jspec.families.checkpoint import Checkpoint
started = time.perf_counter()
model = jax.block_until_ready(Checkpoint.open(sys.argv[1], quantization=sys.argv[2] or None).load())
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
weights = sum(x.nbytes for x in jax.tree.leaves(model))
print(weights, 1024 * int(peak), time.perf_counter() - started)
"""


def write_checkpoint(folder: Path) -> int:
    """Write a shard for each layer, and return the size of them all."""
    table = (VOCAB, HIDDEN)
    shards: list[dict[str, tuple[int, ...]]] = [
        {"model.embed_tokens": table, "lm_head": table, "model.norm": (HIDDEN,)},
        *({f"model.layers.{i}.{name}": x for name, x in LAYER.items()} for i in range(LAYERS)),
    ]
    files: dict[str, str] = {}
    for number, shapes in enumerate(shards):
        tensors = {f"{name}.weight": np.ones(x, jnp.bfloat16) for name, x in shapes.items()}
        save_file(tensors, folder / f"model-{number}.safetensors")
        files |= dict.fromkeys(tensors, f"model-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        stored = write_checkpoint(Path(folder))
        print(f"{stored / 1e9:.2f} GB of files\n")
        print("| Quantization | Weights, GB | Peak, GB | Over the files | Seconds |")
        print("|---|---|---|---|---|")
        for quantization in ("", "int8"):
            output = subprocess.check_output([sys.executable, "-c", LOAD, folder, quantization])
            weights, peak, seconds = map(float, output.split())
            sizes = f"{weights / 1e9:.2f} | {peak / 1e9:.2f} | {peak / stored:.2f}x"
            print(f"| {quantization or 'none'} | {sizes} | {seconds:.0f} |")


if __name__ == "__main__":
    main()
