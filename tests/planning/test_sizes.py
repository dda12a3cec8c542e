import pytest

from glm_server.base.errors import Refusal
from glm_server.planning.sizes import GIB, parse_cards, parse_tokens


@pytest.mark.parametrize(
    ("text", "gibs"),
    [
        ("8x96GiB", [96] * 8),
        (" 8 x 96 gb ", [96] * 8),
        ("8\N{MULTIPLICATION SIGN}96\N{NO-BREAK SPACE}GB", [96] * 8),
        ("96G*2", [96, 96]),
        ("96,96,48", [96, 96, 48]),
        ("2x96,2x48", [96, 96, 48, 48]),
        ("24GiB,8GiB", [24, 8]),
        ("24, 8", [24, 8]),
        ("2x95.5 + 49152MiB", [95.5, 95.5, 48]),
        ("96", [96]),
    ],
)
def test_cards(text, gibs):
    assert parse_cards(text) == tuple(int(size * GIB) for size in gibs)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("8", "unclear"),
        ("96x8", "unclear"),
        ("8x95,6", "part of a number"),
        ("8x95,6GB", "part of a number"),
        ("97,887MiB", "part of a number"),
        ("8x97887", "needs a unit"),
        ("8xH100", "not a card size"),
        ("", "not a card size"),
        ("0x96", "1 to 256"),
    ],
)
def test_ambiguous_cards(text, cause):
    with pytest.raises(Refusal, match=cause):
        parse_cards(text)


@pytest.mark.parametrize("text", ["131072", "128k", "128 K", "131,072", "131_072", "128k tokens"])
def test_tokens(text):
    assert parse_tokens(text) == 131_072


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("128.000", "thousands or a fraction"),
        ("1,5m", "thousands or a fraction"),
        ("-1", "not a count"),
        ("0", "page"),
    ],
)
def test_ambiguous_tokens(text, cause):
    with pytest.raises(Refusal, match=cause):
        parse_tokens(text)
