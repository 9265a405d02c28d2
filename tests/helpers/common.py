import os
import re
import socket
import subprocess
import sys
import textwrap

from polykern._check.cases import CASES
from polykern._check.compare import dtype_of, rounded_arguments


def case_named(name):
    return next(case for case in CASES if str(case) == name)


def arguments_of(case, driver, dtype="float32", needs_grad=False):
    """A case's arguments as the driver's tensors."""
    case = case_named(case) if isinstance(case, str) else case
    return {
        name: driver.tensor(
            value,
            dtype_of(case, name, value, dtype),
            needs_grad and name in case.family.tracked({name: value}),
        )
        if hasattr(value, "shape")
        else value
        for name, value in rounded_arguments(case, dtype).items()
    }


EVERYWHERE = [case for case in CASES if case.everywhere]
DIFFERENTIABLE = [case for case in EVERYWHERE if case.family.differentiable]


def run_python(*arguments, env=None, check=True, python=sys.executable):
    run = subprocess.run(
        [python, *map(str, arguments)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not check or run.returncode == 0, last_output(run)
    return run


def last_output(run):
    # Native stack frames would crowd out the cause.
    return run.stdout[-3000:] + re.sub(r"(?m)^ +@ .*\n", "", run.stderr)[-6000:]


def run_ranks(count, *arguments):
    """Runs a script under torchrun, on loopback."""
    return run_python(
        *("-m", "torch.distributed.run", f"--nproc-per-node={count}", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *arguments),
        env={"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
    ).stdout


def oneflow_launcher(count):
    """Python's arguments before a script that is to run on several ranks, on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "oneflow.distributed.launch", "--nproc_per_node", count]
    return [*launcher, "--master_addr", "127.0.0.1", "--master_port", port]


def run_script(source, env=None):
    """Runs `source` in a new process, and returns what it printed."""
    return run_python("-c", textwrap.dedent(source), env=env).stdout.strip()
