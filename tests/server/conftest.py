import contextlib
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests import tiny

KEY, OTHER_KEY, POISON = "sesame", "open up", 299
BAN_POISON = ("--logit-bias", f"{POISON}=-inf")  # or else a sampled request may draw it, and fail
QUICK = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
TOOL_TEMPLATE = (
    "{% if enable_thinking is false %}Be quick.{% endif %}{{ messages[0].reasoning_content }}"
    f"{tiny.calling_template('qwen')}{{% if think %}}<think>{{% else %}}</think>{{% endif %}}"
)


class Server:
    def __init__(self, process, url, model):
        import openai

        self.process, self.url, self.model = process, url, model
        self.http = openai.DefaultHttpxClient(base_url=url, trust_env=False, timeout=60)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key=KEY, max_retries=0, http_client=self.http
        )

    def post(self, path, **options):
        return self.http.post(f"/v1/{path}", headers={"Authorization": f"Bearer {KEY}"}, **options)

    def metrics(self):
        from prometheus_client.parser import text_string_to_metric_families as parse

        samples = (x for family in parse(self.http.get("/metrics").text) for x in family.samples)
        return {
            ":".join([x.name.removeprefix("jspec_"), *x.labels.values()]): x.value for x in samples
        }


@pytest.fixture(scope="session")
def serving():
    """Return a context manager for a real server process on loopback."""

    @contextlib.contextmanager
    def start(model, *flags, keys=(KEY, OTHER_KEY), prelude=""):
        program = f"{prelude}\nfrom jspec.cli.main import main; main()"
        command = [sys.executable, "-c", program, "serve", "--model", model, "--port", 0, *flags]
        environment = QUICK | {"JSPEC_API_KEY": "\n".join(keys)}
        with subprocess.Popen(
            list(map(str, command)), env=environment, stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                said = ""
                while not (found := re.search(r"Serving on (http://127.0.0.1:\d+)", said)):
                    said += (line := process.stderr.readline())
                    assert line, said
                yield Server(process, found[1], str(model))
            finally:
                process.kill()
            assert "Traceback" not in process.stderr.read()

    return start


@pytest.fixture(scope="module")
def server(serving, model, trained_head, tmp_path_factory):
    """Its context is long, so that a request can be kept running. One token's embedding is NaN."""
    folder = shutil.copytree(model, tmp_path_factory.mktemp("served") / "model")
    tiny.edit_config(folder, max_position_embeddings=16384)
    named = {"default": tiny.TEMPLATE, "tool_use": TOOL_TEMPLATE}
    templates = [{"name": name, "template": text} for name, text in named.items()]
    tiny.edit_config(folder, "tokenizer_config.json", chat_template=templates)
    tiny.write_json(folder / "generation_config.json", {"temperature": 0.0, "min_p": 0.9})
    tiny.edit_tensors(
        folder, lambda tensors: tensors["model.embed_tokens.weight"][POISON].fill(np.nan)
    )
    flags = ["--drafter", trained_head, "--num-draft-tokens", 3, "--max-num-seqs", 4]
    flags += ["--max-queue", 4, "--max-tokens", 24, "--min-p", 0, *BAN_POISON]
    with serving(folder, *flags) as running:
        yield running
