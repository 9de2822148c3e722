import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.parity import assert_matches_literal, cases

BACKENDS = ["reference", "numba"]


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=60)
@given(cases(), st.booleans(), st.booleans())
def test_random_shapes_match_the_literal_layer(backend, case, training, channels_last):
    assert_matches_literal(backend, *case, training=training, channels_last=channels_last)
