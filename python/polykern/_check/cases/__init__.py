"""One seeded table of cases for each family of operators."""

from polykern._check.cases import attention, batch_norm, kda, linear, moe, nms, rope, wkv

CASES = (
    *wkv.CASES,
    *rope.CASES,
    *moe.CASES,
    *batch_norm.CASES,
    *nms.CASES,
    *kda.CASES,
    *attention.CASES,
    *linear.CASES,
)
