"""The section on agents: whole tool loops, with model-written tasks and tools."""

import json
from dataclasses import replace
from typing import Any

from comparison.any_model import HEADLESS_MODEL
from comparison.inputs import GREEDY, Inputs, load
from comparison.timing import Answers, Json, Mode, Prompts, all_stats, alone, compared, race
from jspec import LLM
from jspec.api.llm import engine_of, llm_over

MOST_TURNS = 4
CODE = "def area(width, height):\n    result = width + height\n    return result\n"
TASKS = [
    "What is the weather in Oslo? Answer in one sentence.",
    "Look up the order A-0071, and tell me what is in it and when it arrives.",
    "Read the file shapes.py, and show me the function with its bug fixed.",
]


def get_weather(city: str) -> Any:
    """Get the weather in a city.

    Args:
        city: The city's name.
    """
    return {"city": city, "sky": "light rain", "celsius": 7}


def find_order(order_id: str) -> Any:
    """Look up an order.

    Args:
        order_id: The order's id.
    """
    return {"id": order_id, "items": ["desk lamp", "two notebooks"], "arrives": "Friday, 9 May"}


def read_file(path: str) -> Any:
    """Read a text file.

    Args:
        path: The file's path.
    """
    return CODE


TOOLS: dict[str, Any] = {x.__name__: x for x in (get_weather, find_order, read_file)}


def _loop(llm: LLM, transcripts: list[Any]) -> Mode:
    def answer(prompts: Prompts) -> Answers:
        """A prompt holds a task's number. The warm-up's is none, and gets one short answer."""
        ((number, *others),) = prompts
        if others:
            llm.generate(prompts, replace(GREEDY, max_tokens=8))
            return Answers([])
        messages: list[Any] = [{"role": "user", "content": TASKS[number]}]
        options: Any = {"chat_template_kwargs": {"enable_thinking": False}}
        results = []
        for _ in range(MOST_TURNS):
            results += llm.chat(messages, GREEDY, tools=list(TOOLS.values()), **options)
            calls = results[-1].tool_calls
            messages.append({"role": "assistant", "content": results[-1].text, "tool_calls": calls})
            for function in (call["function"] for call in calls):
                found = TOOLS[function["name"]](**json.loads(function["arguments"]))
                messages.append({"role": "tool", "content": json.dumps(found)})
            if not calls:
                break
        transcripts.append(messages)
        return Answers([x.token_ids for x in results], [x.stats for x in results])

    llm.warmup()
    return answer


def tool_loop(inputs: Inputs) -> Json:
    """Both modes reuse their prefixes, as a server does."""
    llm = load(HEADLESS_MODEL, enable_prefix_caching=True, max_model_len=2048)
    transcripts: list[Any] = []
    plain = llm_over(engine_of(llm).without_drafter())
    modes = {"speculative": _loop(llm, transcripts), "plain": _loop(plain, [])}
    runs = race(modes, alone([[number] for number in range(len(TASKS))]))
    fast, slow = map(all_stats, runs.values())
    return compared(*runs.values()) | {
        "setup": engine_of(llm).setup.description,
        "decoding_ratio": slow.decode_seconds / fast.decode_seconds,
        "transcripts": transcripts,
    }
