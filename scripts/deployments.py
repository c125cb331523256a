"""Large models in their published shapes, with no checkpoint.

The real loader builds one layer of each kind from zeros, which then stands for every other.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from zeros import Zeros

from jspec.checkpoints.builder import Builder
from jspec.checkpoints.quantization import arrays
from jspec.checkpoints.quantization.mxfp4 import GROUP
from jspec.checkpoints.quantization.scheme import Scheme
from jspec.checkpoints.shards import Shards
from jspec.checkpoints.tensors import Tensors
from jspec.decoding import programs
from jspec.decoding.state import Models
from jspec.drafters.formats.build import build_drafter
from jspec.drafters.formats.config import head_config
from jspec.drafters.formats.layouts import HeadLayout
from jspec.drafters.formats.mtp import build_mtp, mtp_config
from jspec.families import model_config
from jspec.families.common.assembly import build_decoder
from jspec.layers.config import ExpertsConfig
from jspec.ops.attention import pages_for
from jspec.ops.kernels import Kernels
from jspec.ops.matrices import Weight

DRAFT_VOCAB = 32000
BLOCK_LAYERS = 5


class Deployment(NamedTuple):
    config: dict[str, Any]  # as in transformers' config.json
    codes: Any = None  # the type of the quantized weights; uint8 holds two of 4 bits, as does "fp4"
    head: HeadLayout = HeadLayout.EAGLE3
    quarot: bool = False  # whether the head undoes a rotation
    dtype: Any = jnp.bfloat16
    group_size: int | None = None  # of quantized weights; by default a whole row


class Quantizing(Scheme):
    """Quantizes the projections. Codes of 4 bits have zero points, as AWQ's do."""

    def __init__(self, case: Deployment):
        self.case = case

    def read(
        self, tensors: Tensors, name: str, outputs: int, inputs: int, dtype: jnp.dtype
    ) -> Weight:
        fp4 = self.case.codes == "fp4"
        if self.case.codes is None or not name.endswith("_proj") or (fp4 and "experts" not in name):
            return super().read(tensors, name, outputs, inputs, dtype)
        if fp4:
            codes = np.zeros((outputs, inputs // 2), np.uint8)
            scales = np.ones((outputs, inputs // GROUP), jnp.bfloat16)
            return replace(
                arrays.quantized(codes, scales, None, None, inputs, GROUP, dtype), fp4=True
            )
        size = self.case.group_size or inputs
        packed = self.case.codes == np.uint8
        codes = np.zeros((outputs, inputs // (1 + packed)), self.case.codes)
        scales = np.ones((outputs, inputs // size), np.float32)
        zeros = scales.astype(np.int8) if packed else None
        matrix = arrays.quantized(codes, scales, zeros, None, inputs, size, dtype)
        return replace(matrix, int8_inputs=self.case.codes == np.int8)


class Abstract(Shards):
    """Gives shapes in the place of arrays on one device."""

    def place(self, tree: Any, axis: int | None = None, rank: int = 2) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)

    def stack(self, size: int, read: Callable[[range], Any]) -> Any:
        one = self.place(read(range(1)))
        return jax.tree.map(lambda x: x.update(shape=(size, *x.shape[1:])), one)


def build(
    case: Deployment,
    kernels: Kernels,
    mesh: Mesh | None = None,
    layers: int | None = None,
    abstract: bool = False,
    fill: Callable[[Any], Any] = lambda module: module,
) -> Models:
    """Return the model with a head. `fill` may give each module weights of its own."""
    whole = model_config(case.config)
    shards = (Abstract if abstract else Shards)(mesh)
    configs = whole.layers[:layers]
    kinds = tuple(dict.fromkeys(configs))
    quantizing = Builder(Zeros(), case.dtype, Quantizing(case), shards)
    verifier = fill(build_decoder(replace(whole, layers=kinds), quantizing))
    depth = len(configs)
    verifier.config = replace(whole, layers=configs)
    verifier.kernels = kernels
    verifier.mesh = mesh
    *earlier, last = (verifier.layers[kinds.index(config)] for config in configs)
    verifier.layers = nnx.List([*map(fill, earlier), last])
    builder = Builder(Zeros(), case.dtype, None, shards)
    if case.head is HeadLayout.MTP:
        built_in = build_mtp(mtp_config(verifier.config), builder, verifier)
        built_in.head = fill(built_in.head)
        return Models(verifier, built_in)

    raw = case.config | {"num_hidden_layers": 1}
    raw["draft_vocab_size"] = min(DRAFT_VOCAB, whole.vocab_size)
    if sections := whole.attention.rope.sections:
        raw["rope_scaling"] = {"type": "mrope", "mrope_section": list(sections)}
    if isinstance(experts := whole.feed_forward, ExpertsConfig):  # The published size is not known.
        raw["intermediate_size"] = experts.active * experts.width
    if case.head.block:  # in the sizes of DeepSpec's published DSpark heads
        taps = np.linspace(1, depth, BLOCK_LAYERS).astype(int).tolist()
        raw |= {"num_hidden_layers": min(BLOCK_LAYERS, depth), "aux_hidden_state_layer_ids": taps}
        raw |= {"block_size": 7, "mask_token_id": 0, "markov_rank": 256}
        raw |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
    config, _ = head_config(raw, case.head, verifier.config)
    make = partial(build_drafter, config, builder, unrotate=False)
    drafter = jax.eval_shape(make, verifier) if abstract else make(verifier)
    drafter.head = fill(drafter.head)
    if case.quarot:
        drafter.rotation = jnp.eye(whole.hidden_size)
    return Models(verifier, drafter)


def abstract_call(
    models: Models, rows: int, capacity: int, mesh: Mesh | None = None
) -> tuple[Any, ...]:
    """Return the arguments of `programs.rounds` before its plan, as shapes on `mesh` if given."""
    model, weights = programs.ModelDef.of(models)
    state = programs.empty.eval_shape(model, weights, rows, capacity)
    tables = np.zeros((1, rows, pages_for(capacity)), np.int32)
    inputs = (programs.Batch(*jax.tree.leaves([tables[..., 0], tables])), np.ones(1, np.int32))
    if mesh is None:
        return model, weights, state, *inputs

    def abstract(spec: Any, tree: Any) -> Any:
        shape = partial(jax.ShapeDtypeStruct, sharding=NamedSharding(mesh, spec))
        return jax.tree.map(lambda x: shape(x.shape, x.dtype), tree)

    return (
        replace(model, mesh=model.mesh and mesh),
        tuple(map(abstract, model.specs, weights)),
        jax.tree.map(abstract, model.state_specs(state), state),
        *abstract(programs.REPLICATED, inputs),
    )
