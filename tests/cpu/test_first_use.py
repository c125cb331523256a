"""Compiling, checking and falling back, and the kernels' threads."""

import functools
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest

from jspec import LLM, JspecError, SamplingParams
from jspec.api.llm import engine_of
from jspec.cpu import build, calls, library
from jspec.loading import cpu_check, kernel_choice
from jspec.ops.packed import pack
from pallas_kernels.user_cache import cache_folder
from tests.cpu.cases import STORAGES, normal

GREEDY = SamplingParams(temperature=0, max_tokens=8)
# It stands for a compiler that takes a while to write its output, and counts its runs.
SLOW_COMPILER = """#!/bin/sh
case "$*" in *-dM*) echo "#define $PROCESSOR"; exit;; esac
for last; do :; done
echo run >>"$0.log"; printf half >"$last"; sleep 0.5; printf ' whole' >>"$last"
"""


@pytest.fixture
def first_use(monkeypatch, tmp_path):
    """Forget that the kernels were prepared, in this process and in the cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in ("start_cpp", "warn_once"):
        monkeypatch.setattr(
            kernel_choice, name, functools.cache(getattr(kernel_choice, name).__wrapped__)
        )


def assert_falls_back(model, cause):
    with pytest.warns(UserWarning, match=f"{cause}.*using XLA") as warned:
        llms = [LLM(model, drafter=None) for _ in range(2)]
    assert len(warned) == 1 and all("xla kernels" in repr(llm) for llm in llms)
    with pytest.raises(JspecError, match=cause):
        LLM(model, kernels="cpu")
    return llms[0]


def test_without_a_compiler_xla_runs(first_use, model, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    llm = assert_falls_back(model, "no-such-compiler: No such file")
    assert len(llm.generate("a", GREEDY)[0].token_ids) == 8


def test_a_compilers_error_is_named(first_use, model, monkeypatch):
    monkeypatch.setenv("CXX", "c++ -include missing.h")
    assert_falls_back(model, "c.. failed: .*missing.h")


def test_wrong_results_fail_the_self_check(model, monkeypatch, tmp_path, request):
    (path := tmp_path / "kernels.so").symlink_to(build.library(cache_folder("cpu")))
    request.getfixturevalue("first_use")
    monkeypatch.setattr(build, "library", lambda _: path)
    monkeypatch.setattr(calls, "product", lambda *x, right=calls.product: 1.05 * right(*x))
    assert_falls_back(model, "failed their self-check .product, bfloat16: it is off")
    assert not path.with_suffix(".passed").exists()


def test_xla_means_no_native_code(model, monkeypatch):
    monkeypatch.setattr(kernel_choice, "start_cpp", None)
    monkeypatch.setattr(calls, "call", None)
    llm = LLM(model, kernels="xla")
    assert "xla kernels" in repr(llm) and len(llm.generate("abab", GREEDY)[0].token_ids) == 8


@pytest.mark.wheel
def test_auto_picks_the_kernels_and_they_give_xlas_ids(model):
    ours, right = (LLM(model, drafter=None, kernels=x) for x in ("auto", "xla"))
    assert "cpu kernels" in repr(ours) and engine_of(ours).models.verifier.kernels.cpp
    assert ours.generate("abc", GREEDY)[0].token_ids == right.generate("abc", GREEDY)[0].token_ids


def test_racing_builds_compile_once_for_each_processor(first_use, monkeypatch, tmp_path):
    (compiler := tmp_path / "compiler").write_text(SLOW_COMPILER)
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    with ThreadPoolExecutor(3) as pool:  # Each takes the file's lock as a process would.
        assert set(pool.map(lambda _: build.library(tmp_path).read_text(), range(3))) == {
            "half whole"
        }
    first = build.library(tmp_path)
    monkeypatch.setenv("PROCESSOR", "another")
    assert build.library(tmp_path) != first
    assert (tmp_path / "compiler.log").read_text().split() == ["run", "run"]
    build.library(tmp_path).write_text("cut")
    assert build.library(tmp_path).read_text() == "half whole"
    build.library(tmp_path).chmod(0o777)  # Anyone could have changed it, and its checksum.
    assert build.library(tmp_path).stat().st_mode & 0o777 == 0o700
    assert len((tmp_path / "compiler.log").read_text().split()) == 4


def test_a_cache_that_cannot_be_written_costs_only_time(monkeypatch, tmp_path, caplog):
    real, folders = build.library(cache_folder("cpu")), []

    def built_in(folder):
        folder.mkdir(parents=True, exist_ok=True)
        folders.append(folder)
        return real

    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(build, "library", built_in)
    assert kernel_choice.start_cpp.__wrapped__().result() is None
    assert "The CPU kernels are not kept" in caplog.text and not folders[0].exists()


@pytest.mark.parametrize("value", ["0", "two", "-1", "1.5"])
def test_a_bad_thread_count_is_refused(first_use, model, monkeypatch, value):
    monkeypatch.setenv("JSPEC_NUM_THREADS", value)
    with pytest.raises(JspecError, match="JSPEC_NUM_THREADS must be an integer"):
        LLM(model)


@pytest.mark.skipif(sys.platform != "linux", reason="needs taskset")
def test_the_thread_count_follows_the_limit(monkeypatch):
    monkeypatch.delenv("JSPEC_NUM_THREADS", raising=False)
    program = "from jspec.cpu import library; print(library.thread_count())"
    command = ["taskset", "-c", str(min(os.sched_getaffinity(0))), sys.executable, "-c", program]
    assert subprocess.check_output(command, text=True) == "1\n"
    monkeypatch.setenv("JSPEC_NUM_THREADS", " 7 ")
    assert library.thread_count() == 7


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_threads_sleep():
    def states():
        lines = (path.read_text() for path in Path("/proc/self/task").glob("*/stat"))
        return [line.split()[2] for line in lines if "(jspec-kernels)" in line]

    weight = pack(jax.device_put(cpu_check.matrix(STORAGES["bfloat16"], 512, 512)))
    weight.project(normal(8, 512)).block_until_ready()
    deadline = time.monotonic() + 30
    while "R" in states() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert states() == ["S"] * (library.thread_count() - 1)
