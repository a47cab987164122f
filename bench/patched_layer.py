"""Time and peak GPU memory of one transformers attention layer, unpatched and patched.

The layer has the model's real sizes and random bf16 weights. Times include its projections.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek

import indexattn
from indexattn.integrations.transformers import patch
from indexattn.integrations.transformers.releases import causal_mask

_PREFILLS, _DECODE_STEPS = 2, 9
_GIB = 2**30


def _milliseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def _report(label: str, attention: Any, tokens: int, needs_mask: bool) -> None:
    config = attention.config
    rotary = deepseek.DeepseekV32RotaryEmbedding(config)

    def step(cache: Any, count: int) -> float:
        positions = cache.get_seq_length() + torch.arange(count)
        hidden = torch.randn(1, count, config.hidden_size, dtype=torch.bfloat16)
        cos_sin = rotary(hidden, positions[None])
        mask = causal_mask(cache.get_seq_length(), count) if needs_mask else None
        return _milliseconds(lambda: attention(hidden, cos_sin, mask, cache))

    torch.cuda.reset_peak_memory_stats()
    for _ in range(_PREFILLS):  # The first warms up.
        cache = DynamicCache(config=config)
        empty = torch.cuda.memory_allocated()
        prefill = step(cache, tokens)
    peak, held = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated() - empty
    decode = statistics.median(step(cache, 1) for _ in range(_DECODE_STEPS))
    indexattn.check_faults()
    cells = f"{prefill:.1f} | {decode:.2f} | {peak / _GIB:.2f} | {held / _GIB:.3f}"
    print(f"| {label} | {tokens} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.patched_layer", description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192, help="for both forms")
    parser.add_argument("--long", type=int, default=131072, help="for the patched form alone")
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    print(f"{torch.cuda.get_device_name()}, DeepSeek-V3.2\n")
    print("| Layer | Tokens | Prefill, ms | Decode step, ms | Peak memory, GiB | Cache, GiB |")
    print("| --- | --- | --- | --- | --- | --- |")
    torch.manual_seed(0)
    # cuDNN would make a new plan for every decode step's length, and that would be all it timed.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with torch.device("cuda"), torch.no_grad():
        config = deepseek.DeepseekV32Config(num_hidden_layers=1, attn_implementation="sdpa")
        attention = deepseek.DeepseekV32Attention(config, layer_idx=0).bfloat16().eval()
        _report("unpatched", attention, flags.tokens, needs_mask=True)
        for label, fp8 in (("patched", False), ("patched, both fp8 options", True)):
            patch(attention, fp8_index=fp8, fp8_cache=fp8)
            for tokens in (flags.tokens, flags.long):
                _report(label, attention, tokens, needs_mask=False)


if __name__ == "__main__":
    main()
