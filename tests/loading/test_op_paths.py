"""The load message names each op's back end. The devices are mocks, and the weights only shapes."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from deployments import Deployment, build
from model_shapes import sizes

from jspec.loading import kernel_choice, op_paths
from jspec.loading.plans import verifies_trees
from pallas_kernels import verdicts

SMALL = sizes("llama", 256, 256, 512, 4, 2, 2)
FOUR_BITS = Deployment(SMALL, np.uint8, group_size=32)
UNNEEDED = "xla products (these weights need no kernel)"


@pytest.mark.filterwarnings("ignore:Using XLA")
@pytest.mark.parametrize(
    ("device", "case", "expected"),
    [
        ("9.0", FOUR_BITS, "gpu kernels"),
        ("9.0", Deployment(SMALL), f"gpu sampling and gpu attention and {UNNEEDED}"),
        (
            "9.0",
            Deployment(SMALL | {"head_dim": 96}),
            "xla attention (the kernel takes heads of 64, 128 or 256, not 96)",
        ),
        (
            "9.0",
            FOUR_BITS._replace(dtype=jnp.float32),
            "not float32) and xla products (the kernel takes bfloat16 or float16, not float32)",
        ),
        (
            "9.0",
            FOUR_BITS._replace(config=SMALL | {"intermediate_size": 192}),
            "partly gpu products (the kernel takes multiples of 64 x 128 weights, not 256 x 192)",
        ),
        ("7.5", FOUR_BITS, "xla kernels (the kernels need an NVIDIA card of compute capability 8"),
        ("tpu", Deployment(SMALL | {"head_dim": 96}), f"tpu attention and {UNNEEDED}"),
        ("tpu", FOUR_BITS, "xla products (the kernel does not take groups of 32)"),
    ],
)
def test_each_op_is_named_with_the_reason_for_a_fallback(monkeypatch, device, case, expected):
    platform = "tpu" if device == "tpu" else "gpu"
    mock = SimpleNamespace(platform=platform, compute_capability=device, device_kind=device)
    monkeypatch.setattr(jax, "devices", lambda: [mock])
    monkeypatch.setattr(verdicts, "problem", lambda *_: None)
    sampling, kernels = kernel_choice.choose_kernels("auto")
    verifier = build(case, kernels, abstract=True).verifier
    assert expected in op_paths.describe("auto", sampling, verifier, 4096)
    assert verifies_trees(verifier) == (platform == "gpu")
    sampling, verifier.kernels = kernel_choice.choose_kernels("xla")
    assert op_paths.describe("xla", sampling, verifier, 4096) == "xla kernels"
