"""Load a new `jspec serve` on loopback with streaming clients, a fifth of whom leave mid-stream.

Further arguments go to the server. Needs the `test` extra, and Linux for the memory. Prints JSON.
"""

import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import openai
import typer
from prometheus_client.parser import text_string_to_metric_families

from jspec.text.prompt_files import read_prompts
from jspec.tools.bench import environment

app = typer.Typer(add_completion=False)


class Outcome(NamedTuple):
    kind: str  # "finished", "left" or "lost"
    first_token_seconds: float
    tokens: int
    server_bytes: float


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def main(
    context: typer.Context,
    prompts: Path,
    clients: int = 32,
    requests: int = 500,
    max_tokens: int = 64,
) -> None:
    chats: list[Any] = [prompt.messages for prompt in read_prompts(prompts)]
    command = [sys.executable, "-m", "jspec", "serve", "--port", "0", *context.args]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            started = time.perf_counter()
            for line in server.stderr or ():
                print(line, end="", file=sys.stderr)
                if found := re.match(r"Serving on (\S+)", line):
                    report = {"start_up_seconds": time.perf_counter() - started}
                    print(
                        json.dumps(
                            report | load(found[1], chats, clients, requests, max_tokens), indent=2
                        )
                    )
                    return
            raise typer.Exit(1)
        finally:
            server.terminate()


def load(
    url: str, chats: list[Any], clients: int, requests: int, max_tokens: int
) -> dict[str, Any]:
    http = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=http)
    model = client.models.list().data[0].id

    def metric(name: str) -> float:
        families = text_string_to_metric_families(http.get(f"{url}/metrics").text)
        return sum(x.value for family in families for x in family.samples if x.name == name)

    def ask(number: int) -> Outcome:
        started = time.perf_counter()
        first = 0.0
        tokens = 0
        kind = "lost"
        options: Any = {"max_completion_tokens": max_tokens, "temperature": 0.7, "seed": number}
        messages = chats[number % len(chats)]
        try:
            with client.chat.completions.create(
                model=model, messages=messages, stream=True, logprobs=True, **options
            ) as stream:
                for piece in stream:
                    first = first or time.perf_counter() - started
                    tokens += len(piece.choices[0].logprobs.content)
                    if piece.choices[0].finish_reason:
                        kind = "finished"
                    elif number % 5 == 0 and tokens >= max_tokens // 4:
                        kind = "left"
                        break
        except openai.APIError as error:
            print(error, file=sys.stderr)
        return Outcome(kind, first, tokens, metric("process_resident_memory_bytes"))

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        outcomes = list(pool.map(ask, range(requests)))
    seconds = time.perf_counter() - started
    time.sleep(1)
    waits = np.percentile([x.first_token_seconds for x in outcomes], [50, 99]).tolist()
    memory = np.array_split([x.server_bytes for x in outcomes], 5)
    return {
        "format_version": 1,
        "environment": environment(),
        **{kind: sum(x.kind == kind for x in outcomes) for kind in ("finished", "left", "lost")},
        "still_held": metric("jspec_requests_running") + metric("jspec_requests_waiting"),
        "tokens_per_second": sum(x.tokens for x in outcomes) / seconds,
        "requests_per_second": requests / seconds,
        "first_token_seconds": dict(zip(("median", "p99"), waits, strict=True)),
        "resident_bytes_by_fifth": [float(part.max()) for part in memory],
    }


if __name__ == "__main__":
    app()
