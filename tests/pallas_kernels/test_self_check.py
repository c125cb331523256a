"""Kernels check themselves on first use. Here the CPU poses as a TPU, whose kernels have faults."""

import itertools
import warnings
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import pallas_kernels as pk
from jspec import LLM, JspecError
from jspec.cli.main import run
from jspec.loading import kernel_choice
from jspec.ops.kernels import Kernels
from pallas_kernels import backends, gpu, self_check, tpu, verdicts, xla
from pallas_kernels.cases import Case
from tests.helpers import tiered

PASSES = ("find_thresholds", "write_rows", "block_masses")
LOGITS = np.log(np.array([[1, 3]], np.float32))
# JAX keeps the trace of an op for each shape, with whatever fault was planted at the time.
UNUSED_SIZES = itertools.count(40)


def new_process():
    verdicts._problems.clear()
    backends.warn_once.cache_clear()


@pytest.fixture(autouse=True)
def checks(monkeypatch, tmp_path):
    """Return a list that gains an entry whenever the self-check runs."""
    ran, check = [], self_check.first_problem
    monkeypatch.setattr(
        self_check, "first_problem", lambda name, group: ran.append(name) or check(name, group)
    )
    monkeypatch.setattr(backends, "device_implementation", lambda *_: "tpu")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    new_process()
    yield ran
    new_process()


@pytest.fixture
def plant(monkeypatch):
    """Replace the TPU's passes by XLA's, and give the result of each named one to its fault."""

    def replace(**faults):
        monkeypatch.setattr(self_check, "VOCAB", 130 + next(UNUSED_SIZES))
        for name in PASSES:
            right, fault = getattr(xla, name), faults.get(name, lambda x: x)
            monkeypatch.setattr(tpu, name, lambda *x, interpret, a=right, b=fault: b(a(*x)))

    return replace


def raising(message):
    def fault(_):
        raise RuntimeError(message)

    return fault


def warnings_of(call):
    with warnings.catch_warnings(record=True, action="always") as caught:
        call()
    return [str(warning.message) for warning in caught]


def softmax_is_right():
    for op in (jax.jit(lambda x: pk.softmax(x)), pk.softmax):  # The first use is inside a trace.
        np.testing.assert_allclose(op(LOGITS), [[0.25, 0.75]], rtol=1e-6)


@pytest.mark.parametrize(
    ("faults", "problem"),
    tiered(
        cases := [
            ({"write_rows": lambda x: 1.001 * x}, "softmax: probabilities are off by 5.0e-04"),
            ({"find_thresholds": raising("no layout\nand a trace")}, "(softmax: no layout)"),
            ({"block_masses": lambda x: x[..., ::-1]}, "numbers differ"),
        ],
        quick=cases[:2],
        slow=cases[2:],
    ),
)
def test_a_faulty_kernel_gives_one_warning_and_the_xla_path(plant, checks, faults, problem):
    plant(**faults)
    (message,) = warnings_of(softmax_is_right)
    assert problem in message
    assert "using XLA" in message
    new_process()
    assert warnings_of(softmax_is_right) == [message]
    assert checks == ["tpu"]


def test_a_model_falls_back_too_but_an_explicit_choice_is_an_error(plant, model):
    plant(find_thresholds=raising("no layout"))
    with pytest.warns(UserWarning, match="failed their self-check"):
        assert "xla kernels (the kernels failed their self-check)" in repr(LLM(model, drafter=None))
    with pytest.raises(JspecError, match=r"failed their self-check .*no layout"):
        LLM(model, drafter=None, kernels="tpu")
    with pytest.raises(ValueError, match=r"failed their self-check .*no layout"):
        pk.softmax(LOGITS, implementation="tpu")


def test_a_failure_on_another_host_counts_here(monkeypatch):
    monkeypatch.setattr(self_check, "first_problem", lambda *_: None)
    assert kernel_choice.choose_kernels("auto") == ("tpu", Kernels("cpu", "tpu", "tpu"))
    monkeypatch.setattr(kernel_choice, "in_any_process", lambda *_: True)
    assert kernel_choice.choose_kernels("auto") == ("xla", Kernels("cpu"))
    with pytest.raises(JspecError, match="another host"):
        kernel_choice.choose_kernels("tpu")


@pytest.mark.parametrize("group", ["attention", "products"])
@pytest.mark.parametrize("factor", [1.5, np.nan])
def test_a_models_kernels_fail_alone(monkeypatch, group, factor):
    def cases_of(own):
        def op(x, implementation, interpret):
            return x * factor if (own, implementation) == (group, "tpu") else x

        return SimpleNamespace(checked=lambda _: [Case("a case", op, lambda: (LOGITS,), 0.01)])

    monkeypatch.setattr(self_check, "cases_of", cases_of)
    verdicts.store("tpu", None)
    with pytest.warns(UserWarning, match=f"TPU {group} kernels failed .*a case: it is off"):
        chosen = kernel_choice.choose_kernels("auto")
    assert chosen == ("tpu", replace(Kernels("cpu", "tpu", "tpu"), **{group: "xla"}))
    with pytest.raises(JspecError, match=group):
        kernel_choice.choose_kernels("tpu")


def test_xla_and_interpreted_kernels_need_no_check(checks):
    jax.eval_shape(lambda x: pk.softmax(x, implementation="xla"), LOGITS)
    jax.eval_shape(lambda x: pk.softmax(x, implementation="tpu", interpret=True), LOGITS)
    assert checks == []


def test_a_verdict_holds_for_one_device_and_its_versions(monkeypatch):
    ran = []
    monkeypatch.setattr(self_check, "first_problem", lambda name, _: ran.append(name))

    def is_checked():
        new_process()
        ran.clear()
        assert verdicts.resolve("auto") == verdicts.resolve("tpu") == "tpu"
        return ran == ["tpu"]

    assert [is_checked(), is_checked()] == [True, False]
    for damaged in ('{"format_ver', "[]", "{}"):
        verdicts.file_of("tpu").write_text(damaged)
        assert [is_checked(), is_checked()] == [True, False]
    monkeypatch.setattr(jax, "__version__", "9.9")
    assert [is_checked(), is_checked()] == [True, False]

    class Other:
        device_kind, client = "Another chip", jax.devices()[0].client

    monkeypatch.setattr(jax, "local_devices", lambda: [Other])
    assert [is_checked(), is_checked()] == [True, False]


@pytest.mark.parametrize("message", ["RESOURCE_EXHAUSTED: 2 MiB", "CUDA_ERROR_OUT_OF_MEMORY"])
def test_a_lack_of_memory_is_not_held_against_the_next_process(plant, message):
    plant(find_thresholds=raising(message))
    assert len(warnings_of(softmax_is_right)) == 1
    assert not verdicts.file_of("tpu").exists()


def test_a_cache_that_cannot_be_written_only_repeats_the_check(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(self_check, "first_problem", lambda *_: None)
    (tmp_path / "jspec").write_text("a file")
    assert verdicts.resolve("auto") == "tpu"
    assert "not kept" in caplog.text


def test_doctor_replaces_a_stored_verdict(monkeypatch, capsys):
    monkeypatch.setattr(self_check, "first_problem", lambda *_: "ptxas is missing")
    assert verdicts.problem("tpu")
    monkeypatch.setattr(self_check, "first_problem", lambda *_: None)
    for name in ("check_ops", "check_model_ops"):
        monkeypatch.setattr(f"jspec.cli.doctor.{name}", lambda *_: [])
    assert run(["doctor"]) == 0
    assert "Back end  tpu" in capsys.readouterr().out
    new_process()
    monkeypatch.delattr(self_check, "first_problem")
    assert verdicts.problem("tpu") is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tpu", "gpu"])
def test_the_real_kernels_pass_when_interpreted(monkeypatch, name):
    module = {"tpu": tpu, "gpu": gpu}[name]
    for each in PASSES:
        real = getattr(module, each)
        monkeypatch.setattr(module, each, lambda *x, interpret, real=real: real(*x, interpret=True))
    monkeypatch.setattr(backends, "device_implementation", lambda *_: name)
    with warnings.catch_warnings(action="error", category=UserWarning), jax.debug_nans(True):
        assert verdicts.resolve("auto") == name
