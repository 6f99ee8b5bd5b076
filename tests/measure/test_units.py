import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapeless.measure.units import format_bytes, parse_bytes


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("2GiB", 2**31),
        ("2 GB", 2 * 10**9),
        ("1.5g", 3 * 2**29),
        (" 40 mib ", 40 * 2**20),
        (".5Ti", 2**39),
        ("4.35 kB", 4350),
        ("1_000 bytes", 1000),
        ("2e9", 2 * 10**9),
        (1024, 1024),
        (2e9, 2 * 10**9),
    ],
)
def test_sizes_are_read_as_people_type_them(size, expected):
    assert parse_bytes("budget", size) == expected


@pytest.mark.parametrize(
    "size", ["", "GiB", "-1g", "0", "1,5g", "2 gigs", "1g 2m", "nan", 0, -1, math.inf, math.nan]
)
def test_what_is_no_positive_size_is_refused(size):
    with pytest.raises(ValueError, match="budget must be a positive size, such as '2GiB'"):
        parse_bytes("budget", size)


@pytest.mark.parametrize("size", [True, None, b"2g", [2]])
def test_other_types_are_refused(size):
    with pytest.raises(TypeError, match="budget must be a size"):
        parse_bytes("budget", size)


@given(st.integers(1, 2**44))
def test_a_size_that_was_rounded_up_reads_back_as_enough(count):
    assert count <= parse_bytes("size", format_bytes(count, round_up=True)) <= 1.1 * count
