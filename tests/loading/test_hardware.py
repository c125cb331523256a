"""Finding a GPU or TPU, from a stand-in for nvidia-smi and for the list of PCI devices."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import pytest
import run as run_script

import jspec
from jspec import LLM
from jspec.loading import hardware
from jspec.loading.device import warn_of_unused_accelerator
from jspec.loading.hardware import find_accelerator

T4 = "Tesla T4, 7.5, 580.65.06"
CHOICES = ("JAX_PLATFORMS", "JAX_PLATFORM_NAME", "CUDA_VISIBLE_DEVICES", "JAX_CUDA_VISIBLE_DEVICES")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="JAX drives them only on Linux")


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    """Return a function that makes nvidia-smi print its argument. Until then there is none."""
    for name in CHOICES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(hardware, "PCI_DEVICES", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))

    def write(listed):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listed}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return write


@pytest.fixture
def platforms():
    """Return a function that sets `jax_platforms`, which starts unset. The back end stays."""
    jax.devices()
    before = jax.config.jax_platforms
    jax.config.update("jax_platforms", None)
    warn_of_unused_accelerator.cache_clear()
    yield lambda value: jax.config.update("jax_platforms", value)
    jax.config.update("jax_platforms", before)


@pytest.mark.parametrize(
    ("listed", "extra"),
    [
        (T4, "cuda"),
        ("NVIDIA GeForce RTX 5090, 12.0, 590.44", "cuda"),
        ("NVIDIA A100-SXM4-80GB, 8.0, 550.54.15", "cuda12"),
        (f"{T4}\nTesla V100-SXM2-16GB, 7.0, 580.65.06", "cuda12"),
        ("Tesla T4, 7.5, 515.65.01", None),
    ],
)
def test_the_extra_suits_the_driver_and_the_oldest_card(plug_in, listed, extra):
    plug_in(listed)
    assert find_accelerator().extra == extra


def test_a_missing_or_failing_nvidia_smi_means_no_card(plug_in):
    assert find_accelerator() is None
    plug_in("NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver.")
    assert find_accelerator() is None


@pytest.mark.parametrize(
    ("name", "value", "found"),
    [
        ("JAX_PLATFORMS", "cpu", False),
        ("JAX_PLATFORMS", "cuda,cpu", True),
        ("JAX_PLATFORMS", "", True),
        ("JAX_PLATFORM_NAME", "cpu", False),
        ("CUDA_VISIBLE_DEVICES", "", False),
        ("CUDA_VISIBLE_DEVICES", "-1", False),
        ("CUDA_VISIBLE_DEVICES", "1,0", True),
        ("CUDA_VISIBLE_DEVICES", "GPU-8932f937", True),
    ],
)
def test_a_choice_of_the_cpu_is_respected(plug_in, monkeypatch, name, value, found):
    plug_in(T4)
    monkeypatch.setenv(name, value)
    assert (find_accelerator() is not None) == found


@pytest.mark.parametrize(
    ("vendor", "device", "found"),
    [("0x1ae0", "0x0063", ("TPU", "tpu")), ("0x1ae0", "0x0042", None), ("0x8086", "0x0063", None)],
)
def test_a_tpu_is_told_from_other_pci_devices(plug_in, tmp_path, vendor, device, found):
    (folder := tmp_path / "0000:00:04.0").mkdir()
    (folder / "vendor").write_text(f"{vendor}\n")
    (folder / "device").write_text(f"{device}\n")
    assert find_accelerator() == found


def test_only_the_first_load_beside_an_unused_card_warns(model, plug_in, platforms):
    plug_in("Tesla V100-SXM2-16GB, 7.0, 550.54.15")
    with pytest.warns(UserWarning, match=r"on the CPU.*Tesla V100.*\[cuda12\]") as caught:
        for _ in range(2):
            LLM(model, drafter=None, kernels="xla")
    assert len(caught) == 1


@pytest.mark.parametrize(("backend", "chosen"), [("gpu", None), ("cpu", "cpu")])
def test_a_card_in_use_or_a_chosen_cpu_gives_no_warning(
    plug_in, platforms, monkeypatch, backend, chosen
):
    plug_in(T4)
    platforms(chosen)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    with warnings.catch_warnings(action="error"):
        warn_of_unused_accelerator()


@pytest.mark.parametrize(
    ("arguments", "variables", "extras"),
    [
        (["generate", "Hi"], {}, ["", "cuda"]),
        (["serve"], {}, ["serve", "cuda"]),
        (["generate", "Hi"], {"JAX_PLATFORMS": "cpu"}, [""]),
        (["test"], {}, ["test"]),
    ],
)
def test_run_py_installs_the_extra_for_the_card(plug_in, monkeypatch, arguments, variables, extras):
    plug_in(T4)
    installed = []
    monkeypatch.setattr(os, "environ", dict(os.environ) | variables)
    monkeypatch.setattr(run_script, "ROOT", Path(jspec.__file__).parents[1])  # or the wheel's
    monkeypatch.setattr(run_script, "install", lambda extra, *_: installed.append(extra))
    monkeypatch.setattr(run_script, "python", lambda *_, **__: None)
    run_script.main(arguments)
    assert installed == extras


def test_the_search_needs_no_installed_package():
    subprocess.run([sys.executable, "-I", "-S", hardware.__file__], check=True)
