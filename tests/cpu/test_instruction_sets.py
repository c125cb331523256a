"""Every call of `cases.py`, replayed on each instruction set and under the sanitizers.

The results are compared with this processor's, which `test_kernels.py` compares with XLA's.
"""

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec.cpu import build
from jspec.cpu import calls as cpp
from jspec.loading.cpu_check import results
from jspec.ops.kernels import CPP_KERNELS
from tests.cpu.cases import CASES

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
STRICT = [*build.FLAGS, "-Wall", "-Wextra", "-Werror", "-I", build.SOURCES]
ARM_COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
X86 = {
    "avx2": ["avx2", "fma", "f16c"],
    "avx512": ["avx512f", "avx512bw"],
    "avx512 with vnni": ["avx512f", "avx512bw", "avx512vnni"],
    "avx512 with vnni and bf16": ["avx512f", "avx512bw", "avx512vnni", "avx512bf16"],
}


class Recorded(NamedTuple):
    name: str
    op: str
    options: dict
    inputs: list
    before: list  # what the outputs hold at first
    expected: list


@pytest.fixture(scope="module")
def calls():
    found, real = [], cpp.call

    def record(op, shapes, arrays, options, in_place=False):
        outputs = real(op, shapes, arrays, options, in_place)
        inputs = [np.zeros(0) if x is None else np.asarray(x) for x in arrays]
        before = [np.full(x.shape, 77, x.dtype) for x in shapes]
        before[0] = inputs[0] if in_place else before[0]
        found.append(Recorded(name, op, options, inputs, before, jax.device_get(outputs)))
        return outputs

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpp, "call", record)
        for name, case in CASES.items():  # noqa: B007
            results([case], CPP_KERNELS, lambda function: function)
    assert len({call.op for call in found}) == 7
    return found


def encoded(call):
    def line(*words):
        return " ".join(map(str, words)).encode() + b"\n"

    parts = [
        line(call.op, len(call.options), *(f"{k} {float(x)}" for k, x in call.options.items()))
    ]
    for arrays in (call.inputs, call.before):
        parts += [
            line(len(arrays)),
            *(line(x.ndim, *x.shape, x.nbytes) + x.tobytes() for x in arrays),
        ]
    return b"".join(parts)


def replayed(command, calls):
    done = subprocess.run(command, input=b"".join(map(encoded, calls)), capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    ends = np.cumsum([0, *(x.nbytes for call in calls for x in call.before)])
    assert len(done.stdout) == ends[-1]
    starts = iter(ends)
    return [
        [np.frombuffer(done.stdout, x.dtype, x.size, next(starts)).reshape(x.shape) for x in own]
        for own in (call.before for call in calls)
    ]


def last_row(call):
    inputs = [x[-1:] if i in (0, 5) else x for i, x in enumerate(call.inputs)]
    return call._replace(inputs=inputs, before=[call.before[0][-1:]])


def check(command, calls):
    outputs = replayed(command, calls)
    for call, own in zip(calls, outputs, strict=True):
        for ours, right in zip(own, call.expected, strict=True):
            if right.dtype == np.uint16:
                ours, right = (x.view(jnp.bfloat16).astype(np.float32) for x in (ours, right))
            limit = CASES[call.name].tolerance * np.abs(right[np.isfinite(right)]).max()
            exact = right.dtype == np.int32
            np.testing.assert_allclose(ours, right, 0, 0 if exact else limit, err_msg=call.name)
    products = [i for i, x in enumerate(calls) if x.name.startswith("product")]
    alone = replayed(command, [last_row(calls[i]) for i in products])
    for index, (row,) in zip(products, alone, strict=True):
        np.testing.assert_array_equal(row, outputs[index][0][-1:], calls[index].name)


def compiled(compiler, flags, folder):
    subprocess.run(
        [*compiler, *STRICT, *flags, HERE / "driver.cc", "-o", folder / "driver"], check=True
    )
    return folder / "driver"


@pytest.mark.skipif(build.ON_ARM, reason="needs a compiler for x86")
@pytest.mark.parametrize("name", X86)
def test_x86(name, calls, tmp_path):
    """What the processor lacks is compiled, and then runs on `emulated/immintrin.h`."""
    command = [*build.compiler(), build.THIS_PROCESSOR, "-dM", "-E", "-x", "c++", "/dev/null"]
    present, macros = (
        subprocess.check_output(command, text=True),
        [f"__{x.upper()}__" for x in X86[name]],
    )
    program = compiled(build.compiler(), [f"-m{x}" for x in X86[name]], tmp_path)
    if not all(macro in present for macro in macros):
        flags = ["-I", HERE / "emulated", "-Wno-psabi", "-DJSPEC_EMULATED", "-O1"]
        program = compiled(build.compiler(), [*flags, *(f"-D{x}" for x in macros)], tmp_path)
    check([program], calls)


@pytest.mark.skipif(
    not (shutil.which(ARM_COMPILER) and shutil.which(QEMU)),
    reason=f"needs {ARM_COMPILER} and {QEMU}",
)
@pytest.mark.parametrize("architecture", ["armv8-a", "armv8.2-a+dotprod"])
def test_neon(architecture, calls, tmp_path):
    check([QEMU, compiled([ARM_COMPILER], [f"-march={architecture}", "-static"], tmp_path)], calls)


@pytest.mark.skipif(not shutil.which("setarch"), reason="needs Linux")
@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_under_a_sanitizer(sanitizer, calls, tmp_path):
    flags = [build.THIS_PROCESSOR, f"-fsanitize={sanitizer}", "-O1"]
    # Older sanitizers crash at random where the kernel randomises more bits of an address.
    check(["setarch", "-R", compiled(build.compiler(), flags, tmp_path)], calls)
