"""Time and peak GPU memory of one transformers DeepSeek-V3.2 layer, unpatched and patched.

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

_PREFILLS, _DECODE_STEPS = 4, 9
_GIB = 2**30
_PATHS: "tuple[indexattn.PrefillPath, ...]" = ("dense", "widened", "direct")
_PATH_SIZES = "512/512 2048/2048 8192/8192 256/4096 2048/8192 2048/16384 2048/32768 256/32768"


class _Layer:
    def __init__(self, heads: int, device: str) -> None:
        self.device, self.masked = device, False
        self.config = deepseek.DeepseekV32Config(
            num_hidden_layers=1,
            num_attention_heads=heads,
            num_key_value_heads=heads,
            attn_implementation="sdpa",
        )
        self.attention = deepseek.DeepseekV32Attention(self.config, layer_idx=0).bfloat16().eval()
        self._rotary = deepseek.DeepseekV32RotaryEmbedding(self.config)

    def call(self, cache: Any, count: int) -> Callable[[], object]:
        """The forward pass of `count` more tokens, with its inputs made."""
        past, mask = cache.get_seq_length(), None
        hidden = torch.randn(1, count, self.config.hidden_size, dtype=torch.bfloat16)
        cos_sin = self._rotary(hidden, past + torch.arange(count)[None])
        if self.masked:  # Imported here, so that any release of indexattn can be timed patched.
            from indexattn.integrations.transformers.releases import causal_mask

            mask = causal_mask(past, count)
        return lambda: self.attention(hidden, cos_sin, mask, cache)

    def milliseconds(self, cache: Any, count: int) -> float:
        call, wait = self.call(cache, count), getattr(torch, self.device).synchronize
        wait()
        start = time.perf_counter()
        call()
        wait()
        return 1e3 * (time.perf_counter() - start)


def _header(*names: str) -> None:
    print(f"| {' | '.join(names)} |\n{'| --- ' * len(names)}|")


def _whole_layer(label: str, layer: _Layer, tokens: int) -> None:
    torch.cuda.reset_peak_memory_stats()
    prefills = []
    for _ in range(_PREFILLS):  # The first warms up.
        cache = DynamicCache(config=layer.config)
        empty = torch.cuda.memory_allocated()
        prefills.append(layer.milliseconds(cache, tokens))
    peak, held = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated() - empty
    prefill = statistics.median(prefills[1:])
    decode = statistics.median(layer.milliseconds(cache, 1) for _ in range(_DECODE_STEPS))
    cells = f"{prefill:.2f} | {decode:.2f} | {peak / _GIB:.2f} | {held / _GIB:.3f}"
    print(f"| {label} | {layer.attention.num_heads} | {tokens} | {cells} |", flush=True)


def _whole_layers(layer: _Layer, flags: argparse.Namespace) -> None:
    layer.masked = True
    for tokens in flags.tokens:
        _whole_layer("unpatched", layer, tokens)
    layer.masked = False
    for label, fp8 in (("patched", False), ("patched, both fp8 options", True)):
        patch(layer.attention, fp8_index=fp8, fp8_cache=fp8)
        for tokens in (*flags.tokens, *flags.long):
            _whole_layer(label, layer, tokens)


def _paths(layer: _Layer, chunk: int, context: int, fp8: bool) -> None:
    """The paths share the indexer and the other projections, so their gaps are their own."""
    cache, cells = DynamicCache(config=layer.config), []
    if context > chunk:
        patch(layer.attention, fp8_index=fp8, fp8_cache=fp8)
        layer.call(cache, context - chunk)()
    for path in (*_PATHS, None):
        if path == "widened" and not fp8:
            cells.append("")
            continue
        patch(layer.attention, fp8_index=fp8, fp8_cache=fp8, prefill=path)
        times = []
        for _ in range(_PREFILLS):
            times.append(layer.milliseconds(cache, chunk))
            cache.crop(-chunk)
        cells.append(f"{statistics.median(times[1:]):.3f}")
    sizes = f"{layer.attention.num_heads} | {chunk} | {context} | {'fp8' if fp8 else 'bf16'}"
    print(f"| {sizes} | {' | '.join(cells)} |", flush=True)


def _kernels(layer: _Layer, tokens: int) -> None:
    patch(layer.attention)
    layer.call(DynamicCache(config=layer.config), tokens)()
    call = layer.call(DynamicCache(config=layer.config), tokens)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
    for kernel in sorted(profile.key_averages(), key=lambda event: -event.device_time_total):
        if kernel.device_time_total > 0:
            cells = f"{kernel.key[:90]} | {kernel.count} | {kernel.device_time_total:.0f}"
            print(f"| {layer.attention.num_heads} | {tokens} | {cells} |")


def _chunk_of_context(text: str) -> tuple[int, int]:
    chunk, context = map(int, text.split("/"))
    if not 1 < chunk <= context:
        raise argparse.ArgumentTypeError(f"a chunk must be within 2 to its context, got {text}")
    return chunk, context


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.patched_layer", description=__doc__)
    parser.add_argument("--heads", type=int, nargs="+", default=[128])
    parser.add_argument("--tokens", type=int, nargs="*", default=[8192], help="for both forms")
    parser.add_argument("--long", type=int, nargs="*", default=[131072], help="patched alone")
    tables = parser.add_mutually_exclusive_group()
    tables.add_argument(
        "--paths",
        type=_chunk_of_context,
        nargs="*",
        metavar="CHUNK/CONTEXT",
        help="time the last chunk of a prompt on each prefill path, and as the rule picks",
    )
    tables.add_argument("--kernels", action="store_true", help="list a patched prefill's kernels")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="for --paths")
    flags = parser.parse_args(argv)
    if flags.device == "cpu" and flags.paths is None:
        parser.error("only --paths runs on the CPU")
    if flags.device == "cuda" and not torch.cuda.is_available():
        parser.error("this needs a GPU")
    print(f"{indexattn.info(flags.device).name}, DeepSeek-V3.2\n")
    if flags.paths is not None:
        _header("Heads", "Chunk", "Context", "Cache", *(f"{p}, ms" for p in (*_PATHS, "the rule")))
    elif flags.kernels:
        _header("Heads", "Tokens", "Kernel", "Calls", "µs")
    else:
        memory = ("Peak memory, GiB", "Cache, GiB")
        _header("Layer", "Heads", "Tokens", "Prefill, ms", "Decode step, ms", *memory)
    torch.manual_seed(0)
    # cuDNN would make a new plan for every decode step's length, and that would be all it timed.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with torch.device(flags.device), torch.no_grad():
        for heads in flags.heads:
            layer = _Layer(heads, flags.device)
            if flags.paths is not None:
                for chunk, context in flags.paths or map(_chunk_of_context, _PATH_SIZES.split()):
                    for fp8 in (False, True):
                        _paths(layer, chunk, context, fp8)
            elif flags.kernels:
                for tokens in flags.tokens:
                    _kernels(layer, tokens)
            else:
                _whole_layers(layer, flags)
    indexattn.check_faults()


if __name__ == "__main__":
    main()
