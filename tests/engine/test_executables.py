"""Programs that are kept between runs, in processes of their own. Tiny random weights."""

import json
import os
import subprocess
import sys

import pytest

from tests import tiny

PROGRAM = """
import gc, json, sys, jax, jspec
traced = set()
jax.monitoring.register_event_duration_secs_listener(lambda *_, **x: traced.add(x.get("fun_name")))
llm = jspec.LLM(sys.argv[1], num_draft_tokens=2, kernels="xla", max_num_seqs=1)
(result,) = llm.generate("abcabc", jspec.SamplingParams(seed=0, max_tokens=9, logprobs=0))
def rounds():
    live = jax.devices()[0].client.live_executables()
    return sum(x.hlo_modules()[0].name == "jit_rounds" for x in live)
assert rounds()
del llm
gc.collect()
assert not rounds(), "A deleted model's code is still loaded."
print(json.dumps([result.cumulative_logprob, sorted(traced & {"admit", "prefill", "rounds"})]))
"""


@pytest.mark.slow
@pytest.mark.wheel
def test_a_program_is_traced_again_only_if_it_differs_or_was_damaged(model_copy, tmp_path):
    environment = {k: x for k, x in os.environ.items() if not k.startswith("JAX_")}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    environment |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    def run():
        command = [sys.executable, "-c", PROGRAM, str(model_copy)]
        return json.loads(subprocess.check_output(command, env=environment))

    score, every = run()
    assert (len(every), run()) == (3, [score, []])
    for path in (tmp_path / "jspec" / "programs").iterdir():
        os.truncate(path, path.stat().st_size // 2)
    assert run() == [score, every]  # JAX's own cache has these programs,
    assert run() == [score, []]  # and they are kept whole again.
    tiny.edit_config(model_copy, rms_norm_eps=0.1)  # No array shows this change.
    other, traced = run()
    assert (other != score, traced) == (True, every)
