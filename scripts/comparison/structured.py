"""The section on grammars: extraction under a schema."""

import json
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

from comparison.inputs import GREEDY, SMALL_MODEL, Inputs, load
from comparison.timing import Answers, Json, Mode, Prompts, alone, race, summary
from jspec import LLM
from jspec.api.llm import engine_of, llm_over
from jspec.text.conversations import user_turn

TASKS = Path(__file__).parents[1] / "extraction_prompts.toml"


def _schema(fields: dict[str, Any]) -> Json:
    def part(kind: Any) -> Json:
        if kind == "strings":
            return {"type": "array", "items": {"type": "string"}}
        return {"enum": kind} if isinstance(kind, list) else {"type": kind}

    properties = {name: part(kind) for name, kind in fields.items()}
    closed = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def structured(inputs: Inputs) -> Json:
    """A mode without the grammar writes as many tokens as it likes, so only its step compares."""
    llm = load(SMALL_MODEL)
    schemas = {}
    plain = llm_over(engine_of(llm).without_drafter())
    for task in tomllib.loads(TASKS.read_text(encoding="utf-8"))["tasks"]:
        for text in task["texts"]:
            keys = json.dumps(list(task["fields"]))
            asked = user_turn(f"{text}\n\nExtract {task['what']} as JSON with the keys {keys}.")
            schemas[tuple(engine_of(llm).setup.reader.chat(asked).ids)] = _schema(task["fields"])

    def mode(own: LLM, guided: bool) -> Mode:
        def answer(prompts: Prompts) -> Answers:
            schema = schemas.get(tuple(prompts[0]), {"type": "object"})  # The warm-up has none.
            params = replace(GREEDY, structured_outputs={"json": schema} if guided else None)
            results = own.generate(prompts, params if guided else replace(params, max_tokens=40))
            return Answers([x.token_ids for x in results], [x.stats for x in results])

        own.warmup()
        return answer

    modes = {"guided": mode(llm, True), "plain": mode(plain, True), "free": mode(plain, False)}
    runs = race(modes, alone([list(ids) for ids in schemas][:: inputs.every]))
    decoding = {
        name: sum(x.seconds - x.stats[0].prefill_seconds for x in run) / sum(x.tokens for x in run)
        for name, run in runs.items()
    }
    report = summary(llm, runs, [("guided", "plain")])
    return report | {"seconds_a_token_after_prefill": decoding}
