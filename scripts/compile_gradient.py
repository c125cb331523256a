"""Compile the gradient of `functional.logprobs` for Llama-3.1-8B on an H100. See `chips.py`.

It prints the compiler's figures for one row, and fails if scratch memory could hold every layer's
MLP activations, as it must without recomputation.
"""

import chips  # isort: skip

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import typer
from deployments import Abstract
from jax.sharding import SingleDeviceSharding
from model_shapes import LLAMA_3_1_8B
from zeros import Zeros

from jspec.checkpoints.builder import Builder
from jspec.checkpoints.locations import by_leaf
from jspec.checkpoints.tensors import Given
from jspec.decoding import scoring
from jspec.decoding.programs import ModelDef
from jspec.decoding.state import Models
from jspec.drafters.base import Drafter
from jspec.families import model_config
from jspec.families.common.assembly import build_decoder
from jspec.loading.placement import Place
from jspec.loading.updates import held

TRAINED = {"Every tensor": ("",), "q_proj and v_proj": ("q_proj.weight", "v_proj.weight")}


def main(tokens: int = 4096) -> None:
    config = model_config(LLAMA_3_1_8B)
    builder = Builder(Zeros(), jnp.bfloat16, None, Abstract())
    verifier = build_decoder(config, builder)
    locations = by_leaf(builder.locations, verifier)
    model, weights = ModelDef.of(Models(verifier, Drafter(config.vocab_size)))
    model = replace(model, platform="gpu")
    device = SingleDeviceSharding(chips.BY_NAME["h100"].devices(1)[0])
    shaped = partial(jax.ShapeDtypeStruct, sharding=device)

    def total(arrays: Any, weights: Any, ids: Any) -> Any:
        of_verifier, _ = held(model, model.structure.unflatten(weights))
        tensors = {name: Given(x) for name, x in arrays.items()}
        place = Place(None, weights)
        parts = dict(of_verifier.parts(locations, tensors, place, lambda _, x, y: x.laid_out(y)))
        lengths = jnp.full(1, tokens)
        return scoring.whole_pass(model, weights, parts, ids, lengths, scoring.next_logprobs).sum()

    print("| Trained | Arguments, GB | Gradients, GB | Scratch, GB |\n|---|---|---|---|")
    for name, endings in TRAINED.items():
        arrays = {
            x: shaped(at.shape, jnp.bfloat16) for x, at in locations.items() if x.endswith(endings)
        }
        inputs = (tuple(shaped(x.shape, x.dtype) for x in weights), shaped((1, tokens), jnp.int32))
        memory: Any = jax.jit(jax.grad(total)).lower(arrays, *inputs).compile().memory_analysis()
        scratch = memory.temp_size_in_bytes
        sizes = (memory.argument_size_in_bytes, memory.output_size_in_bytes, scratch)
        print(f"| {name} | {' | '.join(f'{x / 1e9:.2f}' for x in sizes)} |", flush=True)
        if scratch > 4 * config.num_layers * tokens * 2 * config.feed_forward.width:
            raise SystemExit("The backward pass keeps the layers' activations.")


if __name__ == "__main__":
    typer.run(main)
