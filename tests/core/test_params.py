import math
from fractions import Fraction

import numpy as np
import pytest

from dask_reduce.core.params import check_flag, check_fraction, check_real
from dask_reduce.errors import ParameterError


def test_closed_ends_are_allowed_and_open_ends_are_not():
    assert check_real("x", 0, least=0, below=1) == 0
    assert check_real("x", np.int8(1), above=0, most=1) == 1
    assert check_real("x", math.inf, most=math.inf) == math.inf
    assert check_fraction("x", Fraction(1, 4)) == 0.25
    for end in (0, 1):
        with pytest.raises(ParameterError, match=f"x must .* above 0 and below 1, not {end}"):
            check_fraction("x", end)


@pytest.mark.parametrize("value", [math.nan, math.inf, True, "1", None, np.timedelta64(1, "s")])
def test_what_is_not_a_finite_number_is_refused(value):
    with pytest.raises(ParameterError, match="x must be a number, not"):
        check_real("x", value)


def test_a_flag_is_a_boolean():
    assert check_flag("x", np.True_) is True
    with pytest.raises(ParameterError, match="x must be True or False, not 1"):
        check_flag("x", 1)
