import json
import logging
import re
import weakref
from functools import partial

import jax
import numpy as np
import pytest

from jspec import LLM, JspecError, SamplingParams, functional
from jspec.api.llm import engine_of
from tests import tiny
from tests.helpers import assert_no_page_is_held, compilations, variant

HELLO = [{"role": "user", "content": "Hello"}]


def seeded(seed=1, **changes):
    return SamplingParams(**{"temperature": 0.5, "max_tokens": 24, "seed": seed, **changes})


@pytest.fixture
def llm(llm_with):
    return llm_with("eagle3")


@pytest.mark.wheel
@pytest.mark.parametrize("drafter", [None, "ngram", "eagle3", "tree"])
def test_a_stream_equals_the_completion(llm_with, drafter):
    params = seeded(logprobs=2, max_tokens=100)
    result = llm_with(drafter).chat(HELLO, params)[0]
    *chunks, last = every = list(llm_with(drafter).stream(HELLO, params))
    assert "".join(chunk.text for chunk in every) == result.text
    assert [record for chunk in every for record in chunk.logprobs] == result.logprobs
    assert all([x.token_id for x in chunk.logprobs] == chunk.token_ids for chunk in every)
    assert all(len(record.top) == 2 and record.logprob < 0 for record in result.logprobs)
    assert {(chunk.finish_reason, chunk.stats) for chunk in chunks} == {(None, None)}
    assert last.stats.acceptance_by_position == result.stats.acceptance_by_position


def test_statistics_count_what_the_rounds_returned(llm):
    chunks = list(llm.stream("abc", seeded(temperature=0, max_tokens=200, ignore_eos=True)))
    accepted, stats = np.array([len(c.token_ids) - 1 for c in chunks]), chunks[-1].stats
    room = 200 - np.cumsum([0, *(accepted[:-1] + 1)])  # No draft goes past the limit.
    assert (stats.num_drafts, stats.num_draft_tokens) == (len(chunks), np.minimum(room, 3).sum())
    assert stats.num_rounds_by_draft_size == {3: len(chunks)}
    assert stats.num_accepted_tokens - accepted.sum() in (0, 1)  # The last round may be cut.
    assert stats.mean_acceptance_length == 1 + stats.num_accepted_tokens / len(chunks)
    expected = [(accepted > slot).mean() for slot in range(3)]
    assert stats.acceptance_by_position == pytest.approx(expected, abs=1.01 / len(chunks))


@pytest.mark.wheel
def test_a_seed_gives_the_same_tokens_in_any_slot_and_company(llm):
    alone = llm.generate("abc", seeded())[0].token_ids
    prompts = ["x" * 90, "abc", "y", "abc", "zz", "abc", "abc", "w"]
    neighbours = [seeded(None, top_k=2), seeded(), seeded(temperature=0), seeded(max_tokens=9)]
    params = [*neighbours, seeded(None), seeded(), seeded(2), seeded(None, max_tokens=1)]
    results = llm.generate(prompts, params)
    assert [x.prompt_token_ids for x in results] == [
        engine_of(llm).requests.encode(p) for p in prompts
    ]
    assert results[1].token_ids == results[5].token_ids == alone != results[6].token_ids
    assert results[3].token_ids == alone[:9]


def test_every_kind_of_seed_counts(llm):
    def tokens(seed):
        return tuple(llm.generate("abc", seeded(seed, temperature=2.0))[0].token_ids)

    assert tokens(jax.random.key(3)) == tokens(jax.random.PRNGKey(3))
    seeds = [0, 2**32, 2**64 - 1, jax.random.key(3), jax.random.key(3, impl="rbg"), None, None]
    assert len({tokens(seed) for seed in seeds}) == len(seeds)


def test_n_gives_consecutive_completions_that_differ_and_repeat(llm):
    params = [seeded(n=3, temperature=1.0), seeded(None, n=2, temperature=1.0)]
    results = llm.generate(["abc", "de"], params)
    assert [len(x.prompt_token_ids) for x in results] == [3, 3, 3, 2, 2]
    assert len({tuple(x.token_ids) for x in results}) == 5
    again = llm.generate("abc", seeded(n=4, temperature=1.0))
    assert [x.token_ids for x in again[:3]] == [x.token_ids for x in results[:3]]


@pytest.mark.slow
def test_a_bias_can_force_a_token_or_leave_none(llm):
    nothing = dict.fromkeys(range(300), float("-inf"))
    forced, failed = llm.generate(["a", "a"], [seeded(logit_bias=x) for x in ({7: 100}, nothing)])
    assert forced.token_ids == [7] * 24
    assert (failed.token_ids, failed.finish_reason) == ([], "error")
    assert "logit_bias" in failed.error


def test_the_programs_default_generator_changes_nothing(llm):
    before = llm.generate("abc", seeded())[0].token_ids
    with jax.default_prng_impl("rbg"):
        assert llm.generate("abc", seeded())[0].token_ids == before


@pytest.mark.parametrize(
    "setting", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}, {"temperature": 1e-12}]
)
def test_each_filter_at_its_extreme_is_greedy(llm, setting):
    greedy = llm.generate("abc", seeded(temperature=0))[0].token_ids
    assert llm.generate("abc", seeded(**setting))[0].token_ids == greedy


def test_prompts_come_in_many_forms(llm):
    expected = llm.chat(HELLO, seeded())[0]
    ids = expected.prompt_token_ids
    parts = [{"role": "User", "content": [{"type": "text", "text": "Hello"}]}]
    results = llm.chat([HELLO, parts], seeded())
    for prompt in ("<s>uHello</s><s>a", ids, [ids], np.array(ids), np.array([ids]), tuple(ids)):
        results += llm.generate(prompt, seeded())
    assert [x.token_ids for x in results] == [expected.token_ids] * 8
    assert expected.logprobs is None
    assert llm.generate([]) == []


@pytest.mark.wheel
def test_new_settings_and_prompts_compile_nothing(llm):
    llm.generate(["abc", "de"], seeded())
    llm.generate("abc", seeded())
    with compilations() as events:
        params = seeded(7, top_k=5, top_p=0.5, min_p=0.1, logprobs=20, stop="a", stop_token_ids=[3])
        other = seeded(
            repetition_penalty=1.1,
            presence_penalty=1,
            frequency_penalty=1,
            logit_bias={4: 1},
            min_tokens=5,
            max_tokens=100,
            logprobs=1,
            logprobs_mode="processed",
            prompt_logprobs=1,
        )
        llm.generate(["x" * 100, [1]], [params, other])
        llm.generate("x", seeded(temperature=0, n=2))
        list(llm.stream(HELLO, params))
    assert events == []


def test_a_closed_stream_returns_its_pages_and_leaves_no_trace(llm):
    expected = llm.generate("abc", seeded())[0].token_ids
    stream = llm.stream("other", seeded(2, max_tokens=200))
    next(stream)
    assert llm.generate("abc", seeded())[0].token_ids == expected
    assert any(engine_of(llm).core.scheduler.pools[0].holders)
    stream.close()
    assert_no_page_is_held(engine_of(llm))


def test_deleting_an_llm_frees_its_cache_at_once(llm):
    other = variant(llm)
    other.generate("abc", seeded())
    weights = functional.get_weights(other)
    pages = weakref.ref(engine_of(other).core.runner.state.cache[0].pages)
    del other
    assert pages() is None
    assert jax.tree.leaves(weights)


def test_the_choices_are_reported(llm, model):
    assert "layers [0, 1, 2], 3 drafts a round, block verification" in repr(llm)
    assert "0, 1, 2, 7 or 15 drafts a round in a tree" in repr(LLM(model, kernels="xla"))
    assert re.search("cpu kernels, n-gram drafter, up to [457] drafts a round", repr(LLM(model)))
    assert all(
        x in repr(LLM(model)) for x in ("float32", "n-gram", "kernels", "coupled", "of 1024")
    )


@pytest.mark.parametrize(("kernels", "channels"), [("xla", tiny.HEAD_DIM), ("cpu", 32)])
def test_the_context_is_what_the_cache_holds(model, monkeypatch, kernels, channels):
    page, load = 16 * tiny.LAYERS * 2 * tiny.KV_HEADS * channels * 4, partial(LLM, kernels=kernels)
    assert "context of 256" in repr(load(model, kv_cache_memory_bytes=17 * page))
    with pytest.raises(JspecError, match="holds 256 tokens, fewer than one sequence of 512"):
        load(model, max_model_len=512, kv_cache_memory_bytes=17 * page)
    for wrong in (page, 2**60, "1GB"):
        with pytest.raises(JspecError, match="kv_cache_memory_bytes"):
            load(model, kv_cache_memory_bytes=wrong)
    # With 8 channels this is 4 MB, where 64 whole contexts need 50.
    monkeypatch.setattr("os.sysconf", lambda _: int(2**11 * (channels / 8) ** 0.5))
    assert "context of 1024" in repr(load(model, max_num_seqs=64))


@pytest.mark.parametrize(
    "setting",
    [
        *({"temperature": value} for value in (-1, float("nan"), float("inf"), "1")),
        *({"top_p": -0.1}, {"top_p": 1.5}, {"top_k": -2}, {"top_k": 1.5}, {"min_p": 2}),
        *({"max_tokens": 0}, {"logprobs": 21}, {"logprobs": True}, {"ignore_eos": "no"}),
        *({"seed": 2**64}, {"seed": "a"}, {"stop": ""}, {"stop": [1]}, {"stop_token_ids": 3}),
        *({"repetition_penalty": 0}, {"presence_penalty": 3}, {"frequency_penalty": None}),
        *({"logit_bias": x} for x in ([1], {"1": 1}, {1: float("inf")}, {1: float("nan")})),
        *({"min_tokens": -1}, {"min_tokens": 257}, {"n": 0}, {"prompt_logprobs": 21}),
        {"logprobs_mode": "cooked"},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(JspecError, match=next(iter(setting))):
        SamplingParams(**setting)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype"),
        ({"kernels": "metal"}, "kernels"),
        ({"verification": "tree"}, "verification"),
        ({"num_draft_tokens": -1}, "num_draft_tokens"),
        ({"num_draft_tokens": 2, "drafter": None}, "needs a drafter"),
        ({"drafter": "bundled"}, "bundled head is for"),
        ({"drafter": "./nowhere"}, "does not exist"),
        ({"max_model_len": 2000}, "max_model_len"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"max_num_seqs": 10**6}, "max_num_seqs"),
        ({"drafter": "eagle3"}, '"auto", "bundled", "mtp", "ngram", "self", None'),
        ({"drafter": "~nouser/m"}, "does not exist"),
        ({"revision": "v1"}, "only a hub id has a revision"),
        ({"drafter_revision": "v1"}, "drafter_revision needs a drafter from the hub"),
    ],
)
def test_a_choice_that_cannot_be_honoured_is_an_error(model, options, message):
    with pytest.raises(JspecError, match=message):
        LLM(model, **options)


def test_kernels_for_another_chip_are_an_error(model):
    with pytest.raises(JspecError, match="cannot run on this device"):
        LLM(model, kernels="gpu" if jax.default_backend() == "tpu" else "tpu")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(""), "empty"),
        (lambda llm: llm.generate(["a", []]), r"prompts\[1\].*empty"),
        (lambda llm: llm.generate("a" * 1024), "1024 tokens"),
        (lambda llm: llm.generate("a" * 50_000_000), "50,000,000 characters"),
        (lambda llm: llm.chat([{"role": "user", "content": "a" * 50_000_000}]), "characters"),
        (lambda llm: llm.generate([1, 300]), "token id"),
        (lambda llm: llm.generate("\udcff"), "Unicode"),
        (lambda llm: llm.generate(HELLO), r"chat\(\)"),
        (lambda llm: llm.generate(None), "must be a string"),
        (lambda llm: llm.generate(["a", "b"], [seeded()]), "params"),
        (lambda llm: llm.generate("a", seeded(stop_token_ids=[300])), "stop_token_ids"),
        (lambda llm: llm.generate("a", seeded(logit_bias={300: 1})), "logit_bias"),
        (lambda llm: llm.stream("a", seeded(n=2)), "one completion"),
        (lambda llm: llm.chat("Hello"), "list of messages"),
        (lambda llm: llm.chat([{"role": "user", "content": " "}]), "empty"),
        (lambda llm: llm.chat([{"content": "Hello"}]), "role"),
        (lambda llm: llm.stream(""), "empty"),
    ],
)
def test_a_bad_request_is_refused_before_it_runs(llm_with, call, message):
    with pytest.raises(JspecError, match=message):
        call(llm_with(None))


def test_more_slots_than_memory_holds_are_refused(model, monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda _: 2**14)
    with pytest.raises(JspecError, match="max_num_seqs=50000 is too many: memory holds about 19"):
        LLM(model, max_num_seqs=50_000, kernels="xla")


@pytest.mark.parametrize(
    ("call", "ours"),
    [
        (lambda _: LLM("a/b", speculative_config={}), "drafter=.*num_draft_tokens="),
        (lambda _: LLM("a/b", num_speculative_tokens=3), "num_draft_tokens"),
        (lambda _: LLM("a/b", max_num_seq=3), "use max_num_seqs"),
        (lambda _: SamplingParams(max_new_tokens=3, do_sample=False), "max_tokens.*temperature=0"),
        (lambda _: SamplingParams(mirostat=1), "it takes temperature, top_k"),
        (lambda llm: llm.generate("a", sampling_params=seeded()), "as params"),
        (lambda llm: llm.chat(HELLO, temperature=0), r"SamplingParams\(temperature="),
        (lambda llm: llm.stream(HELLO, max_new_tokens=3), r"SamplingParams\(max_tokens="),
    ],
)
def test_a_keyword_of_another_library_gets_a_type_error_that_names_ours(llm_with, call, ours):
    with pytest.raises(TypeError, match=ours) as raised:
        call(llm_with(None))
    assert isinstance(raised.value, JspecError)


def test_a_completion_sums_its_logprobs_and_is_fit_for_json(llm):
    params = seeded(logprobs=2, prompt_logprobs=0, top_k=1, logprobs_mode="processed_logprobs")
    processed = llm.generate("é", params)[0]
    raw = llm.generate("é", seeded(logprobs=0, logprobs_mode="raw_logprobs"))[0]
    assert processed.cumulative_logprob == 0
    assert raw.cumulative_logprob == pytest.approx(sum(x.logprob for x in raw.logprobs))
    assert raw.cumulative_logprob < -1
    assert llm.generate("é", seeded())[0].cumulative_logprob is None
    data = processed.to_dict()
    assert json.loads(json.dumps(data, allow_nan=False)) == data
    assert (data["text"], data["token_ids"]) == (processed.text, processed.token_ids)
    assert [x["logprob"] for x in data["logprobs"][0]["top"]] == [0, -9999]
    assert (data["prompt_logprobs"][0], data["prompt_logprobs"][1]["bytes"]) == (None, [0xA9])
    assert data["stats"]["mean_acceptance_length"] == processed.stats.mean_acceptance_length


def test_falling_back_to_n_grams_says_what_would_be_faster(model, caplog):
    with caplog.at_level(logging.INFO, "jspec"):
        for drafter in ("auto", "ngram", None):
            LLM(model, drafter=drafter)
    assert ["`jspec train --minutes 30`" in line for line in caplog.messages] == [
        False,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("name", "shape", "drafter"),
    [
        (
            "RedHatAI/Meta-Llama-3.1-8B-Instruct-FP8",
            ("llama", 128256, 4096, 32),
            "yuhuili/EAGLE3-LLaMA3.1",
        ),
        ("/models/Qwen3-8B", ("qwen3", 151936, 4096, 36), "AngelSlim/Qwen3-8B_eagle3"),
        ("Qwen/Qwen3-8B-Base", ("qwen3", 151936, 4096, 36), "Qwen/Qwen3-0.6B"),
        ("copy", ("llama", 49152, 2048, 24), "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("copy", ("llama", 49152, 960, 32), None),
    ],
)
def test_the_suggestion_suits_the_model(name, shape, drafter):
    from jspec.families import decoder_config
    from jspec.loading.candidates import faster_drafter
    from tests import tiny

    keys = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers")
    config = decoder_config(tiny.llama_config() | dict(zip(keys, shape, strict=True)))
    line = faster_drafter(name, config, "n-grams")
    assert f'drafter="{drafter}' in line if drafter else "drafter=" not in line
