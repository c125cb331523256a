import logging
import os
import subprocess
import sys
import time

import jax
import pytest

from jspec.loading import compilation

PROGRAM = """
import jax, jspec.loading.compilation as c
c.use_persistent_cache()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: x + 1)(1.0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR"])
@pytest.mark.parametrize(("devices", "kept"), [(1, True), (2, False)])
def test_several_cpu_devices_keep_no_program(tmp_path, variable, devices, kept):
    """Its collectives would run out of order in the next run, and hang."""
    environment = {k: x for k, x in os.environ.items() if not k.startswith("JAX_")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment[variable] = str(tmp_path)
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)
    assert any(tmp_path.rglob("jit__lambda*-cache")) == kept


@pytest.mark.slow
@pytest.mark.wheel
def test_an_entry_that_was_cut_short_is_replaced(tmp_path):
    environment = {k: x for k, x in os.environ.items() if not k.startswith("JAX_")}

    def run():
        command = [sys.executable, "-W", "error::UserWarning", "-c", PROGRAM]
        subprocess.run(command, env=environment | {"XDG_CACHE_HOME": str(tmp_path)}, check=True)
        (entry,) = tmp_path.glob("jspec/jax/jit__lambda*-cache")
        return entry

    written = run().stat()
    entry = run()
    assert entry.stat().st_mtime_ns == written.st_mtime_ns
    os.truncate(entry, written.st_size // 2)
    assert run().stat().st_size > 0.9 * written.st_size


def test_a_wait_is_announced_only_if_something_compiles(monkeypatch, caplog):
    monkeypatch.setattr(compilation, "NOTICEABLE_SECONDS", 0)
    function = jax.jit(lambda x: x + 1)
    for _ in range(2):
        with caplog.at_level(logging.INFO, "jspec"), compilation.announcing_compilation("a sum"):
            function(1.0)
            time.sleep(0.1)
    assert caplog.messages == ["Compiling a sum; this happens once for each shape."]
