import re
from html.parser import HTMLParser

import pytest

from jspec import SamplingParams
from jspec.api.display import as_html
from jspec.api.llm import engine_of


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.title = set(), [], None
        self.feed(html[html.index("<pre") : html.index("</pre>")])

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.title = dict(attributes).get("title", "plain")

    def handle_data(self, data):
        self.text += [(character, self.title) for character in data]


def test_text_stays_text():
    text = '<script>alert("x")</script> & </pre><b>'
    html = as_html([(text, "accepted")], "<i>")
    assert "".join(character for character, _ in Page(html).text) == text
    assert (Page(html).tags, "<i>" in html) == ({"pre", "span"}, False)


@pytest.mark.parametrize("stop", [None, "zz~~"])
def test_each_character_has_its_tokens_origin(llm_with, stop):
    llm = llm_with("eagle3")
    letters = dict.fromkeys(engine_of(llm).requests.encode("<>&z"), 50.0)
    params = SamplingParams(seed=0, max_tokens=200, logit_bias=letters, stop=stop)
    (result,) = llm.generate("abc", params)
    assert Page(result._repr_html_()).text == list(zip(result.text, result.origins, strict=True))
    rounds = "".join(origin[0] for origin in result.origins)
    assert re.fullmatch("(a{0,2}r|aaab)*a{0,3}", rounds)
    assert (rounds.count("a"), set(rounds)) == (result.stats.num_accepted_tokens, set("arb"))
