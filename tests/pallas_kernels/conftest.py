import re
from functools import partial

import jax
import pytest

# An interpreter's own code need not be fast, and compiles in half the time.
QUICK = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    QUICK["xla_cpu_use_fusion_emitters"] = False


class Path:
    """Calls ops on one back end under `jit`, and checks that its kernels are the ones that run."""

    def __init__(self, name):
        self.name = name
        self.options = {"implementation": name, "interpret": name != "xla"}
        self._jitted = {}

    def kernels_of(self, op):
        last = "write_rows" if op.__name__ in ("softmax", "filtered_probs") else "block_masses"
        first = {"tpu": ["find_thresholds"], "gpu": ["survey_rows", "find_thresholds"]}
        if self.name == "xla":
            return set()
        names = [last] if op.__name__.startswith("chain") else [*first[self.name], last]
        return {f"{name}_{self.name}" for name in names}

    def __call__(self, op, *arguments, **options):
        key = (op, *options.items())
        if key not in self._jitted:
            quick = None if self.name == "xla" else QUICK
            self._jitted[key] = jax.jit(
                partial(op, **options, **self.options), compiler_options=quick
            )
            program = str(self._jitted[key].trace(*arguments).jaxpr)
            assert set(re.findall(r"name=(\w+_[gt]pu)\b", program)) == self.kernels_of(op)
        return jax.device_get(self._jitted[key](*arguments))


@pytest.fixture(scope="session", params=["xla", "tpu", pytest.param("gpu", marks=pytest.mark.slow)])
def run(request):
    return Path(request.param)
