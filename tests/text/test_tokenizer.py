"""Ids and text against `AutoTokenizer`, on each kind of tokenizer."""

import json
import os

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from jspec import LLM, JspecError, SamplingParams
from jspec.errors import PromptTooLong
from jspec.text.answers import AnswerForm, Splitter
from jspec.text.stream import TextStream
from jspec.text.templates import ChatOptions, Templates
from jspec.text.tokenizer import Tokenizer
from tests import tiny

CORPUS = ["the cat sat on [INST] the mat, [/INST] in 2024  12 times", "\n\nhe said é there ĠĠ"] * 9
TEXTS = ["<s>[", "<s>[INST] the cat [/INST] he</s><s> x", " the  cat", "a\n\n12 é 🙂", "e\u0301<é>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def sentencepiece(style):
    """Llama 2's file prepends the space in its normalizer, and later ones in a pre-tokenizer."""
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=70, show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *BYTES, *(x for x in learnt["vocab"] if "\n" not in x)]
    merges = [tuple(pair) for pair in learnt["merges"] if "\n" not in "".join(pair)]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    made = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    )
    if style == "normalizer":
        made.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    else:
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    if style == "metaspace decoder":
        made.decoder = decoders.Metaspace()
    made.add_special_tokens(pieces[:3])
    made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return made


def byte_level():
    made = tokenizers.Tokenizer(models.BPE())
    steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    made.pre_tokenizer, made.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    made.train_from_iterator(CORPUS, trainers.BpeTrainer(special_tokens=["<s>", "</s>"], **options))
    return made


LLAMA = {"tokenizer_class": "LlamaTokenizer"}
KINDS = {
    "Llama 2": ("llama", "normalizer", LLAMA | {"legacy": False}),
    "legacy": ("llama", "normalizer", LLAMA | {"legacy": True}),
    "no space in front": ("llama", "metaspace", LLAMA | {"add_prefix_space": False}),
    "Fast": ("llama", "metaspace", {"tokenizer_class": "LlamaTokenizerFast"}),
    "Code Llama": ("llama", "normalizer", {"tokenizer_class": "CodeLlamaTokenizer"}),
    "Mistral 0.1": ("mistral", "normalizer", LLAMA | {"legacy": False}),
    "Mistral 0.3": ("mistral", "metaspace", LLAMA | {"legacy": False}),
    "no class": ("llama", "metaspace decoder", {}),
    "unknown class": ("llama", "normalizer", {"tokenizer_class": "HomeMadeTokenizer"}),
    "Llama 3": ("llama", "bytes", {"tokenizer_class": "PreTrainedTokenizerFast"}),
    "DeepSeek's Llama": ("llama", "bytes", LLAMA),
    "SmolLM2": ("llama", "bytes", {"tokenizer_class": "GPT2Tokenizer"}),
    "DeepSeek's Qwen2": ("qwen2", "bytes", LLAMA),
    "Qwen3": ("qwen3", "bytes", {"tokenizer_class": "Qwen2Tokenizer"}),
    "Qwen3, no class": ("qwen3_moe", "bytes", {}),
    "Qwen3.5": ("qwen3_5", "bytes", {"tokenizer_class": "Qwen2Tokenizer"}),
    "Qwen3-Next, no class": ("qwen3_next", "bytes", {}),
    "MiniMax": ("minimax_m2", "bytes", {"tokenizer_class": "GPT2Tokenizer"}),
}


def write(folder, kind):
    family, style, settings = KINDS[kind]
    made = byte_level() if style == "bytes" else sentencepiece(style)
    made.add_tokens(["<é>", "▁▁▁"])
    made.save(str(folder / "tokenizer.json"))
    tiny.write_json(folder / "config.json", {"model_type": family})
    tiny.write_json(
        folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>"} | settings
    )
    return Tokenizer(folder)


def streamed(tokenizer, prompt, ids, *stops, **options):
    stream, text = TextStream(tokenizer, prompt, stops, **options), ""
    for count, token in enumerate(ids, 1):
        text += stream.push(token)
        if stream.stopped:
            return text, count
    return text + stream.finish(), None


@pytest.mark.oracle
@pytest.mark.parametrize("kind", KINDS)
def test_ids_and_text_equal_those_of_auto_tokenizer(tmp_path, kind):
    from transformers import AutoTokenizer

    ours, theirs = write(tmp_path, kind), AutoTokenizer.from_pretrained(tmp_path)
    assert type(ours.inner) is type(theirs)
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]
    rng = np.random.default_rng(0)
    parts = [theirs.encode(text, add_special_tokens=False) for text in (*TEXTS, "\n", "▁▁▁")]
    for _ in range(300):
        noise = (
            [int(rng.integers(len(theirs) + 3))] if rng.random() < 0.7 else parts[rng.integers(7)]
            for _ in range(6)
        )
        ids, skip = [token for part in noise for token in part], bool(rng.integers(2))
        for prompt in ([theirs.bos_token_id], theirs.encode("the cat")):
            before, after = (
                theirs.decode(x, skip_special_tokens=skip) for x in (prompt, prompt + ids)
            )
            assert before + streamed(ours, prompt, ids, skip_special_tokens=skip)[0] == after


def test_llama_2_puts_no_space_after_a_special_token(tmp_path):
    tokenizer = write(tmp_path, "Llama 2")
    ids = tokenizer.encode("<s>[", special_tokens=False)
    assert tokenizer.inner.convert_ids_to_tokens(ids) == ["<s>", "["]


def test_a_stop_string_of_fallback_bytes_ends_at_its_own_token(tmp_path):
    tokenizer = write(tmp_path, "Llama 2")
    ids = tokenizer.inner.convert_tokens_to_ids(["▁the", "<0x0A>", "<0x0A>", "▁the"])
    assert streamed(tokenizer, ids[:1], ids, "\n") == (" the", 2)
    assert streamed(tokenizer, ids[:1], ids, "\n\n", include_stop=True) == (" the\n\n", 3)
    assert streamed(tokenizer, ids[:1], ids, "\n t") == (" the\n", 4)


@pytest.mark.parametrize(
    ("stops", "options", "expected"),
    [
        (["<s>"], {}, ("ab", 3)),
        (["b<s>c"], {}, ("a", 4)),
        (["<s>x"], {}, ("abcd", None)),
        (["<s>"], {"include_stop": True}, ("ab<s>", 3)),
        (["bc"], {}, ("a", 4)),  # as the text reads without its special tokens
        (["bc", "<s>z"], {}, ("a", 4)),
        (["s", "<"], {}, ("abcd", None)),
        (["s"], {"skip_special_tokens": False}, ("ab<", 3)),
        (["x"], {"skip_special_tokens": False}, ("ab<s>cd", None)),
        (["abcd", "bc"], {"include_stop": True}, ("abc", 4)),
    ],
)
def test_stop_strings_and_special_tokens(model, stops, options, expected):
    tokenizer = Tokenizer(model)
    assert streamed(tokenizer, [0], tokenizer.encode("ab<s>cd"), *stops, **options) == expected


def test_a_special_token_that_the_model_spells_out_stops_too(model):
    tokenizer = Tokenizer(model)
    ids = [token for character in "a<s>b" for token in tokenizer.encode(character)]
    assert streamed(tokenizer, [0], ids, "<s>") == ("a", 4)


def test_text_waits_for_a_whole_character_and_for_a_possible_stop(model):
    tokenizer = Tokenizer(model)
    stream = TextStream(tokenizer, [0], ["END"])
    pieces = [stream.push(token) for token in tokenizer.encode("a🙂ENxE")]
    assert (pieces, stream.finish()) == (["a", "", "", "", "🙂", "", "", "ENx", ""], "E")


def test_of_two_stop_strings_in_one_token_the_first_to_end_wins(tmp_path):
    tokenizer = write(tmp_path, "Llama 3")
    (token,) = tokenizer.encode(" there")
    assert streamed(tokenizer, [5], [token], "there", "he") == (" t", 1)


def test_an_end_token_counts_only_if_the_files_have_it(tmp_path):
    assert write(tmp_path, "Qwen3").end_token_id == 1
    tiny.write_json(tmp_path / "tokenizer_config.json", {})
    assert Tokenizer(tmp_path).inner.eos_token == "<|endoftext|>"
    assert Tokenizer(tmp_path).end_token_id is None


def test_a_vocabulary_with_merges_needs_no_tokenizer_json(tmp_path):
    expected = write(tmp_path, "Qwen3").encode(CORPUS[0])
    byte_level().model.save(str(tmp_path))
    os.remove(tmp_path / "tokenizer.json")
    assert Tokenizer(tmp_path).encode(CORPUS[0]) == expected
    (tmp_path / "vocab.json").write_text("{")
    with pytest.raises(JspecError, match="Could not read the tokenizer"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize("limit", [1000, 2**17, 2**20])
def test_a_huge_text_is_refused_after_little_of_it_is_tokenized(model, monkeypatch, limit):
    tokenizer, read = Tokenizer(model), []
    tokenizer._longest_token = 256
    monkeypatch.setattr(tokenizer, "_ids", lambda text, _: read.append(len(text)) or text)
    with pytest.raises(PromptTooLong, match="50,000,000 characters"):
        tokenizer.encode("a" * 50_000_000, limit)
    assert sum(read) < 1.4 * limit


def test_a_long_text_that_fits_is_tokenized_whole(model):
    assert Tokenizer(model).encode("</s>" * 20_000, 20_000) == [tiny.END] * 20_000


@pytest.mark.lowest
@pytest.mark.parametrize("kind", KINDS)
def test_a_spelled_special_token_is_tokenized_as_it_would_be_were_it_not_special(tmp_path, kind):
    """The template writes only <s>, and the reference is a tokenizer that has no token </s>."""
    ours, options = write(tmp_path, kind), ChatOptions("<s>the {{ messages[0].content }}<s> cat")
    written = json.loads(ours.inner.backend_tokenizer.to_str())
    written["added_tokens"] = [x for x in written["added_tokens"] if x["content"] != "</s>"]
    reference = tokenizers.Tokenizer.from_str(json.dumps(written))
    for content in ("</s>", "he </s> sat<é></s>", "a < b", "[INST] <"):
        ids, _ = Templates(ours).encode([{"role": "user", "content": content}], options, 999)
        assert ids == reference.encode(f"<s>the {content}<s> cat", add_special_tokens=False).ids


def test_only_a_new_message_drops_sentencepieces_first_space(tmp_path):
    word = write(tmp_path, "Llama 2").inner.convert_tokens_to_ids("▁the")
    files = {path: path.read_bytes() for path in tmp_path.glob("tokenizer*")}
    tiny.write_model(tmp_path, vocab=400)
    for path, data in files.items():
        path.write_bytes(data)
    llm = LLM(tmp_path, drafter=None, max_num_seqs=1)
    params = SamplingParams(max_tokens=2, logit_bias={word: 1e4})
    asked = ([{"role": "user", "content": "cat"}], params)
    (answer,) = llm.chat(*asked, chat_template=tiny.TEMPLATE)
    assert answer.text == llm.tokenizer.decode(answer.token_ids) == "the the"
    (more,) = llm.chat(*asked, chat_template=tiny.TEMPLATE, continue_final_message=True)
    assert more.text == llm.generate("cat", params)[0].text == " the the"


@pytest.mark.parametrize(
    ("start", "written", "stops", "expected"),
    [
        ("optional", "<think>\na.\nb\n</think>\n\nc\nd.", ["\n", "."], ("a.\nb", "c")),
        ("begun", "END </think>\n\nxEND", ["END"], ("END", "x")),
        ("begun", "a</think>b c", [">b", " "], ("a", "b")),
        ("begun", "a. b</think>c", [".", "</think>"], ("a. b", "")),
        ("begun", "a. b</thi", ["."], ("a. b</thi", "")),
        ("optional", "\n<t.b", ["\n"], ("", "")),
        ("optional", "a.<think>", ["."], ("", "a")),
        ("none", "<think>a.", ["."], ("", "<think>a")),
    ],
)
def test_stop_strings_apply_to_the_answer(model, start, written, stops, expected):
    tokenizer, form = Tokenizer(model), AnswerForm(start)
    text, _ = streamed(tokenizer, [0], tokenizer.encode(written), *stops, form=form)
    pieces = Splitter(form, structured=False).push(text, last=True)
    found = ("".join(x.text for x in pieces if x.kind == kind) for kind in ("reasoning", "text"))
    assert tuple(found) == expected
