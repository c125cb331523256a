"""Generate over a mesh of simulated devices, which need a process of their own. Prints JSON."""

import faulthandler
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

PROMPTS = [[5, 6, 7] * 3, list(range(20, 100)), [9], [3, 1, 4, 1, 5], [8, 8]]
HUNG_SECONDS = 400  # The longest job takes about 100 on two idle cores.


def outputs(llm, image=None, guided=False):
    """Return greedy and seeded ids, and those of a request that a stop string ends."""
    from jspec import SamplingParams

    usual = {"max_tokens": 12, "ignore_eos": True}
    each = [SamplingParams(temperature=0, **usual)] * len(PROMPTS)
    each += [SamplingParams(seed=i, top_k=40, top_p=0.95, **usual) for i in range(len(PROMPTS) - 1)]
    each.append(SamplingParams(logit_bias={64: 100.0}, stop="aaa", **usual))
    results = llm.generate(PROMPTS * 2, each)
    if guided:
        own = SamplingParams(seed=0, structured_outputs={"regex": "[a-z]{4}, then [0-9]{3}"})
        results += llm.generate(PROMPTS[:3], [own, each[0], own])
    if image:
        results += llm.chat(
            [{"role": "user", "content": [{"type": "image", "image": image}]}], each[0]
        )
    return [[x.token_ids, x.stats.num_accepted_tokens] for x in results]


def rollouts(llm):
    """Return the functional API's ids, after the weights were swapped for equal ones."""
    import jax
    import numpy as np
    from jax.experimental.multihost_utils import process_allgather
    from safetensors.numpy import load_file

    from jspec import SamplingParams, functional
    from jspec.api.llm import engine_of

    def sample(weights):
        state = functional.make_state(
            weights, SamplingParams(max_tokens=6), batch_size=2, max_prompt_length=3
        )
        state = functional.prefill(
            weights, state, np.array([[5, 6, 7], [9, 0, 0]]), np.array([3, 1]), jax.random.key(0)
        )
        return functional.read(
            jax.lax.fori_loop(0, 6, lambda _, x: functional.run_round(weights, x), state)
        ).token_ids

    with jax.set_mesh(None):
        arrays = load_file(engine_of(llm).setup.checkpoint.source.folder / "model.safetensors")
        weights = functional.update_weights(functional.get_weights(llm), arrays)
        return process_allgather(jax.jit(sample)(weights), tiled=True).tolist()


def after_an_update(llm):
    """Return greedy ids, once each weight that can be updated has changed in a way of its own."""
    import numpy as np

    from jspec import SamplingParams
    from jspec.api.llm import engine_of

    rng, locations = np.random.default_rng(0), engine_of(llm).setup.locations
    shapes = {name: x.shape for name, x in sorted(locations.items()) if x.arrange}
    llm.update_weights({name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()})
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    return [[x.token_ids, x.stats.num_accepted_tokens] for x in llm.generate(PROMPTS, params)]


def gradients(llm):
    """Return a random projection of each tensor, and of its gradient, after an update in `jit`."""
    import jax
    import numpy as np

    from jspec import functional

    ids = np.random.default_rng(0).integers(256, size=(3, 9))

    @jax.jit
    def projections(weights, arrays):
        weights = functional.update_weights(weights, jax.tree.map(lambda x: x / 2, arrays))
        some = dict(list(arrays.items())[::2])
        slopes = jax.grad(lambda x: functional.logprobs(weights, x, ids, [9, 4, 7]).sum())(some)
        both = jax.tree.leaves((arrays, slopes))
        return [x.ravel() @ np.cos(np.arange(x.size) ** 2) / (1e-9 + abs(x).sum()) for x in both]

    with jax.set_mesh(None):
        return list(
            map(float, projections(functional.get_weights(llm), functional.get_arrays(llm)))
        )


def launch(processes=1, **job):
    """Return each process's report."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        job |= {"address": f"127.0.0.1:{probe.getsockname()[1]}", "processes": processes}
    # jax.distributed would send its loopback traffic to a proxy.
    variables = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
    variables |= {"JAX_NUM_CPU_DEVICES": str(8 // processes), "JAX_PLATFORMS": "cpu"}
    variables["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    children = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.sharded", json.dumps(job | {"index": i}, default=str)],
            cwd=Path(__file__).parents[1],
            env=variables,
            stdout=subprocess.PIPE,
        )
        for i in range(processes)
    ]
    try:
        printed = [child.communicate(timeout=HUNG_SECONDS)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    assert not any(child.returncode for child in children)
    return [json.loads(next(x for x in text.splitlines() if x[:1] == b"{")) for text in printed]


def compare(how, processes=1, image=None, learns=False, **options):
    import numpy as np

    from jspec import LLM

    options = {"dtype": "float32", "max_num_seqs": 4, "num_draft_tokens": 3, **options}
    expected, updated = outputs(llm := LLM(**options), image and str(image)), after_an_update(llm)
    reports = launch(processes, image=image, learns=learns, **how, **options)
    if learns:
        np.testing.assert_allclose(reports[0]["gradients"], gradients(llm), atol=1e-4)
    assert all(report["outputs"] == expected for report in reports)
    assert all(report["updated"] == updated for report in reports)
    return reports


def main(address, processes, index, mesh=None, image=None, warm=False, learns=False, **options):
    import jax

    if processes > 1:
        jax.distributed.initialize(
            address,
            processes,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    from jspec import LLM, SamplingParams
    from jspec.api.llm import engine_of

    if mesh:  # with the explicit axes that `make_mesh` gives, and set for the program's own work
        options["mesh"] = jax.make_mesh(tuple(mesh.values()), tuple(mesh))
        jax.set_mesh(options["mesh"])
    llm = LLM(**options)
    if warm:
        llm.warmup()

    def share(tree):
        arrays = [x for x in jax.tree.leaves(tree) if x.ndim > 1]
        return sum(x.addressable_shards[0].data.nbytes for x in arrays) / sum(
            x.nbytes for x in arrays
        )

    report = {
        "outputs": outputs(llm, image, guided=warm),
        "unseeded": llm.generate([1, 2], SamplingParams(max_tokens=12))[0].token_ids,
        "rollouts": rollouts(llm) if warm else None,
        "weights": share(engine_of(llm).models.verifier),
        "cache": share(engine_of(llm).core.runner.state.cache),
        "bytes": sum(x.nbytes for x in jax.tree.leaves(engine_of(llm).models.verifier)),
        "updated": after_an_update(llm),
        "gradients": gradients(llm) if learns else None,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    faulthandler.dump_traceback_later(HUNG_SECONDS - 10)
    main(**json.loads(sys.argv[1]))
