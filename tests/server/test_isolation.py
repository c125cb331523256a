"""One client against another, on a real server process with no key. Tiny random weights."""

import json
import re
import shutil
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests import tiny
from tests.server.test_server import HELLO, idle, wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.lowest,
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
]
PAGE = "http://localhost:3000"
IMPATIENT = """
from jspec.server import intake, listen, worker
intake.PATIENCE = listen.UNREAD_SECONDS = 1.0
worker.MAX_HELD = 200_000
"""


@pytest.fixture(scope="module")
def server(serving, model, tmp_path_factory):
    folder = shutil.copytree(model, tmp_path_factory.mktemp("served") / "model")
    tiny.edit_config(folder, max_position_embeddings=16384)
    flags = ["--drafter", "none", "--max-num-seqs", 4, "--allowed-origins", f'["{PAGE}/"]']
    with serving(folder, *flags, keys=(), prelude=IMPATIENT) as running:
        yield running


def connect(server, source="127.0.0.1"):
    return socket.create_connection(("127.0.0.1", server.http.base_url.port), 30, (source, 0))


def head(length, *more):
    lines = ["POST /v1/completions HTTP/1.1", "Host: localhost", f"Content-Length: {length}", *more]
    return "\r\n".join([*lines, "", ""]).encode()


def everything(client):
    return b"".join(iter(lambda: client.recv(2**16), b""))


def test_with_no_key_pages_are_reused_only_at_one_address(server):
    def cached(source, *headers):
        body = json.dumps({"prompt": "A secret. " * 4, "max_tokens": 1}).encode()
        with connect(server, source) as client:
            client.sendall(head(len(body), "Connection: close", *headers) + body)
            return int(re.search(rb'"cached_tokens":(\d+)', everything(client))[1])

    assert [cached("127.0.0.2"), cached("127.0.0.3"), cached("127.0.0.2")] == [0, 0, 32]
    assert cached("127.0.0.1", "X-Forwarded-For: 127.0.0.2") == 0


def test_only_the_allowed_page_may_call_and_only_by_a_local_name(server):
    def status(**headers):
        body = json.dumps({"prompt": "a", "max_tokens": 1})
        reply = server.http.post("/v1/completions", content=body, headers=headers)
        return reply.status_code, reply.headers.get("access-control-allow-origin")

    assert status(origin=PAGE) == (200, PAGE)
    assert status(host="[::1]:1") == status(host="LOCALHOST") == (200, None)
    for headers in ({"origin": "null"}, {"origin": f"{PAGE}0"}, {"host": "localhost.example"}):
        assert status(**headers) == (403, None)
    assert server.http.get("/metrics", headers={"host": "a.example:1"}).status_code == 403
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-a"}
    for origin, expected in ((PAGE, 200), ("http://a.example", 400)):
        reply = server.http.options("/v1/completions", headers=asking | {"origin": origin})
        assert reply.status_code == expected


def peak_megabytes(server, reset=False):
    folder = Path(f"/proc/{server.process.pid}")
    if reset:
        (folder / "clear_refs").write_text("5")
    return int(re.search(r"VmHWM:\s*(\d+)", (folder / "status").read_text())[1]) / 1024


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        (lambda: {f"k{i}": 1 for i in range(10**6)}, 413),
        (lambda: {f"k{i}": 1 for i in range(250_000)}, 400),
        (lambda: {"logit_bias": dict.fromkeys(map(str, range(10**6)), "a")}, 413),
        (lambda: {"logit_bias": dict.fromkeys(map(str, range(250_000)), 101)}, 400),
        (lambda: {"tools": [{}] * 3 * 10**6}, 413),
        (lambda: {"stop": [1] * 2 * 10**6}, 400),
        (lambda: {"messages": [{"role": "user", "content": '<{"a\\",' * 1_500_000}]}, 400),
    ],
)
def test_a_refusal_takes_little_memory(server, fields, status):
    body = json.dumps({"messages": HELLO} | fields())
    before = peak_megabytes(server, reset=True)
    assert server.post("chat/completions", content=body).status_code == status
    assert peak_megabytes(server) - before < 100


def test_half_sent_requests_are_dropped_and_hold_up_no_one(server):
    before = peak_megabytes(server, reset=True)
    with ExitStack() as stack:
        silent, in_head, in_body, *large = (stack.enter_context(connect(server)) for _ in range(33))
        in_head.sendall(head(9)[:20])
        in_body.sendall(head(9) + b"{")
        for client in large:
            client.setblocking(False)
            client.send(head(2**24) + b" " * 2**23)
        assert server.post("completions", json={"prompt": "a"}).status_code == 200
        assert (everything(silent), everything(in_head)) == (b"", b"")
        assert everything(in_body).startswith(b"HTTP/1.1 408")
    assert peak_megabytes(server) - before < 100


def test_a_stream_that_is_not_read_loses_its_slots(server):
    before = server.metrics()["requests_total:cancelled"]
    asked = {"prompt": "a", "max_tokens": 16000, "ignore_eos": True, "logprobs": 20, "stream": True}
    body = json.dumps(asked | {"n": 2}).encode()
    with connect(server) as client:
        client.sendall(head(len(body)) + body)
        wait_for(lambda: server.metrics()["requests_total:cancelled"] == before + 2)
        with pytest.raises(ConnectionResetError):
            while True:  # A connection that the server still holds would take these.
                client.send(b"\r\n")
                assert client.recv(2**20)
    wait_for(lambda: idle(server))


def test_a_reply_cannot_hold_any_number_of_logprobs(server):
    echo = {"prompt": [1] * 5000, "echo": True, "logprobs": 20, "max_tokens": 0}
    long = {"prompt": "a", "logprobs": 20, "max_tokens": 5000, "ignore_eos": True}
    for fields, param in ((echo | {"n": 2}, "logprobs"), (long | {"n": 4}, "stream")):
        assert server.post("completions", json=fields).json()["error"]["param"] == param
    (choice,) = server.post("completions", json=echo).json()["choices"]
    assert len(choice["logprobs"]["top_logprobs"]) == 5000
