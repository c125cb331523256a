import atexit
import functools
import os
import shutil
import tempfile

import pytest

from tests import tiny

# Set before jax loads. The tests share compiled code with their subprocesses, and no one else.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="jspec-tests-")
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)


@pytest.fixture(scope="session", autouse=True)
def no_timed_product():
    """On tiny weights that timing is noise, which would decide what the tests compile."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jspec.engine.costs._free_tokens", lambda _: 32.0)
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_compilation(request):
    """Tiny models take far longer to compile than to run, and LLVM's optimiser is much of that."""
    import jax

    quick = not request.node.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", quick)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def model_copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


@pytest.fixture(scope="session")
def prompts_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.txt"
    path.write_text("".join(f"{chr(33 + i % 90)}{i * 7919 % 1000}\n" for i in range(60)))
    return path


@pytest.fixture(scope="session")
def trained_head(model, prompts_file, tmp_path_factory):
    """A head that `jspec train` made for the tiny model, so that many drafts are accepted."""
    from jspec.cli.main import run
    from tests.helpers import train_arguments

    out = tmp_path_factory.mktemp("head")
    assert run(train_arguments(model, prompts_file, out)) == 0
    return out


@pytest.fixture(scope="session")
def llm_with(model, request):
    """Return the tiny model with the drafter None, "ngram", "eagle3", or "tree" for that head."""
    from jspec import LLM
    from tests.helpers import with_tree

    @functools.cache
    def load(drafter, **options):
        if drafter == "tree":
            return with_tree(load("eagle3", **options))
        folder = request.getfixturevalue("trained_head") if drafter == "eagle3" else drafter
        usual = {"max_num_seqs": 4, "num_draft_tokens": 3 if drafter else 0}
        return LLM(model, drafter=folder, **usual | options)

    return load
