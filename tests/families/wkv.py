from helpers.strategies import cases_of, flag, sequences, width
from polykern.ops.wkv import cases


def gpu_kernels(case, arguments, dtype):
    return ["gpu_scan"]


@cases_of(cases.WKV)
def _(draw):
    tokens, options = sequences(draw)
    return cases.inputs(*tokens, draw(width), state=draw(flag), **options)
