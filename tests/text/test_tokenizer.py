import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models

from jspec import JspecError
from jspec.text.prompts import PromptReader
from jspec.text.stream import TextStream
from jspec.text.tokenizer import Tokenizer
from tests import tiny


def test_streamed_bytes_decode_as_the_tokenizers_library_does(model):
    ours, theirs = Tokenizer(model), tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    ids = [*np.random.default_rng(0).integers(256, size=3000).tolist(), *ours.encode("é🙂"), 299]
    stream = TextStream(())
    text = "".join(stream.push(ours.token_bytes(i)) for i in ids) + stream.finish()
    assert text == theirs.decode(ids)


def test_sentencepiece_tokens_keep_their_spaces_and_fallback_bytes(tmp_path):
    pieces = ["▁the", "re", "▁", "<0xC3>", "<0xA9>"]
    tokenizer = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    ours = Tokenizer(tmp_path)
    assert [ours.token_bytes(i) for i in range(5)] == [b" the", b"re", b" ", b"\xc3", b"\xa9"]


def test_chat_needs_a_template_but_a_prompts_file_does_not(model_copy):
    tiny.write_json(model_copy / "tokenizer_config.json", {})
    tokenizer, messages = Tokenizer(model_copy), [{"role": "user", "content": "Hi"}]
    assert PromptReader(model_copy, None).request(messages).ids == tokenizer.encode("Hi")
    with pytest.raises(JspecError, match="no chat template"):
        tokenizer.encode_chat(messages)
