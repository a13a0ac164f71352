import pytest

import tileproof as tp


def test_a_huge_value_is_not_quoted_whole():
    with pytest.raises(tp.InputError, match=r"m must be a whole number, not \[1, 1") as raised:
        tp.Matmul(m=[1] * 10_000, n=8, k=8, dtype="f16")
    assert len(str(raised.value)) < 2100
