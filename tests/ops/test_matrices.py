import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import hadamard

from jspec import LLM, JspecError
from jspec.api.llm import engine_of
from jspec.ops.matrices import Dense, Quantized, rotate, to_int4, to_int8
from jspec.ops.packed import pack
from tests import tiny
from tests.helpers import model_logits, scratch_bytes

RANDOM = np.random.default_rng(0)

pytestmark = pytest.mark.wheel


@pytest.mark.parametrize(("width", "block"), [(192, 64), (24, 8), (7, 1)])
def test_the_rotation_is_a_hadamard_matrix_on_each_block(width, block):
    expected = np.kron(np.eye(width // block), hadamard(block) / block**0.5)
    np.testing.assert_allclose(rotate(jnp.eye(width), block), expected, atol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("rows", [1, 3])
def test_int8_survives_a_channel_that_dwarfs_the_others(dtype, rows):
    weight, x = RANDOM.normal(size=(1100, 128)), RANDOM.normal(size=(rows, 128))
    weight[:, 5], x[:, 5] = 0, 60  # Rounded as it is, this input would leave the others 2 steps.
    matrix = to_int8(Dense(jnp.asarray(weight, dtype)), 128)
    assert (matrix.codes.dtype, matrix.dtype) == (jnp.int8, dtype)
    assert np.std(matrix.project(jnp.asarray(x)) - x @ weight.T) < 0.05 * np.std(x @ weight.T)
    np.testing.assert_allclose(matrix.rows(jnp.array([1099])), weight[-1:], atol=0.04)


@pytest.mark.parametrize("inputs", [128, 77])
def test_int4_loses_less_than_the_rounding_of_q4_0(inputs):
    weight = RANDOM.standard_t(5, size=(1100, inputs))
    weight[0] = 0
    matrix = to_int4(Dense(jnp.asarray(weight, jnp.float32)), inputs)
    groups = weight[1:, :64].reshape(-1, 32)
    step = np.take_along_axis(groups, abs(groups).argmax(1, keepdims=True), 1) / -8
    q4_0 = np.round(groups / step).clip(-8, 7) * step
    rows = matrix.rows(jnp.arange(1100))
    assert np.std(rows - weight) < 0.97 * np.std(q4_0 - groups)
    assert (matrix.codes.shape, rows[0].any()) == ((1100, -(-inputs // 2)), False)
    assert jax.tree.all(jax.tree.map(np.array_equal, pack(matrix).unpacked(), matrix))


@pytest.mark.parametrize("quantize", [to_int8, to_int4])
def test_rounding_hides_no_nan(quantize):
    matrix = quantize(Dense(jnp.ones((2, 64), jnp.bfloat16).at[0, 3].set(jnp.nan)), 64)
    x = jnp.ones((3, 64)).at[0, 9].set(jnp.nan).at[1].set(0)
    assert np.isnan(matrix.project(x)).tolist() == [[True, True], [True, False], [True, False]]


@pytest.mark.parametrize("codes", [jnp.int8, jnp.uint8, jnp.float8_e4m3fn])
def test_a_loop_keeps_no_expanded_copy_of_all_the_weights(codes):
    size, dtype = 256, jnp.dtype(jnp.bfloat16)
    stored = jnp.zeros((size, size // 2 if codes == jnp.uint8 else size), codes)
    stack = [Quantized(stored, jnp.ones((size, 2)), None, None, size, 128, dtype)] * 24

    def step(carry, _):
        matrices, x = carry
        for matrix in matrices:
            x = matrix.project(x)
        return matrices, x

    assert scratch_bytes(step, (stack, jnp.ones((2, size)))) < len(stack) * size * size / 2


@pytest.mark.parametrize("tied", [False, True])
def test_int8_at_load_stays_near_the_model(model_copy, tied):
    if tied:
        tiny.edit_tensors(model_copy, lambda tensors: tensors.pop("lm_head.weight"))
        tiny.edit_config(model_copy, tie_word_embeddings=True)
    whole, small = (
        engine_of(LLM(model_copy, quantization=x)).models.verifier for x in (None, "int8")
    )
    ids = np.arange(16)[None]
    expected = model_logits(whole, ids)
    assert 0 < np.std(model_logits(small, ids) - expected) < 0.02 * np.std(expected)
    assert isinstance(small.embedding.stored, Quantized) == tied
    assert sum(x.nbytes for x in jax.tree.leaves(small)) < 0.5 * sum(
        x.nbytes for x in jax.tree.leaves(whole)
    )


def test_each_option_quantizes_only_its_own_side(model, tmp_path):
    head = tiny.write_head(tmp_path, range(100))
    for option in ("quantization", "drafter_quantization"):
        llm = LLM(model, drafter=head, **{option: "int8"})
        verifier, drafter = engine_of(llm).models
        assert isinstance(verifier.head.stored, Quantized) == (option == "quantization")
        assert isinstance(drafter.head.fc.matrices[0].stored, Quantized) == (
            option != "quantization"
        )
        assert repr(llm).count("int8") - str(tmp_path).count("int8") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "fp8"}, 'quantization must be "int8"'),
        ({"drafter_quantization": 8}, 'drafter_quantization must be "int8"'),
        ({"drafter_quantization": "int8"}, "needs a drafter with weights"),
        ({"drafter_quantization": "int8", "drafter": None}, "needs a drafter with weights"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(model, options, message):
    with pytest.raises(JspecError, match=message):
        LLM(model, **options)
