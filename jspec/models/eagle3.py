"""The EAGLE-3 head (Li et al. 2025, arXiv 2503.01840), without its embedding and output rows."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from jspec.models.attention import Attend, Attention, Memory, Rotary
from jspec.models.config import Eagle3Config
from jspec.models.layers import FeedForward, Linear, RMSNorm


class Eagle3Head(nnx.Module):
    """Slot `t` pairs a state for position `t` with token `t + 1`, and predicts token `t + 2`."""

    def __init__(
        self,
        config: Eagle3Config,
        *,
        feature_norms: Sequence[RMSNorm],
        fc: Linear,
        embedding_norm: RMSNorm,
        hidden_norm: RMSNorm,
        attention: Attention,
        feed_forward: FeedForward,
        norm: RMSNorm,
    ):
        self.config = config
        # One for each tap (`fc_norm`), one for all together (`norm_before_fc`), or none.
        self.feature_norms = nnx.List(feature_norms)
        self.fc = fc
        self.embedding_norm = embedding_norm
        self.hidden_norm = hidden_norm
        self.attention = attention
        self.feed_forward = feed_forward
        self.norm = norm

    def fuse(self, features: Sequence[Float[Array, "B T F"]]) -> Float[Array, "B T H"]:
        """Turn the verifier's tapped features into a state."""
        if self.config.norm_before_fc:
            features = [jnp.concatenate(features, axis=-1)]
        if len(self.feature_norms):
            features = [norm(x) for norm, x in zip(self.feature_norms, features, strict=True)]
        return self.fc(jnp.concatenate(features, axis=-1))

    def feedback(self, output: Float[Array, "B T H"]) -> Float[Array, "B T H"]:
        """Turn the head's own output into the state for the next slot."""
        return self.norm(output) if self.config.norm_output else output

    def __call__(
        self,
        state: Float[Array, "B T H"],
        embeddings: Float[Array, "B T H"],
        positions: Int[Array, "B T"],
        attend: Attend[Memory],
    ) -> tuple[Float[Array, "B T H"], Memory]:
        """Return the output, which the output rows read after `norm`."""
        normed = self.hidden_norm(state)
        inputs = jnp.concatenate([self.embedding_norm(embeddings), normed], axis=-1)
        mixed, memory = self.attention(inputs, Rotary.at(positions, self.config.layer), attend)
        skip = normed if self.config.norm_before_residual else state
        return self.feed_forward(skip + mixed), memory
