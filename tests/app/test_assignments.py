import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mra_torch.app.assignments import _lines


@given(
    st.lists(st.tuples(st.integers(-(10**12), 10**12), st.floats(-1e5, 1e5, width=32)), min_size=1)
)
def test_numbers_are_written_as_python_would(rows):
    wholes, reals = map(np.array, zip(*rows, strict=True))
    expected = "".join(f"{a},{b + 0:.4f}\n" for a, b in rows)
    assert _lines([(0, wholes), (4, reals)]).decode() == expected
