import pytest

from helpers import locality


@pytest.mark.parametrize("per_head", [False, True])
def test_later_tokens_leave_earlier_outputs_alone(per_head, driver):
    locality.check_later_tokens_leave_earlier_outputs_alone(per_head, "bfloat16", driver)


@pytest.mark.parametrize("case", locality.WIDE_RANGES, ids=str)
def test_each_output_is_right_for_its_own_size(case, driver):
    locality.check_each_output_is_right_for_its_own_size(case, driver)


def test_sums_that_cancel_keep_their_precision(driver):
    locality.check_sums_that_cancel_keep_their_precision(driver)
