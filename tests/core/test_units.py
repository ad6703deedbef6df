from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightkube.utils.quantity import parse_quantity as lightkube_quantity

from gpuslice.core.model import units
from gpuslice.core.model.errors import InputError


@pytest.mark.parametrize(
    ("text", "request_mib", "capacity_mib"),
    [
        ("8Gi", 8192, 8192),
        ("1.5Gi", 1536, 1536),
        ("8G", 7630, 7629),
        ("2000M", 1908, 1907),
        ("1e9", 954, 953),
        (1048577, 2, 1),
        ("24578784Ki", 24003, 24002),
    ],
)
def test_requests_round_up_and_capacities_down(text, request_mib, capacity_mib):
    assert (units.requested_mib(text), units.capacity_mib(text)) == (request_mib, capacity_mib)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("8000", "write 8000Mi"),
        ("8k", "write 8000Mi"),
        (8, "write 8Gi"),
        ("500m", "0.5 bytes"),
        ("8GB", "write 8Gi"),
        ("8 GiB", "write 8Gi"),
        ("512mi", "write 512Mi"),
        ("-1Gi", "negative"),
        ("9e99", "too large"),
        ("1e999999999", "not a quantity"),
        ("", "not a quantity"),
        (float("nan"), "not a quantity"),
    ],
)
def test_a_mistake_names_the_fix(text, words):
    with pytest.raises(InputError, match=words):
        units.requested_mib(text)


@given(st.integers(0, 99999), st.sampled_from(["", "m", "k", "M", "G", "Ki", "Mi", "Gi", "e3"]))
def test_quantities_agree_with_a_kubernetes_client(number, suffix):
    text = f"{number}{suffix}"
    assert units.parse_quantity(text) == Fraction(lightkube_quantity(text))


@given(st.text("0123456789.+-eEkKMGimB ", max_size=8))
def test_any_text_is_a_quantity_or_a_clear_error(text):
    try:
        value = units.parse_quantity(text)
    except InputError:
        return
    assert 0 <= value < 1 << 63
