import atexit
import functools
import os
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest
from filelock import FileLock

from tests import tiny

# Workers and subprocesses share this folder. CI sets it, so that its pytest calls do too.
if "JSPEC_TEST_CACHE" not in os.environ:
    os.environ["JSPEC_TEST_CACHE"] = tempfile.mkdtemp(prefix="jspec-tests-")
    atexit.register(shutil.rmtree, os.environ["JSPEC_TEST_CACHE"], ignore_errors=True)
SHARED = Path(os.environ["JSPEC_TEST_CACHE"])
MAPS = Path("/proc/self/maps")
MOST_MAPS = 35_000

# These must be set before jax and torch load.
os.environ["OMP_NUM_THREADS"] = "1"  # On shared cores, torch's threads spin for each other.
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(SHARED / "jax")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
if version("jaxlib").startswith("0.10."):  # Its older code generator compiles in half the time.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


def made_once(name, make):
    """Return a shared folder, which `make(folder)` fills for the first process that asks."""
    folder, done = SHARED / name, SHARED / f"{name}.done"
    with FileLock(SHARED / f"{name}.lock"):
        if not done.exists():
            make(folder)
            done.touch()
    return folder


@pytest.fixture(scope="session", autouse=True)
def simulated_clock():
    """On tiny weights a round's time is noise, which would decide what the tests draft."""
    from jspec.engine.core import EngineCore

    measure = EngineCore._measure

    def simulated(core, result):
        nodes = result.rounds.plan.shape.nodes
        each = 1 + 0.1 * (nodes > 0) + nodes * len(result.rounds.rows) / 64
        measure(core, result._replace(seconds=1e-3 * each * result.ran))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EngineCore, "_measure", simulated)
        yield


@pytest.fixture(scope="session", autouse=True)
def nothing_measured_in_the_users_cache(tmp_path_factory):
    """Each use of the notes gets an empty folder, so that no test depends on an earlier one."""
    readings, heads = map(tmp_path_factory.mktemp, ("head-readings", "heads"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jspec.drafters.formats.remembered.folder", lambda: readings)
        patch.setattr("jspec.loading.own_heads.root", lambda: heads)
        patch.setattr("jspec.loading.notes.folder", lambda: tmp_path_factory.mktemp("notes"))
        yield


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Keep notes and trained heads for the length of one test."""
    for name, owner in (("notes", "notes.folder"), ("heads", "own_heads.root")):
        (folder := tmp_path / "cache" / name).mkdir(parents=True)
        monkeypatch.setattr(f"jspec.loading.{owner}", lambda folder=folder: folder)
    return tmp_path / "cache"


@pytest.fixture(scope="module", autouse=True)
def quick_compilation(request):
    """Tiny models take far longer to compile than to run, and LLVM's optimiser is much of that."""
    import jax

    quick = not request.node.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", quick)


@pytest.fixture(autouse=True)
def room_for_compiled_code():
    """A program takes hundreds of memory maps, and XLA crashes at Linux's limit of 65,530."""
    yield
    if MAPS.exists() and MAPS.read_bytes().count(b"\n") > MOST_MAPS:
        import jax

        jax.clear_caches()


@pytest.fixture(scope="session")
def model():
    return made_once("model", tiny.write_model)


@pytest.fixture
def model_copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


@pytest.fixture(scope="session")
def prompts_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.txt"
    path.write_text("".join(f"{chr(33 + i % 90)}{i * 7919 % 1000}\n" for i in range(60)))
    return path


def trained(name, model, prompts_file, *flags):
    from jspec.cli.main import run
    from tests.helpers import train_arguments

    def train(out):
        assert run([*train_arguments(model, prompts_file, out), *flags]) == 0

    return made_once(name, train)


@pytest.fixture(scope="session")
def trained_head(model, prompts_file):
    """A head that `jspec train` made for the tiny model, so that many drafts are accepted."""
    return trained("head", model, prompts_file)


@pytest.fixture(scope="session")
def trained_block(model, prompts_file):
    """The same with `--method dspark`, for blocks of 4."""
    return trained("block", model, prompts_file, "--method", "dspark", "--unroll-steps", "4")


@pytest.fixture(scope="session")
def llm_with(model, request):
    """Return the tiny model with the drafter None, "ngram", "eagle3", or "tree" for that head.

    "ngram" runs on XLA, as accelerators do, and the others on the CPU kernels.
    """
    from jspec import LLM
    from tests.helpers import with_tree

    @functools.cache
    def load(drafter, **options):
        if drafter == "tree":
            return with_tree(load("eagle3", **options))
        folder = request.getfixturevalue("trained_head") if drafter == "eagle3" else drafter
        usual = {"max_num_seqs": 4, "num_draft_tokens": 3 if drafter else 0}
        usual["kernels"] = "xla" if drafter == "ngram" else "auto"
        return LLM(model, drafter=folder, **usual | options)

    return load
