"""A mixture of experts that reads only the experts that its tokens chose."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Int

from jspec.layers.config import ExpertsConfig
from jspec.layers.linear import Mlp, RMSNorm
from jspec.ops.experts import Routing, Stacks, mix_experts
from jspec.ops.matrices import Matrix
from jspec.ops.meshes import MODEL
from jspec.ops.parallel import summed
from jspec.ops.rows import swiglu


class SharedExpert(nnx.Module):
    def __init__(self, gate: Matrix, mlp: Mlp):
        self.gate = nnx.data(gate)
        self.mlp = mlp

    def __call__(self, tokens: Float[Array, "M H"]) -> Float[Array, "M H"]:
        return jax.nn.sigmoid(self.gate.project(tokens)) * self.mlp(tokens)


class Experts(nnx.Module):
    """A norm and the mixture, with the residual connection around them."""

    too_large_to_stack = True

    def __init__(
        self,
        config: ExpertsConfig,
        norm: RMSNorm,
        router: Matrix,
        selection_bias: Float[Array, " E"] | None,
        experts: Stacks,
        sharded: bool,
        shared: SharedExpert | None = None,
    ):
        self.config = config
        self.norm = norm
        self.router = nnx.data(router)
        self.selection_bias = nnx.data(selection_bias)
        self.experts = nnx.data(experts)
        self.sharded = sharded
        self.shared = shared

    def __call__(self, x: Float[Array, "*batch H"]) -> Float[Array, "*batch H"]:
        tokens = self.norm(x).reshape(-1, x.shape[-1])
        mixed = self.mix(tokens, *self.route(self.router_logits(tokens)))
        mixed = mixed if self.shared is None else mixed + self.shared(tokens)
        return x + mixed.reshape(x.shape)

    def mix(
        self, tokens: Float[Array, "M H"], chosen: Int[Array, "M K"], weights: Float[Array, "M K"]
    ) -> Float[Array, "M H"]:
        held = len(jax.tree.leaves(self.experts)[0])
        local = jnp.arange(held) + (lax.axis_index(MODEL) * held if self.sharded else 0)
        routing = Routing(chosen, weights, local)
        mixed = mix_experts(self.experts, tokens, routing, self.config.count, self.activation)
        return summed(mixed, self.sharded)

    def activation(self, x: Float[Array, "M 2*I"]) -> Float[Array, "M I"]:
        return swiglu(x)

    def router_logits(self, tokens: Float[Array, "M H"]) -> Float[Array, "M E"]:
        return self.router.project(tokens)

    def route(self, logits: Float[Array, "M E"]) -> tuple[Int[Array, "M K"], Float[Array, "M K"]]:
        scores = jax.nn.sigmoid(logits) if self.config.sigmoid else jax.nn.softmax(logits)
        ranked = scores if self.selection_bias is None else scores + self.selection_bias
        _, chosen = lax.top_k(ranked, self.config.active)
        weights = jnp.take_along_axis(scores, chosen, axis=-1)
        return chosen, weights / weights.sum(-1, keepdims=True) if self.config.normed else weights
