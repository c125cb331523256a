"""Run the usual clients, at their default settings, against a local server of a scripted model.

    pip install -r scripts/requirements-clients.txt
    python scripts/check_clients.py [PYTHON]    # the one that has jspec[serve]; by default this one

Each holds a plain, a streamed, a structured and a two-step tool conversation, with calls in JSON
and in XML. Telemetry is off, and this process can reach no address but loopback.
"""

import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import pydantic
from oracles import scripted

MODEL = "scripted"
QUESTION = "What is the weather?"
ASKED: list[Any] = [{"role": "user", "content": QUESTION}]
SETTINGS = {
    "OPENAI_API_KEY": "key",
    "ANTHROPIC_API_KEY": "key",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # Else it fetches prices as it is imported.
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}
called: list[dict[str, Any]] = []

Answers = tuple[Any, Any, Any, Any]  # plain, streamed, structured, and after the tool's result


class Forecast(pydantic.BaseModel):
    """The sky over a city."""

    sky: Literal["rain"]


def weather(city: str, zip_code: str, days: int) -> str:
    """Return the weather in a city."""
    called.append({"city": city, "zip_code": zip_code, "days": days})
    return "Rain"


SCHEMA = pydantic.TypeAdapter(weather).json_schema()  # type: ignore[arg-type]
TOOLS: Any = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


def chat_completions(create: Any, structured: Any) -> Answers:
    message = create(messages=ASKED, tools=TOOLS).choices[0].message
    (call,) = message.tool_calls
    result = weather(**json.loads(call.function.arguments))
    turns = [*ASKED, message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    return (
        create(messages=ASKED).choices[0].message.content,
        "".join(x.choices[0].delta.content or "" for x in create(messages=ASKED, stream=True)),
        structured,
        create(messages=turns, tools=TOOLS).choices[0].message.content,
    )


def with_openai() -> Answers:
    import openai

    chat = openai.OpenAI().chat.completions
    parsed = chat.parse(model=MODEL, messages=ASKED, response_format=Forecast)
    return chat_completions(
        lambda **x: chat.create(model=MODEL, **x), parsed.choices[0].message.parsed
    )


def with_openai_responses() -> Answers:
    import openai

    responses: Any = openai.OpenAI().responses
    tools = [{"type": "function", **TOOLS[0]["function"]}]
    with responses.stream(model=MODEL, input=ASKED, tools=tools) as stream:
        (call,) = stream.get_final_response().output
    result = {"type": "function_call_output", "call_id": call.call_id}
    result["output"] = weather(**json.loads(call.arguments))
    with responses.stream(model=MODEL, input=QUESTION) as stream:
        streamed = "".join(x.delta for x in stream if x.type == "response.output_text.delta")
    return (
        responses.create(model=MODEL, input=QUESTION).output_text,
        streamed,
        responses.parse(model=MODEL, input=QUESTION, text_format=Forecast).output_parsed,
        responses.create(model=MODEL, input=[*ASKED, call, result], tools=tools).output_text,
    )


def with_anthropic() -> Answers:
    import anthropic

    client: Any = anthropic.Anthropic()
    usual = {"model": MODEL, "max_tokens": 200, "messages": ASKED}
    with client.messages.stream(**usual) as stream:
        streamed = "".join(stream.text_stream)
    runner = client.beta.messages.tool_runner(**usual, tools=[anthropic.beta_tool(weather)])
    return (
        client.messages.create(**usual).content[0].text,
        streamed,
        client.messages.parse(**usual, output_format=Forecast).parsed_output,
        runner.until_done().content[0].text,
    )


def with_openai_agents() -> Answers:
    from agents import Agent, Runner, function_tool

    async def run(**options: Any) -> Any:
        agent = Agent(name="a", model=MODEL, instructions="Be brief.", **options)
        return (await Runner.run(agent, QUESTION)).final_output

    async def converse() -> Answers:
        events = Runner.run_streamed(Agent(name="a", model=MODEL), QUESTION).stream_events()
        raw = [x.data async for x in events if x.type == "raw_response_event"]
        streamed = "".join(x.delta for x in raw if x.type == "response.output_text.delta")
        tools = [function_tool(weather)]
        return await run(), streamed, await run(output_type=Forecast), await run(tools=tools)

    return asyncio.run(converse())


def with_pydantic_ai() -> Answers:
    from pydantic_ai import Agent

    async def run(**options: Any) -> Any:
        return (await Agent(f"openai:{MODEL}", **options).run(QUESTION)).output

    async def converse() -> Answers:
        async with Agent(f"openai:{MODEL}").run_stream(QUESTION) as stream:
            streamed = "".join([x async for x in stream.stream_text(delta=True)])
        return await run(), streamed, await run(output_type=Forecast), await run(tools=[weather])

    return asyncio.run(converse())


def with_langchain() -> Answers:
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model=MODEL)
    calling = chat.bind_tools([own := tool(weather)])
    message = calling.invoke(ASKED)
    both = (
        chat.with_structured_output(Forecast, method=x) for x in ("json_schema", "function_calling")
    )
    first, second = (x.invoke(ASKED) for x in both)
    return (
        chat.invoke(ASKED).content,
        "".join(x.content for x in chat.stream(ASKED)),
        first if first == second else (first, second),
        calling.invoke([*ASKED, message, own.invoke(message.tool_calls[0])]).content,
    )


def with_litellm() -> Answers:
    import litellm

    def create(**options: Any) -> Any:
        return litellm.completion(model=f"openai/{MODEL}", **options)

    text = create(messages=ASKED, response_format=Forecast).choices[0].message.content
    return chat_completions(create, Forecast.model_validate_json(text))


CLIENTS = [
    ("openai", with_openai),
    ("openai", with_openai_responses),
    ("anthropic", with_anthropic),
    ("openai-agents", with_openai_agents),
    ("pydantic-ai-slim", with_pydantic_ai),
    ("langchain-openai", with_langchain),
    ("litellm", with_litellm),
]


@contextmanager
def serving(python: str, call_format: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        model = scripted.write_scripted(Path(folder), call_format)
        command = [python, "-m", "jspec", "serve", str(model), "--served-model-name", MODEL]
        command += ["--port=0", "--api-key=key", "--max-num-seqs=1", "--num-draft-tokens=2"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                said = ""
                while not (url := re.search(r"Serving on (\S+)", said)):
                    if not (line := server.stderr.readline() if server.stderr else ""):
                        raise SystemExit(said)
                    said += line
                yield url[1]
            finally:
                server.kill()


def only_loopback(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("socket.connect", "socket.getaddrinfo"):
        address = arguments[1] if event == "socket.connect" else arguments
        if address[0] not in ("127.0.0.1", b"127.0.0.1"):
            raise OSError(f"A client tried to reach {address[0]}.")


def check(call_format: str) -> bool:
    expected = (scripted.GREETING, scripted.GREETING, Forecast(sky="rain"), scripted.REPORT)
    passed = True
    for package, converse in CLIENTS:
        called.clear()
        try:
            answers: Any = converse()
        except Exception:
            answers = traceback.format_exc(-1)
        good = answers == expected and called == [scripted.ARGUMENTS]
        verdict = "passed" if good else f"FAILED: {answers} {called}"
        print(f"{call_format}, {converse.__name__}, {metadata.version(package)}: {verdict}")
        passed &= good
    return passed


def main(python: str = sys.executable, call_format: str | None = None) -> None:
    if call_format is None:  # Clients keep their first address, so each format gets a process.
        runs = [subprocess.run([sys.executable, __file__, python, x]) for x in scripted.FORMATS]
        sys.exit(any(run.returncode for run in runs))
    sys.addaudithook(only_loopback)
    with serving(python, call_format) as url:
        os.environ.update(SETTINGS, OPENAI_BASE_URL=f"{url}/v1", ANTHROPIC_BASE_URL=url)
        sys.exit(not check(call_format))


if __name__ == "__main__":
    main(*sys.argv[1:])
