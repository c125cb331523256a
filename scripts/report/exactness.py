"""The round on this device against transformers on the CPU, with tiny random models."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np
import torch
from oracles import checkpoints
from oracles.joint_law import PASSES, JointLaw
from oracles.reference import transformers_model
from oracles.variants import with_tree

from jspec import LLM, SamplingParams
from jspec.api.llm import engine_of
from report import device
from report.runner import Json, Results, attempt

# The error in a logprob. In 16 bits this is about five times what a CPU gives.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.06, "float16": 0.008}


def greedy(tiny: bool, kernels: str) -> Results:
    yield device.describe(tiny, kernels)
    cases = [("float32", "tree"), ("bfloat16", "chain")]
    cases += [] if tiny else [("float32", "plain"), ("float32", "chain"), ("bfloat16", "tree")]
    cases += [("float16", "chain")] if jax.default_backend() != "tpu" else []
    with TemporaryDirectory() as folder:
        model = checkpoints.write_model(Path(folder))
        for dtype, draft in cases:
            yield {f"{dtype}, {draft}": attempt(partial(_greedy, model, dtype, draft, kernels))}


def _greedy(model: Path, dtype: str, draft: str, kernels: str) -> Json:
    """The model drafts for itself, so that long drafts are accepted."""
    count = 0 if draft == "plain" else 3
    llm = LLM(
        model,
        drafter=model if count else None,
        num_draft_tokens=count,
        dtype=dtype,
        kernels=kernels,
    )
    llm = with_tree(llm) if draft == "tree" else llm
    rng = np.random.default_rng(0)
    prompts = [rng.integers(256, size=size).tolist() for size in (1, 2, 65, 330)]
    params = SamplingParams(temperature=0, max_tokens=60, logprobs=0, ignore_eos=True)
    reference = transformers_model(model)
    different = 0
    errors = []
    accepted = 0
    for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
        ids = result.token_ids
        records = result.logprobs or []
        if len(ids) != params.max_tokens:
            return {"error": f"A request ended after {len(ids)} tokens: {result.error}"}
        scores = reference(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        scores = scores.log_softmax(-1).numpy()
        different += int((scores.argmax(-1) != ids).sum())
        ours = np.array([record.logprob for record in records])
        errors += [ours - scores[range(len(ids)), ids], ours - scores.max(-1)]
        accepted += result.stats.num_accepted_tokens
    error = float(np.abs(errors).max())
    found: Json = {"different_ids": different, "largest_logprob_error": error}
    found["attention"] = engine_of(llm).models.verifier.kernels.attention
    found |= {"num_tokens": 60 * len(prompts), "num_accepted_tokens": accepted}
    if not error < TOLERANCES[dtype] or (different and dtype == "float32"):
        return found | {"error": f"{dtype}, {draft}: the output differs from transformers'."}
    return found | ({"error": "No draft was accepted."} if count and not accepted else {})


def joint_law(tiny: bool, kernels: str) -> Results:
    yield device.describe(tiny, kernels)
    with TemporaryDirectory() as folder:
        law = JointLaw(Path(folder))

        def check(rule: str) -> Json:
            p = law.p_value("eagle3", rule, kernels)
            failure = {"error": f"{rule}: the outputs do not follow transformers' law, p = {p:.2g}"}
            return {"p_value": p} | ({} if p > PASSES else failure)

        for rule in ["block"] if tiny else ["block", "tree", "token", "coupled"]:
            yield {rule: attempt(partial(check, rule))}
