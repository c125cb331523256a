import json

import pytest

from jspec import JspecError, SamplingParams
from jspec.api.params import SETTINGS
from jspec.text import records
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
    "commas.csv": 'id,prompt\n1,Où?\n\n2,"a\u2028b"\n,\n3,c,\n',
    "semicolons.CSV": "sep=;\n Prompt ;Cost\nOù?;1,5\na\u2028b;2\nc\n",
    "no_hint.csv": '"";"question"\n0;Où?\n1;a\u2028b\n2;c',
    "tabs.tsv": "id\tinstruction\tinput\n1\tOù?\t\n2\ta\u2028b\t\n3\tc\t\n",
    "from_excel.txt": "id\tprompt\n1\tOù?\n2\ta\u2028b\n3\tc\n",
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
        ("p.txt", b'{"prompt": "a"}\n{"prompt": "b', "line 2: invalid JSON"),
        ("p.csv", b'id,prompt\n1,"a\nb"\n2,c,d\n', "line 4: this row has 3 cells"),
        ("p.csv", b'id,prompt\n1,a\n2,"b\n3,c\n', "line 3: a quoted cell does not end"),
        ("p.csv", b"id,prompt\n1,\n", "line 2: .*empty"),
        ("p.csv", b"prompt,Prompt\na,b\n", "two columns are named prompt"),
        *(("p.csv", x, "header must name") for x in (b"id,words\n1,a", b"id;words\n1;a")),
        ("p.XLSX", b"PK\x03\x04", "is a spreadsheet"),
        ("p.parquet", b"PAR1", "is a Parquet file"),
        ("p.yaml", b"- prompt: a", "is a YAML file"),
        ("p.jsonl.gz", b"\x1f\x8b", "is a compressed file"),
        ("p.jsonl", b'{"conversations": [{"from": "Bob", "value": "a"}]}', '"from" must be'),
        ("p.jsonl", b'{"prompt": "a", "n": 2}', 'cannot set "n"'),
        ("p.jsonl", b'{"prompt": "a", "tools": [{}, 1]}', '"tools" must be a JSON schema'),
        ("p.jsonl", b'{"prompt": "a", "Prompt": "b"}', 'Two keys are named "prompt"'),
        ("p.jsonl", b'{"prompt": "a", "max_tokens": 1, "max_new_tokens": 2}', "contradicts"),
        ("p.csv", b"prompt;temperature\na;0,7", 'line 2: "temperature" must hold JSON'),
        ("p.jsonl", b'{"system": 1, "prompt": "b"}', '"system" must be a string'),
    ],
)
def test_a_malformed_file_names_its_line(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(JspecError, match=message):
        read_prompts(tmp_path / name)


def read(folder, name, text):
    (folder / name).write_text(text)
    return [
        [(x["role"], x["content"]) for x in prompt.messages]
        for prompt in read_prompts(folder / name)
    ]


def test_cells_keep_their_line_breaks_quotes_and_commas(tmp_path):
    table = f'id,prompt\n1,"Name three\nrivers."\n2,Why?\n3,"Say ""a, b"""\n4,{"x" * 200_000}'
    texts = ["Name three\nrivers.", "Why?", 'Say "a, b"', "x" * 200_000]
    assert read(tmp_path, "a.csv", table) == [[("user", text)] for text in texts]
    assert read(tmp_path, "a.csv", "prompt\nWell, why?") == [[("user", "Well, why?")]]
    assert read(tmp_path, "a.csv", 'Text\n"  f()\n"') == [[("user", "  f()\n")]]
    assert read(tmp_path, "a.csv", "conversation,prompt\nc7,Q") == [[("user", "Q")]]
    assert read(tmp_path, "a.txt", "Question\tWhy?") == [[("user", "Question\tWhy?")]]
    with pytest.warns(UserWarning, match="first row is a prompt"):
        assert read(tmp_path, "a.csv", 'Why?\n"a, b"') == [[("user", "Why?")], [("user", "a, b")]]
    with pytest.warns(UserWarning, match="header is on line 3"):
        titled = read(tmp_path, "a.csv", "Export of May,\n,\nsystem,prompt\nS,Q\n,Q")
    assert titled == [[("system", "S"), ("user", "Q")], [("user", "Q")]]


@pytest.mark.parametrize(
    "first", ['{"a": 1} - is this valid JSON?', '{"a": 1}', '["a", "b"]', '[{"a"']
)
def test_text_may_start_like_json(tmp_path, first):
    assert read(tmp_path, "a.txt", f"{first}\nWhy?") == [[("user", first)], [("user", "Why?")]]


def shared(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


SYSTEM, ASKED = ("system", "S"), ("user", "Q")
EARLIER = [("user", "q"), ("assistant", "a")]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"system": "S", "prompt": "Q"}, [SYSTEM, ASKED]),
        ({"System": "S", "messages": [{"role": "Human", "content": "Q"}]}, [SYSTEM, ASKED]),
        ({"system_prompt": "S", "question": "Q", "response": "A"}, [SYSTEM, ASKED]),
        ({"system": None, "instruction": "Q", "input": "", "output": "A"}, [ASKED]),
        ({"instruction": "Add.", "input": "1, 2"}, [("user", "Add.\n\n1, 2")]),
        ({"instruction": "Add.", "question": "1, 2"}, [("user", "Add.\n\n1, 2")]),
        ({"prompt": "Add.", "input": "1, 2"}, [("user", "Add.\n\n1, 2")]),
        ({"prompt": "Add 1, 2.", "input": "1, 2", "tools": "sums"}, [("user", "Add 1, 2.")]),
        ({"instruction": "Sort.", "input": [3, "é"]}, [("user", 'Sort.\n\n[3, "é"]')]),
        ({"prompt": "Add 0 to it.", "input": 0}, [("user", "Add 0 to it.\n\n0")]),
        ({"prompt": "Translate.", "input": "a"}, [("user", "Translate.\n\na")]),
        ({"question": "Q", "context": ["a", "b"]}, [("user", "Q\n\na\n\nb")]),
        ({"prompt": "Q", "context": {"a": 1}, "input": []}, [("user", 'Q\n\n{"a": 1}')]),
        (shared(("developer", "S"), ASKED), [SYSTEM, ASKED]),
        ({"instruction": "Q", "history": [["q", "a"]], "system": "S"}, [SYSTEM, *EARLIER, ASKED]),
        (
            {
                "conversations": shared(
                    SYSTEM, ("human", "q"), ("gpt", "a"), ("human", "Q"), ("gpt", "A")
                )
            },
            [SYSTEM, *EARLIER, ASKED],
        ),
        ({"system": "S", "conversations": shared(SYSTEM, ASKED)}, [SYSTEM, ASKED]),
        (shared(("human", "Q"), ("gpt", "A")), [ASKED]),
    ],
)
def test_records_of_other_datasets(tmp_path, record, expected):
    assert read(tmp_path, "a.jsonl", json.dumps(record)) == [expected]
    assert read(tmp_path, "a.json", json.dumps([record] * 2, indent=1)) == [expected] * 2


def test_a_records_tools_calls_and_images_are_kept(tmp_path):
    call = {"name": "f", "arguments": {"a": 1}}
    turns = shared(("human", "<image>Q"), ("function_call", json.dumps(call)), ("observation", "2"))
    record = {"conversations": turns, "tools": '[{"name": "f"}]', "image": "a.png"}
    (tmp_path / "a.json").write_text(json.dumps(record))
    (prompt,) = read_prompts(tmp_path / "a.json")
    (asked, calling, result), tools = prompt.messages, prompt.options["tools"]
    assert [x.get("image", x.get("text")) for x in asked["content"]] == [tmp_path / "a.png", "Q"]
    assert (calling["tool_calls"][0]["function"], result["role"], tools) == (
        call,
        "tool",
        [{"name": "f"}],
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.jsonl",
            '{"ID": "7", "prompt": "Q", "tools": {"name": "f"}, "max_new_tokens": 5.0, '
            '"seed": NaN, "stop": "\\n", "ignore_eos": true, "Right answer": "A"}',
        ),
        (
            "a.csv",
            "ID,Prompt,tools,Max Tokens,seed,stop,ignore_eos,Right answer\n"
            '7,Q,"{""name"": ""f""}",5,,"[""\\n""]",TRUE,A',
        ),
    ],
)
def test_every_key_of_a_record_is_used_or_kept(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    (prompt,) = read_prompts(tmp_path / name)
    assert prompt.options == {"tools": [{"name": "f"}]}
    assert prompt.columns == {"ID": "7", "Right answer": "A"}
    assert SamplingParams(**prompt.settings) == SamplingParams(
        max_tokens=5, stop="\n", ignore_eos=True
    )


def test_no_field_of_the_sampling_settings_is_taken_for_a_column():
    assert set(SETTINGS) - records.SETTINGS.keys() == {"prediction"}
    for value, settings in (("Hello", {"prediction": "Hello"}), (1, {}), (" ", {})):
        record = records.read_record({"prompt": "Hi", "Prediction": value})
        assert (record.settings, record.columns) == (settings, {"Prediction": value})
