"""The whole round lowers for each chip. That needs no compiler, and proves less than one does."""

import jax
import numpy as np
import pytest

from jspec.api.llm import engine_of
from jspec.decoding.round import run_rounds
from jspec.decoding.state import Models, Plan, empty_state
from jspec.drafters.tree import Shape
from jspec.loading.plans import ACCELERATOR_TREES
from jspec.ops.kernels import Kernels
from pallas_kernels.attention.xla import KEYS_AT_ONCE


@pytest.mark.slow
@pytest.mark.wheel
@pytest.mark.parametrize(
    ("kernels", "platform", "call"),
    [("tpu", "tpu", "@tpu_custom_call"), ("gpu", "cuda", "@mosaic_gpu")],
)
@pytest.mark.parametrize(
    ("shape", "rule"), [(ACCELERATOR_TREES[-1], "coupled"), (Shape.chain(2), "block")]
)
def test_the_round_lowers_to_its_chips_kernels_and_reads_all_rows_together(
    llm_with, kernels, platform, call, shape, rule
):
    verifier, drafter = jax.tree.map(lambda x: x, engine_of(llm_with("eagle3")).models)
    verifier.kernels, models = Kernels(kernels), Models(verifier, drafter)
    state = jax.eval_shape(lambda: empty_state(models, 2, 2 * KEYS_AT_ONCE))
    rounds = jax.jit(run_rounds, static_argnames="plan")
    traced = rounds.trace(models, state, np.int32(1), Plan(shape, kernels, rule))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert call in text
    heads = verifier.config.attention.heads
    keys = f"x{heads.keys}x{KEYS_AT_ONCE}x{heads.dim}xf32>"
    assert (f"<2{keys}" in text, f"<1{keys}" in text) == (True, False)
