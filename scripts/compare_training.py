"""Measure what training the sampled model costs, and print JSON. It needs the `test` extra.

steps: the loop of `examples/grpo.py`, with and without drafts, and in transformers with peft. They
    take a step each in turn, and the first steps, which compile, are left out.
gap: between the logprobs of rollouts and those of `functional.logprobs`.
following: the acceptance length on fresh French prompts, before and after `train_drafter`.
"""

import json
import runpy
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import numpy as np
import typer

from jspec import LLM, SamplingParams, functional
from jspec.api.outputs import total

grpo = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / "grpo.py")))
UNTIMED = 2
# These prompts are model-written. No subject is in both the training and the fresh ones.
FORMS = ("Explique {}.", "Écris un paragraphe sur {}.", "Que sais-tu sur {} ?", "Décris {}.")
SUBJECTS = [
    *("la photosynthèse", "la Révolution française", "le cycle de l'eau", "la musique classique"),
    *("les volcans", "la cuisine italienne", "le sommeil", "les abeilles", "la démocratie"),
    *("le football", "les trains", "la Lune", "l'amitié", "les vaccins", "le cinéma", "la forêt"),
    *("les océans", "l'électricité", "la lecture", "le Moyen Âge", "les chats", "le commerce"),
    *("la peinture", "l'hiver"),
]


def in_torch(steps: int) -> Iterator[tuple[None, float, Any]]:
    import peft
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(grpo.MODEL, padding_side="left")
    lora = peft.LoraConfig(r=grpo.RANK, lora_alpha=grpo.RANK, target_modules=["q_proj", "v_proj"])
    base = AutoModelForCausalLM.from_pretrained(grpo.MODEL, dtype=torch.float32)
    model: Any = peft.get_peft_model(base, lora)
    optimiser = torch.optim.Adam(model.parameters(), grpo.LEARNING_RATE)
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    for _ in range(steps):
        chats, words = grpo.questions(random)
        times = [time.perf_counter()]
        asked = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        model.merge_adapter()  # Generation is faster so.
        sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": grpo.GROUP}
        ids = model.generate(**asked, **sampling, max_new_tokens=grpo.NEW_TOKENS)
        model.unmerge_adapter()
        times.append(time.perf_counter())
        new = ids[:, asked["input_ids"].shape[1] :]
        ends = new == tokenizer.eos_token_id
        generated = ends.cumsum(1) - ends.long() == 0
        texts = tokenizer.batch_decode(new, skip_special_tokens=True)
        rewards = list(map(grpo.reward, texts, ends.any(1), np.repeat(words, grpo.GROUP)))
        mask = torch.cat([asked["attention_mask"].repeat_interleave(grpo.GROUP, 0), generated], 1)
        logits = model(ids, attention_mask=mask, logits_to_keep=new.shape[1] + 1).logits[:, :-1]
        losses = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), new.flatten(), reduction="none"
        )
        advantages = torch.tensor(grpo.advantages_of(rewards), dtype=torch.float32)
        (advantages[:, None] * losses.view(new.shape))[generated].mean().backward()
        optimiser.step()
        optimiser.zero_grad()
        times += [time.perf_counter()] * 2
        yield None, float(np.mean(rewards)), np.diff(times)


def steps(count: int = 8) -> dict[str, Any]:
    loops: dict[str, Any] = {"transformers": in_torch(count)}
    for name, drafter in (("drafts", "auto"), ("plain", None)):
        (llm := grpo.load(drafter=drafter)).warmup()
        loops[name] = grpo.train(llm, count)
    times = np.array([[x[2] for x in step] for step in zip(*loops.values(), strict=True)])
    means = zip(loops, times[UNTIMED:].mean(0).round(3).tolist(), strict=True)
    return {
        name: dict(zip(("rollouts", "gradient", "update"), x, strict=True)) for name, x in means
    }


def _french(subjects: list[str]) -> list[Any]:
    return [[{"role": "user", "content": y.format(x)}] for x, y in product(subjects, FORMS)]


def gap() -> dict[str, Any]:
    found = {}
    for dtype in ("float32", "bfloat16"):
        llm = LLM(grpo.MODEL, dtype=dtype, num_draft_tokens=3)
        params = SamplingParams(max_tokens=64, seed=0, logprobs=0, ignore_eos=True, n=4)
        rollouts = llm.chat(grpo.questions(np.random.default_rng(0))[0], params)
        rows = [x.prompt_token_ids + x.token_ids for x in rollouts]
        ids = [row + [0] * (max(map(len, rows)) - len(row)) for row in rows]
        lengths = np.array(list(map(len, rows)))
        scored: Any = functional.logprobs(functional.get_weights(llm), {}, ids, lengths)  # type: ignore[arg-type]
        ours = [row[length - 65 : length - 1] for row, length in zip(scored, lengths, strict=True)]
        gaps = np.abs(np.array(ours) - [[y.logprob for y in x.logprobs or ()] for x in rollouts])
        found[dtype] = {"mean": gaps.mean(), "most": gaps.max()}
    return found


def following() -> dict[str, Any]:
    llm = LLM(grpo.MODEL, drafter="bundled", num_draft_tokens=3, max_num_seqs=32)
    params = SamplingParams(temperature=0.8, max_tokens=128, seed=0)

    def fresh() -> float:
        return total(
            x.stats for x in llm.chat(_french(SUBJECTS[16:]), params)
        ).mean_acceptance_length

    before = fresh()
    completions = llm.chat(_french(SUBJECTS[:16]), params)
    started = time.perf_counter()
    report = llm.train_drafter(completions, steps=40)
    seconds = time.perf_counter() - started
    return {"before": before, "after": fresh(), "held_out": vars(report), "seconds": seconds}


SECTIONS: dict[str, Any] = {"steps": steps, "gap": gap, "following": following}


def main(names: Annotated[list[str] | None, typer.Argument(help="All by default.")] = None) -> None:
    if unknown := set(names or ()) - SECTIONS.keys():
        raise typer.BadParameter(f"unknown section {unknown.pop()!r}")
    for name in names or SECTIONS:
        print(json.dumps({name: SECTIONS[name]()}), flush=True)


if __name__ == "__main__":
    typer.run(main)
