"""What the report measures, and at which sizes. The steps that matter most come first."""

from typing import Any

from model_shapes import LLAMA_3_1_8B, QWEN3_5_9B, QWEN3_30B_A3B

from report.runner import Json, Step

OWN_MODEL = "model"
SAMPLER_SIZES = [(1, 128_256), (64, 128_256), (8, 151_936)]  # rows and vocabulary
BATCHES_AND_CONTEXTS = [(1, 1024), (64, 1024), (8, 16_384), (8, 1024), (1, 16_384), (64, 16_384)]
TINY_SIZES = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 64, "head_dim": 8}
TINY_SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
TINY_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
TINY_HYBRID = {"full_attention_interval": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}

BESIDE_TORCH = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# Qwen3-30B-A3B needs more than JAX's usual 75% of an H100. A kept program would hide compile time.
ALONE = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95", "JAX_ENABLE_COMPILATION_CACHE": "false"}
ON_THE_CPU = {"JAX_PLATFORMS": "cpu"}  # for a step in which only torch uses the chip


def parts(
    tiny: bool, kernels: str = "auto", own: str | None = None, options: Json | None = None
) -> dict[str, list[Step]]:
    """`own` is the user's model, and `options` are `LLM`'s for it."""
    llama = LLAMA_3_1_8B
    qwen = QWEN3_30B_A3B
    hybrid = QWEN3_5_9B
    if tiny:
        llama = llama | TINY_SIZES
        qwen = qwen | TINY_SIZES | TINY_EXPERTS
        hybrid = hybrid | TINY_SIZES | TINY_HYBRID

    def sizes(rehearsed_rows: int) -> list[tuple[str, Json]]:
        return [
            (f"batch {rows}, context {context}", {"rows": rows, "context": context, "tiny": tiny})
            for rows, context in ([(rehearsed_rows, 256)] if tiny else BATCHES_AND_CONTEXTS)
        ]

    def ours(rehearsed_rows: int, **model: Any) -> list[Step]:
        return [
            Step(name, "report.speed:measure", size | model | {"kernels": kernels}, ALONE)
            for name, size in sizes(rehearsed_rows)
        ]

    def theirs(rehearsed_rows: int, **model: Any) -> list[Step]:
        """`torch.compile` takes minutes, so only one size has it before all have run without."""
        eager, compiled = (
            [
                Step(
                    f"{name}, {mode}",
                    "report.peer:measure",
                    size | model | {"mode": mode},
                    ON_THE_CPU,
                )
                for name, size in sizes(rehearsed_rows)
            ]
            for mode in ("eager", "compiled")
        )
        return eager if tiny else [eager[0], compiled[0], *eager[1:], *compiled[1:]]

    samplers = [
        Step(
            f"batch {rows}, vocabulary {vocab}",
            "report.kernels:measure",
            {"rows": rows, "vocab": vocab, "tiny": tiny},
            BESIDE_TORCH,
        )
        for rows, vocab in ([(2, 300)] if tiny else SAMPLER_SIZES)
    ]
    model_ops = [
        Step(group, "report.kernels:measure_model_ops", {"group": group, "tiny": tiny}, ALONE)
        for group in ("attention", "products")
    ]
    exactness = [
        Step(name, f"report.exactness:{name}", {"tiny": tiny, "kernels": kernels}, BESIDE_TORCH)
        for name in ("greedy", "joint_law")
    ]
    loading = {"model": own, "options": (options or {}) | {"kernels": kernels}}
    return {
        OWN_MODEL: [Step("batch 1", "report.own_model:measure", loading)],
        "kernels": samplers,
        "model-kernels": model_ops,
        "exactness": exactness,
        "llama": ours(1, config=llama),
        "llama-transformers": theirs(1, config=llama),
        "llama-fp8": ours(2, config=llama, fp8=True),
        "llama-dspark": ours(2, config=llama, head="dspark"),
        "qwen-mtp": ours(1, config=hybrid, head="mtp"),
        "qwen": ours(2, config=qwen),
        "qwen-transformers": theirs(2, config=qwen),
    }
