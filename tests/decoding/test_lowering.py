"""The whole round lowers for each chip. That needs no compiler, and proves less than one does."""

import jax
import numpy as np
import pytest

from jspec.decoding.round import run_rounds
from jspec.decoding.state import Plan, empty_state
from jspec.drafters.tree import Shape
from jspec.engine.choices import ACCELERATOR_TREES
from jspec.models.pages import PAGE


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
    models = llm_with("eagle3")._models
    state = jax.eval_shape(lambda: empty_state(models, 2, 2 * PAGE))
    rounds = jax.jit(run_rounds, static_argnames="plan")
    traced = rounds.trace(models, state, np.int32(1), Plan(shape, kernels, rule))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert call in text
    config = models.verifier.config
    page = f"x{config.num_kv_heads}x{{}}x{config.head_dim}xf32>"
    assert f"<2{page.format(PAGE)}" in text
    assert f"<1{page.format(PAGE // 2)}" not in text
