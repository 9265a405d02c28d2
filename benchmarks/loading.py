"""`python -m benchmarks.loading`: the peak memory of quantising while loading, on the CPU."""

from __future__ import annotations

import multiprocessing
import re
import tempfile
import threading
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3Config, Qwen3ForCausalLM

from polykern.models import QuantizationConfig

# Qwen3-8B's layers, four of them, with a small vocabulary.
_SIZES = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 4}
_SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 1024}


def _anonymous_bytes() -> int:
    """The checkpoint's mapped pages do not count, since the system drops them when it needs to."""
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _save(folder: str) -> None:
    with torch.device("meta"):
        model = Qwen3ForCausalLM(Qwen3Config(**_SIZES)).bfloat16()
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.uniform_(-0.03, 0.03)
    model.save_pretrained(folder)
    sizes = [sum(x.nbytes for x in part.parameters()) for part in (model, model.model.layers[0])]
    print(f"{sizes[0] / 1e6:.0f} MB in bfloat16, {sizes[1] / 1e6:.0f} MB a layer", flush=True)


def _load(folder: str, scheme: str, dtype: str) -> None:
    samples, done, start = [_anonymous_bytes()], threading.Event(), time.perf_counter()

    def watch() -> None:
        while not done.wait(0.002):
            samples.append(_anonymous_bytes())

    threading.Thread(target=watch, daemon=True).start()
    config = QuantizationConfig(scheme)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=dtype)
    done.set()
    size, peak = sum(x.nbytes for x in model.state_dict().values()), max(samples) - samples[0]
    seconds = time.perf_counter() - start
    print(f'| `"{scheme}"`, {dtype} | {size / 1e6:.0f} | {peak / 1e6:.0f} | {seconds:.1f} |')


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        pool.apply(_save, [folder])
        for options in (("w8", "bfloat16"), ("w4", "bfloat16"), ("w4", "float16")):
            pool.apply(_load, [folder, *options])
