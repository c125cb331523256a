"""Run jspec from a checkout, in a `.venv` that is set up on first use.

python3 scripts/run.py generate "Why is the sky blue?"    any jspec command
python3 scripts/run.py test                               pytest, with any further arguments
python3 scripts/run.py lint                               ruff and mypy

A jspec command also installs JAX's support for an NVIDIA GPU or a TPU, if the machine has one.
"""

import hashlib
import os
import runpy
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
EXTRAS = {("--plot",): "plot", ("--json-schema", "--regex", "--choice", "--tool"): "structured"}


def python(*arguments: str, cwd: "Path | None" = None) -> None:
    """Run the environment's Python, and exit with its status if it fails."""
    try:
        status = subprocess.call([PYTHON, *arguments], cwd=cwd)
    except KeyboardInterrupt:
        status = 130
    if status:
        sys.exit(status)


def install(extra: str = "", reason: str = "") -> None:
    """Install the project with `extra`, unless that was done for this `pyproject.toml`."""
    stamp = VENV / f"installed-{extra or 'jspec'}"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing into {VENV}{reason} ...", file=sys.stderr)
    if not (PYTHON.exists() and any(PYTHON.parent.glob("pip*"))):
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    target = f".[{extra}]" if extra else "."
    options = ["--quiet", "--disable-pip-version-check"]
    if not sys.dont_write_bytecode:  # Python compiles what it imports, far less than pip would.
        options.append("--no-compile")
    python("-m", "pip", "install", *options, "-e", target, cwd=ROOT)
    stamp.write_text(wanted)


def install_for_accelerator() -> None:
    """Install the extra that lets JAX use this machine's GPU or TPU, if it has one."""
    found = runpy.run_path(str(ROOT / "jspec/loading/hardware.py"))["find_accelerator"]()
    if found and found.extra:
        reason = f", with the {found.extra} extra for the {found.name} (JAX_PLATFORMS=cpu skips it)"
        install(found.extra, reason)


def main(arguments: "list[str]") -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("error: jspec needs Python 3.11 or later.")
    if arguments[:1] == ["test"]:
        install("test")
        os.environ.setdefault("JAX_PLATFORMS", "cpu")  # Another command may have installed CUDA.
        python("-m", "pytest", "-n", "2", "--dist", "loadfile", *arguments[1:], cwd=ROOT)
    elif arguments == ["lint"]:
        install("lint")
        for tool in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]):
            python("-m", *tool, cwd=ROOT)
    else:
        needed = (x for flags, x in EXTRAS.items() if any(y.startswith(flags) for y in arguments))
        install("serve" if arguments[:1] == ["serve"] else next(needed, ""))
        install_for_accelerator()
        python("-m", "jspec", *arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
