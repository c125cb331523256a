import re
import shutil

import jax
import pytest

import pallas_kernels as pk
from jspec.cli.main import run
from jspec.loading import cpu_check
from jspec.tools import kernel_checks
from pallas_kernels import gpu, tpu
from pallas_kernels.self_check import cases_of
from tests import tiny

SMALL = ["doctor", "--batch-size", "2", "--vocab-size", "200"]


@pytest.mark.slow
def test_doctor_checks_every_op_of_both_kernels_and_says_that_they_are_interpreted(capsys):
    assert run(SMALL) == 0
    out = capsys.readouterr().out
    assert f"jax {jax.__version__}" in out
    assert "Back end  cpu" in out
    assert all(f"{chip} kernels, interpreted" in out for chip in ("TPU", "GPU"))
    checked = [line[:52].strip() for line in out.splitlines() if line.endswith("matches XLA")]
    of_models = [x.name for group in ("attention", "products") for x in cases_of(group).timed(True)]
    of_cpu = [case.name for case in cpu_check.checked()]
    assert sorted(checked) == sorted([*2 * [*pk.__all__, *of_models], *of_cpu])


def test_doctor_reports_a_wrong_kernel_and_one_that_does_not_compile(capsys, monkeypatch):
    def refuse(*_, **__):
        raise NotImplementedError("no such layout\nand a long trace")

    every, write = kernel_checks.arguments, tpu.write_rows
    monkeypatch.setattr(kernel_checks, "arguments", lambda *a: {"softmax": every(*a)["softmax"]})
    monkeypatch.setattr(tpu, "write_rows", lambda *a, **k: 1.001 * write(*a, **k))
    monkeypatch.setattr(gpu, "find_thresholds", refuse)
    assert run([*SMALL[:-1], "201"]) == 1  # a shape of its own, so that no other test sees these
    out, err = capsys.readouterr()
    assert "FAILED: probabilities are off by 5.0e-04" in out
    assert "FAILED: no such layout\n" in out
    assert "--kernels xla" in err


@pytest.mark.parametrize("flag", ["--batch-size", "--vocab-size"])
def test_a_bad_size_is_named(capsys, flag):
    assert run(["doctor", flag, "0"]) == 1
    assert flag in capsys.readouterr().err


def test_doctor_measures_a_drafter_that_has_no_wiring(model, capsys):
    assert run(["doctor", "--model", str(model)]) == 0
    out = capsys.readouterr().out
    assert "n-gram drafter" in out
    assert "On 5 prompts, greedy: mean acceptance length" in out


@pytest.mark.slow
def test_doctor_prints_the_override_that_restores_a_head(model, trained_head, tmp_path, capsys):
    head = shutil.copytree(trained_head, tmp_path / "head")
    tiny.edit_config(head, norm_output=False)
    assert run(["doctor", "--model", str(model), "--drafter", str(head)]) == 0
    out = capsys.readouterr().out
    assert "Layout    EAGLE-3, speculators layout" in out
    assert "embed_tokens is absent: the model's embedding" in out
    assert """--drafter-overrides '{"norm_output": true}'""" in out
    before, after = map(float, re.findall(r"acceptance length (\S+)", out))
    assert after > before


@pytest.mark.sweep
def test_doctor_says_when_no_override_helps(model, trained_head, tmp_path, capsys):
    for head, verdict in [(trained_head, "wired as it was"), (tiny.write_eagle1(tmp_path), "low")]:
        assert run(["doctor", "--model", str(model), "--drafter", str(head)]) == 0
        assert verdict in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--batch-size", "2"], "not --model"),
        (["--drafter", "none"], "no drafting to check"),
        (["--drafter-overrides", "rope_theta=5"], "takes JSON"),
    ],
)
def test_flags_that_doctor_cannot_follow_are_named(model, capsys, flags, message):
    assert run(["doctor", "--model", str(model), *flags]) == 1
    assert message in capsys.readouterr().err
