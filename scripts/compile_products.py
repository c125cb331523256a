"""Compile full-size experts and quantized matrices for H100, and lower them for TPU.

Each runs in a loop, as in decoding. It fails if it lacks a kernel or an FP8 product, if a kernel
spills a register, or if its scratch memory could hold expanded weights. See `chips.py`.
"""

import chips  # isort: skip

import itertools
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import compile_ops
import jax
import jax.numpy as jnp
import typer
from jax import Array, lax
from model_shapes import LLAMA_3_1_8B, MINIMAX_M2_5, QWEN3_30B_A3B

from jspec.checkpoints.config import model_config
from jspec.models.config import DecoderConfig
from jspec.models.experts import Experts
from jspec.models.kernels import Kernels
from jspec.models.layers import Linear, Mlp, RMSNorm
from jspec.models.matrices import Dense, Quantized, Weight
from pallas_kernels.products import FP8

H100, TPU = chips.chosen(["h100"]) + chips.chosen(["v6e"])
BFLOAT16, GROUP = jnp.dtype(jnp.bfloat16), 128
FEW, MANY = 4, 256  # With far more tokens, activations alone would pass the limit on scratch.
TOKENS = [FEW, MANY]


def plain(*shape: int) -> Weight:
    return Dense(jnp.zeros(shape, BFLOAT16))


def fp8(*shape: int, group: int | None = None) -> Weight:
    *outputs, inputs = shape
    scales = jnp.zeros((*outputs, inputs // (group or inputs)))
    return Quantized(jnp.zeros(shape, FP8), scales, None, None, inputs, group or inputs, BFLOAT16)


def block_fp8(*shape: int) -> Weight:
    return fp8(*shape, group=GROUP)


def four_bits(*shape: int) -> Weight:
    *outputs, inputs = shape
    codes, scales = jnp.zeros((*outputs, inputs // 2), "u1"), jnp.zeros((*outputs, inputs // GROUP))
    return Quantized(codes, scales, scales.astype(jnp.int8), None, inputs, GROUP, BFLOAT16)


def mlp(store: Callable[..., Weight], hidden: int, width: int, *experts: int) -> Mlp:
    shapes = (*experts, 2 * width, hidden), (*experts, hidden, width)
    return Mlp(*(Linear([store(*shape)]) for shape in shapes))


class Layer(NamedTuple):
    name: str
    store: Callable[..., Weight]
    config: DecoderConfig

    def build(self) -> Mlp | Experts:
        hidden, experts = self.config.hidden_size, self.config.experts
        if experts is None:
            return mlp(self.store, hidden, self.config.intermediate_size)
        router = Dense(jnp.zeros((experts.count, hidden)))
        stack = mlp(self.store, hidden, experts.width, experts.count)
        return Experts(experts, RMSNorm(jnp.ones(hidden), 1e-6), router, None, stack, False)

    def kernel_calls(self, kernels: Kernels) -> int:
        return 0 if kernels.products == "xla" or self.store is fp8 else 2

    def scratch_limit(self, tokens: int) -> int:
        """Return the bytes of the down projection in bfloat16, for one token's experts at most.

        Many tokens' activations take more than that, so their limit is that of all the experts.
        """
        experts, width = self.config.experts, self.config.intermediate_size
        if experts is not None:
            width = experts.width * (experts.active if tokens <= FEW else experts.count)
        return self.config.hidden_size * width * BFLOAT16.itemsize


LAYERS = [
    Layer("Qwen3-30B-A3B experts, bfloat16", plain, model_config(QWEN3_30B_A3B)),
    Layer("MiniMax-M2 experts, block-FP8", block_fp8, model_config(MINIMAX_M2_5)),
    Layer("Llama-3.1-8B MLP, FP8", fp8, model_config(LLAMA_3_1_8B)),
    Layer("Llama-3.1-8B MLP, block-FP8", block_fp8, model_config(LLAMA_3_1_8B)),
    Layer("Llama-3.1-8B MLP, 4-bit", four_bits, model_config(LLAMA_3_1_8B)),
]


def steps(module: Mlp | Experts, x: Array, count: Array) -> Array:
    return lax.fori_loop(0, count, lambda _, x: module(x), x)


def trace(layer: Layer, tokens: int, kernels: Kernels, place: Callable[[Any], Any]) -> Any:
    hidden = layer.config.hidden_size
    arguments = jax.eval_shape(lambda: (layer.build(), jnp.zeros((tokens, hidden)), 1))
    with kernels.in_use():
        return jax.jit(steps).trace(*place(arguments))


def fp8_products(program: str) -> int:
    """Count the dots and cuBLASLt calls of a compiled program whose operands are both FP8."""
    count = program.count('custom_call_target="__cublas$lt$matmul$f8"')
    for computation in program.split("\n\n"):
        names = re.findall(r"(%\S+) = f8e4m3fn\[", computation)
        dots = re.findall(r" dot\((%\S+), (%\S+)\)", computation)
        count += sum(left in names and right in names for left, right in dots)
    return count


def compile_for_h100(layer: Layer, tokens: int, kernels: Kernels, folder: Path) -> tuple[int, str]:
    """Return the bytes of scratch memory, and what is wrong with the program, or nothing."""
    compiled = trace(layer, tokens, kernels, H100.place).lower().compile()
    scratch, calls = compiled.memory_analysis().temp_size_in_bytes, H100.kernel_calls(compiled)
    in_kernels = sum(".f32.e4m3.e4m3" in path.read_text() for path in folder.glob("*.ptx"))
    spills = compile_ops.take_spills(folder)
    products = in_kernels if calls else fp8_products(compiled.as_text())
    if calls != layer.kernel_calls(kernels):
        return scratch, f"{calls} kernel calls"
    if len(spills) != calls:
        return scratch, f"the compiler reported on {len(spills)} of {calls} kernels"
    if any(spills):
        return scratch, f"register spills, by kernel: {spills}"
    if products != (2 if layer.store in (fp8, block_fp8) else 0):
        return scratch, f"{products} FP8 products"
    return scratch, "room for expanded weights" if scratch >= layer.scratch_limit(tokens) else ""


def lower_for_tpu(layer: Layer, tokens: int) -> str:
    kernels = Kernels("tpu", products="tpu")
    lowered = trace(layer, tokens, kernels, lambda x: x).lower(lowering_platforms=("tpu",))
    calls = lowered.as_text().count(f"@{TPU.call}")
    return "" if calls == layer.kernel_calls(kernels) else f"{calls} kernel calls"


def main(
    tokens: compile_ops.Sizes = TOKENS,
    h100: Annotated[bool, typer.Option(help="Without it, no compiler is needed.")] = True,
) -> None:
    failed = False

    def report(label: str, problem: str, result: str) -> None:
        nonlocal failed
        print(f"{label}: {result}" + (f"; FAILED: {problem}" if problem else ""), flush=True)
        failed |= bool(problem)

    with tempfile.TemporaryDirectory() as folder:
        compile_ops.ask_for_reports(Path(folder))
        os.environ["MOSAIC_GPU_DUMP_PTX"] = "1"
        for layer, count in itertools.product(LAYERS, tokens):
            label = f"{layer.name}, {count} tokens"
            # XLA's loops are the same for any number of tokens, so they are compiled only once.
            choices = ["gpu", "xla"] if count == tokens[0] and layer.store is not fp8 else ["gpu"]
            for products in choices if h100 else ():
                kernels = Kernels("gpu", products=products, fp8=True)
                scratch, problem = compile_for_h100(layer, count, kernels, Path(folder))
                report(f"{label}, h100 ({products})", problem, f"{scratch / 1e6:.1f} MB of scratch")
            report(f"{label}, TPU", lower_for_tpu(layer, count), "lowered")
    raise typer.Exit(failed)


if __name__ == "__main__":
    typer.run(main)
