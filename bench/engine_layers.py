"""Times four of DeepSeek-V3.2's layers in vLLM on a GPU. Run it with IXA_PLUGIN=0 and with 1.

Attention and its projections have their real sizes and seeded weights. The MLPs and the vocabulary
are tiny. 16 heads are one rank's share of eight.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from typing import Any
from unittest import mock

import torch
from transformers import AutoConfig

LAYERS = 4
VOCABULARY = 512
CHUNK = 8192
PREFILLS = (4096, 32768)
DECODES = ((1, 32768), (32, 8192))  # Requests, and the tokens of each.
STEPS = 48


def seed_weights(model: Any) -> None:
    """vLLM's dummy weights are so small that every index score would tie."""
    torch.manual_seed(0)
    for name, weight in sorted(model.named_parameters()):
        if weight.ndim > 1:
            weight.data.normal_(std=weight.shape[-1] ** -0.5)
        elif "norm" in name:
            weight.data.fill_(name.endswith("weight"))


def start(heads: int, cache: str, **options: Any) -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    config = AutoConfig.for_model(
        "deepseek_v32",
        architectures=["DeepseekV32ForCausalLM"],
        num_hidden_layers=LAYERS,
        first_k_dense_replace=LAYERS,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        intermediate_size=256,
        vocab_size=VOCABULARY,
    )
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        llm = LLM(
            folder,
            dtype="bfloat16",
            kv_cache_dtype=cache,
            load_format="dummy",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            max_model_len=65536,
            max_num_batched_tokens=CHUNK,
            max_num_seqs=max(requests for requests, _ in DECODES),
            kv_cache_memory_bytes=2 << 30,
            gpu_memory_utilization=0.1,
            compilation_config={
                "decode_cudagraph_capture_request_sizes": [requests for requests, _ in DECODES],
                "prefill_cudagraph_capture_token_sizes": [],
            },
            **options,
        )
    llm.apply_model(seed_weights)
    return llm


def prompts(requests: int, length: int) -> list[dict[str, list[int]]]:
    rng = random.Random(0)
    return [{"prompt_token_ids": rng.choices(range(VOCABULARY), k=length)} for _ in range(requests)]


def generate(llm: Any, requests: list[dict[str, list[int]]], tokens: int) -> float:
    """The milliseconds that the requests take."""
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
    began = time.perf_counter()
    llm.generate(requests, greedy, use_tqdm=False)
    return (time.perf_counter() - began) * 1e3


def decode_step(llm: Any, requests: int, length: int) -> float:
    """The GPU's milliseconds for the model's graph. With so few layers, the host takes longer."""
    replay, spans = torch.cuda.CUDAGraph.replay, []

    def timed_replay(graph: Any) -> None:
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(2_000_000)  # The GPU is then busy until the whole graph is launched.
        began.record()
        replay(graph)
        ended.record()
        spans.append((began, ended))

    # Requests start a step apart, so all are decoding in the first of the graph's steps.
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", timed_replay):
        generate(llm, prompts(requests, length), STEPS + requests * length // CHUNK)
    torch.cuda.synchronize()
    return float(
        statistics.median(began.elapsed_time(ended) for began, ended in spans[: STEPS - 2])
    )


def measure(llm: Any) -> dict[str, float]:
    times = {}
    for length in PREFILLS:
        times[f"prefill {length}"] = min(generate(llm, prompts(1, length), 1) for _ in range(3))
    for requests, length in DECODES:
        times[f"decode {requests}x{length}"] = decode_step(llm, requests, length)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.engine_layers", description=__doc__)
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--kv-cache-dtype", default="fp8_ds_mla")
    options = parser.parse_args()
    for name, milliseconds in measure(start(options.heads, options.kv_cache_dtype)).items():
        print(f"{name:18} {milliseconds:8.3f} ms")


if __name__ == "__main__":
    main()
