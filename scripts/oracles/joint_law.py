"""A model of 5 tokens, whose whole law can be listed."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from jspec import LLM, SamplingParams
from jspec.api.llm import engine_of
from jspec.drafters.copy_first import CopyFirstDrafter
from oracles import checkpoints
from oracles.reference import exact_law, transformers_model
from oracles.sampling import chi_square_p, sample_outputs
from oracles.variants import variant, with_tree

# Every pair of the 5 tokens occurs, so the n-gram drafter always has a match.
PROMPT = [0, 0, 1, 0, 2, 0, 3, 0, 4, 1, 1, 2, 1, 3, 1, 4, 2, 2, 3, 2, 4, 3, 3, 4, 4, 0]
PARAMS = SamplingParams(
    temperature=1.6,
    min_p=0.05,
    top_k=4,
    top_p=0.95,
    logit_bias={1: -0.4, 2: 0.3},
    repetition_penalty=1.2,
    presence_penalty=0.3,
    frequency_penalty=0.2,
    stop_token_ids=[4],
    min_tokens=3,
    max_tokens=5,
)
ROWS = 20_000
PASSES = 1e-3
FAILS = 1e-6


class JointLaw:
    def __init__(self, folder: Path, write_model: Callable[..., Path] = checkpoints.write_model):
        self.model = write_model(folder / "model", vocab=5)
        head = checkpoints.write_head(folder / "head", [0, 2, 3, 4], vocab=5)  # It lacks one token.
        self.drafters: dict[str | None, Path] = {
            "eagle3": head,
            "copy first": head,
            "eagle1": checkpoints.write_eagle1(folder / "eagle1", vocab=5),
            "dspark": checkpoints.write_dspark(folder / "dspark", [0, 2, 3, 4], vocab=5),
            "model": checkpoints.write_model(folder / "smaller", vocab=5, seed=1),
        }
        self.law = exact_law(transformers_model(self.model), PROMPT, PARAMS)

    def load(self, drafter: str | None, rule: str, **options: Any) -> LLM:
        llm = LLM(
            self.model,
            drafter=self.drafters.get(drafter, drafter),
            num_draft_tokens=3 if drafter else 0,
            verification="coupled" if rule == "tree" else rule,
            **options,
        )
        llm = with_tree(llm) if rule == "tree" else llm
        if drafter == "copy first":
            chosen = engine_of(llm).setup.chosen
            llm = variant(llm, chosen=chosen._replace(drafter=CopyFirstDrafter(chosen.drafter)))
        return llm

    def p_value(self, drafter: str | None, rule: str, kernels: str = "auto") -> float:
        """Return the p-value of the round's outputs under transformers' law."""
        llm = self.load(drafter, rule, kernels=kernels)
        counts, accepted = sample_outputs(llm, PROMPT, PARAMS, ROWS, spare=2)
        assert accepted > ROWS / 4 or drafter is None
        p = float(chi_square_p(counts, self.law))
        print(f"p = {p:.2g} over {len(self.law)} outputs, with {accepted} drafts accepted")
        return p
