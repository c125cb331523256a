"""The forms that XLA needs on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from zeros import Zeros

from jspec.checkpoints.builder import Builder
from jspec.families import decoder_config
from jspec.families.common.assembly import build_decoder
from jspec.ops import buffers
from jspec.ops.products import lookup, project
from tests import tiny
from tests.helpers import model_logits, scratch_bytes


def test_a_write_past_the_end_is_dropped():
    written = buffers.write(
        jnp.zeros((1, 4)), buffers.span(jnp.array([2]), 3), jnp.ones((1, 3)) * 7
    )
    assert written.tolist() == [[0, 0, 7, 7]]


def test_a_deeper_model_adds_only_products_to_a_program_for_the_cpu():
    def operations(layers):
        config = decoder_config(tiny.llama_config(num_hidden_layers=layers))
        decoder = build_decoder(config, Builder(Zeros(), jnp.bfloat16))
        text = model_logits.lower(decoder, np.zeros((1, 4), int)).compile().as_text()
        return np.array([text.count(" fusion("), text.count(" exponential(")])

    shallow, deep = operations(3), operations(12)
    assert deep[1] == shallow[1]
    assert deep[0] - shallow[0] <= 2 * 4 * 9  # Each of a layer's 4 products may convert its inputs.


@pytest.mark.wheel
def test_a_lookup_does_not_copy_a_bfloat16_table():
    def step(carry, _):
        table, ids = carry
        return table, lookup(table, ids).astype(jnp.float32).sum(-1).astype(jnp.int32)

    table = jnp.ones((16384, 64), jnp.bfloat16)
    assert scratch_bytes(step, (table, jnp.zeros(4, jnp.int32))) < table.nbytes / 10


@pytest.mark.wheel
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_projection_has_the_gradients_of_a_product(dtype):
    rng = np.random.default_rng(0)
    x, weight, up = (rng.integers(-3, 4, shape) * 1.0 for shape in ((5, 16), (8, 16), (5, 8)))
    gradients = jax.jit(jax.grad(lambda x, w: (project(x, w) * up).sum(), (0, 1)))
    for_x, for_weight = gradients(x, jnp.asarray(weight, dtype))
    np.testing.assert_array_equal(for_x, up @ weight)
    np.testing.assert_array_equal(for_weight.astype(jnp.float32), up.T @ x)
