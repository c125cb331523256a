import json

import pytest

from jspec import JspecError
from jspec.text.prompt_files import read_prompts

TEXTS = ["Où?", "a\u2028b", "c"]
RECORDS = [
    {"prompt": TEXTS[0]},
    {"turns": [TEXTS[1], "second turn"], "category": "x"},
    {"Messages": [{"Role": "USER", "content": TEXTS[2]}, {"role": "assistant", "content": "old"}]},
]
JSONL = "\n\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
FILES = {
    "lines.txt": "\n\n".join(TEXTS) + "\n",
    "records.jsonl": JSONL,
    "records.JSONL": JSONL,
    "lines.json": JSONL,
    "no_suffix": JSONL,
    "array.json": json.dumps(RECORDS, indent=2),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "strings.json": json.dumps(TEXTS),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_ordinary_files_read_alike(tmp_path, name, encoding, newline):
    (tmp_path / name).write_bytes(FILES[name].replace("\n", newline).encode(encoding))
    prompts = read_prompts(tmp_path / name)
    assert [x.messages for x in prompts] == [[{"role": "user", "content": t}] for t in TEXTS]


def test_a_json_file_may_be_one_record_or_one_conversation(tmp_path):
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    for document in ({"messages": messages}, messages):
        (tmp_path / "one.json").write_text(json.dumps(document, indent=2))
        assert [x.messages for x in read_prompts(tmp_path / "one.json")] == [messages]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("p.jsonl", b'{"prompt": "a"}\n\n{"prompt": "b"\n', "line 3: invalid JSON"),
        ("p.jsonl", b'{"prompt": "a"}\n{"text": "b"}', 'line 2: .*"prompt"'),
        ("p.jsonl", b'{"prompt": " "}', "line 1: .*empty"),
        ("p.jsonl", b'{"prompt": 3}', "line 1: .*string"),
        ("p.jsonl", b'{"turns": []}', "line 1: .*turns"),
        ("p.jsonl", b'{"messages": [{"role": "user"}]}', "line 1: .*content"),
        ("p.json", b'[\n"a",\n\n{"turns": "b"}\n]', "line 4: .*turns"),
        ("p.json", b'[\n"a"\n"b"\n]', "line 3: invalid JSON"),
        ("p.txt", b"a\ncaf\xe9\n", "line 2: .*UTF-8"),
        ("p.txt", b"a\x00b", "line 1: .*UTF-8"),
        ("p.json", b" \n", "no prompts"),
    ],
)
def test_a_malformed_file_names_its_line(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(JspecError, match=message):
        read_prompts(tmp_path / name)
