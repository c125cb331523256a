"""Draw the bias that shared noise causes: `python -m tests.decoding.plot_bias FILE.svg`.

A model that ignores its context is decoded with the product's rules and keys, and then with
each injected fault. Needs matplotlib.
"""

import sys
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

from jspec.decoding import keys
from pallas_kernels import rules
from pallas_kernels.backends import Backend
from pallas_kernels.distribution import Distribution
from tests.decoding import faults

TARGET, DRAFTER = np.array([0.5, 0.3, 0.2]), np.array([0.2, 0.2, 0.6])
DRAFTS, LENGTH, ROWS, BATCHES = 3, 6, 20_000, 50
SCHEMES = {
    "jspec's keys (block rule)": (keys.derive, "block"),
    "Residual reuses the uniform (token rule)": (faults.residual_reuses_the_uniform, "token"),
    "Keys by position alone (block rule)": (faults.keyed_by_position, "block"),
}


def decode(rule, seeds):
    backend, rows = Backend("xla"), jnp.arange(ROWS)[:, None]
    p, q = (jnp.tile(x, (ROWS, DRAFTS + 1, 1)) for x in (TARGET, DRAFTER))

    def run_round(_, state):
        text, length = state
        random = keys.for_round(seeds, length, DRAFTS, len(TARGET))
        drafts = backend.draw(Distribution.given(q), random.noise)[:, :-1]
        noise = (random.uniforms, random.draw(-1))
        tokens, accepted = rules.verify_chain(
            backend, rule, *noise, q[:, :-1], drafts, Distribution.given(p)
        )
        at = length[:, None] + jnp.arange(DRAFTS + 1)
        return text.at[rows, at].set(tokens, mode="drop"), length + accepted + 1

    start = (jnp.zeros((ROWS, LENGTH), jnp.int32), jnp.zeros(ROWS, jnp.int32))
    return jax.lax.fori_loop(0, LENGTH, run_round, start)[0]


def main(path):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jspec", "font.size": 9})
    figure, panels = plt.subplots(1, 3, figsize=(10, 2.8), sharey=True, layout="constrained")
    seeds = np.array([keys.request_seed(seed) for seed in range(ROWS * BATCHES)])
    for panel, (title, (derive, rule)) in zip(panels, SCHEMES.items(), strict=True):
        with mock.patch.object(keys, "derive", derive):
            run = jax.jit(partial(decode, rule))  # a new trace for each scheme
            text = np.concatenate([run(part) for part in np.split(seeds, BATCHES)])
        noise = 300 * np.sqrt((1 / TARGET.min() - 1) / len(text))
        panel.axhspan(-noise, noise, color="0.88")
        for token, chance in enumerate(TARGET):
            error = 100 * ((text == token).mean(axis=0) / chance - 1)
            panel.plot(range(1, LENGTH + 1), error, marker="o", label=f"p = {chance}")
        panel.set(title=title, xlabel="Position in the output")
    panels[0].set_ylabel("Error in a token's frequency, %")
    panels[0].legend()
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main(sys.argv[1])
