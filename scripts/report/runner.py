"""Running each step in a process of its own, and writing down its results as they come.

A crash, a hang or a broken CUDA context then costs one step. Each step also starts with the whole
device free, and its peak memory is its own. This module must not load JAX or torch.
"""

import json
import multiprocessing
import os
import pkgutil
import platform
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import distributions
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

FORMAT_VERSION = 1
OK = "ok"
FAILED = "failed"
UNFINISHED = "unfinished"
STEP_SHARE = 0.6  # of a part's time, so that a step that hangs leaves some to the others
LEAST_SECONDS = 20  # With less time left, no step starts.
EXIT_SECONDS = 10  # for a finished step to clean up
PACKAGES = ("jax", "flax", "libtpu", "torch", "transformers", "huggingface")  # as prefixes

Json = dict[str, Any]
Results = Iterator[Json]


class Step(NamedTuple):
    """`function` yields objects, which are merged. An "error" at any depth fails the step."""

    name: str
    function: str  # as "module:name"
    arguments: Mapping[str, Any]
    environment: Mapping[str, str] = {}


def attempt(measure: Callable[[], Any]) -> Any:
    """Return the measurement, or else its error, so that the step can go on."""
    try:
        return measure()
    except Exception:
        return {"error": traceback.format_exc()}


def run_part(path: Path, steps: Sequence[Step], seconds: float, tiny: bool) -> list[str]:
    """Run the steps that `path` does not hold as passed, new ones first. Return every status."""
    deadline = time.monotonic() + seconds
    report = _read(path, tiny)
    records = report["steps"]
    for step in steps:
        records.setdefault(step.name, {"status": UNFINISHED})

    def save() -> None:
        path.with_suffix(".tmp").write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
        path.with_suffix(".tmp").replace(path)

    save()
    pending = [step for step in steps if records[step.name]["status"] != OK]
    pending.sort(key=lambda step: "seconds" in records[step.name])
    for step in pending:
        if (started := time.monotonic()) > deadline - LEAST_SECONDS:
            break
        earlier = records[step.name]
        record: Json = {"status": UNFINISHED, "seconds": 0}
        if earlier["status"] == UNFINISHED and "seconds" in earlier:  # This may get less far.
            record["earlier_attempt"] = earlier
        records[step.name] = record
        end = deadline if step is pending[-1] else min(deadline, started + STEP_SHARE * seconds)
        try:
            for result in _results(step, end):
                record |= result | {"seconds": round(time.monotonic() - started, 1)}
                save()
            record["status"] = OK
        except TimeoutError:
            pass
        errors = list(_errors(record))
        record["status"] = FAILED if errors else record["status"]
        record["seconds"] = round(time.monotonic() - started, 1)
        save()
        said = [f"{path.stem}, {step.name}: {record['status']} after {record['seconds']:.0f} s"]
        print(*said, *errors, sep="\n", flush=True)
    return [records[step.name]["status"] for step in steps]


def _read(path: Path, tiny: bool) -> Json:
    names = ((x.metadata["Name"] or "", x.version) for x in distributions())
    setup = {
        "format_version": FORMAT_VERSION,
        "tiny": tiny,
        "versions": {"python": platform.python_version()}
        | {name: version for name, version in sorted(names) if name.startswith(PACKAGES)},
    }
    if not path.exists():
        return setup | {"steps": {}}
    try:
        report = json.loads(path.read_bytes())
        if all(report[key] == value for key, value in setup.items()):
            return report
    except (ValueError, LookupError, TypeError):
        pass
    raise SystemExit(f"error: {path} is not from a run like this one; choose another --out.")


def _errors(result: Any) -> Iterator[str]:
    if isinstance(result, dict):
        for key, value in result.items():
            yield from [value] if key == "error" else _errors(value)


def _results(step: Step, deadline: float) -> Results:
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(step, writer))
    process.start()
    writer.close()
    try:
        while True:
            if not reader.poll(max(deadline - time.monotonic(), 0)):
                raise TimeoutError
            if (result := json.loads(reader.recv())) is None:
                process.join(EXIT_SECONDS)
                return
            yield result
    except EOFError:
        process.join()
        yield {"error": f"The process ended with status {process.exitcode}."}
    finally:
        process.kill()
        process.join()


def _work(step: Step, pipe: Connection) -> None:
    os.environ.update(step.environment)
    try:
        for result in pkgutil.resolve_name(step.function)(**step.arguments):
            pipe.send(json.dumps(result))
    except Exception:
        pipe.send(json.dumps({"error": traceback.format_exc()}))
    pipe.send("null")
