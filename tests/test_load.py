import pytest

from benchmarks.load import measure


@pytest.mark.slow
def test_answers_under_load_equal_those_given_alone():
    result = measure(rounds=2)
    assert result.is_sound, result
