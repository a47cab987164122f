"""Measures the rates that prefill_path works from, on a GPU, at DeepSeek-V3.2's head sizes.

Each part of a path is timed alone, as the engines' plugins call it, under a random selection.
"""

import argparse
import functools
from collections.abc import Callable

import torch

import indexattn

from . import timing

_CHUNK, _CONTEXT, _PROMPT, _K, _HEADS = 4096, 32768, 8192, 2048, 16
_LATENT, _ROPE, _PLAIN, _VALUE = 512, 64, 128, 128
_SCALE = (_PLAIN + _ROPE) ** -0.5

_normal = functools.partial(torch.randn, dtype=torch.bfloat16)


def _rate(work: float, call: Callable[[], object]) -> float:
    """The work done in a microsecond of the GPU's time."""
    return work / timing.quickly(torch.device("cuda"), call)


def _picks(chunk: int, context: int) -> torch.Tensor:
    lens = torch.arange(context - chunk, context) + 1
    picks: torch.Tensor = indexattn.topk(torch.rand(chunk, context), k=_K, row_lens=lens)
    return picks


def _dense_rate(chunk: int, context: int) -> float:
    keys, values = _normal(context, _HEADS, _PLAIN + _ROPE), _normal(context, _HEADS, _VALUE)
    prefix = {"key_cache": keys, "value_cache": values, "req_to_token": torch.arange(context)[None]}
    call = functools.partial(
        indexattn.extend_attention,
        _normal(chunk, _HEADS, _PLAIN + _ROPE),
        key=keys[-chunk:],
        value=values[-chunk:],
        seq_lens=torch.tensor([context]),
        extend_lens=torch.tensor([chunk]),
        selected=_picks(chunk, context),
        scale=_SCALE,
        **(prefix if context > chunk else {}),
    )
    return _rate(chunk * (context - chunk / 2) * _HEADS * (_PLAIN + _ROPE + _VALUE), call)


def _sparse_rate(heads: int, cache: torch.Tensor, picks: torch.Tensor) -> float:
    query = _normal(_CHUNK, heads, _LATENT + _ROPE)
    return _rate(
        picks.numel(),
        lambda: indexattn.sparse_attention(
            query, cache=cache, slots=picks, scale=_SCALE, value_dim=_LATENT
        ),
    )


def _projection_rates(latent: torch.Tensor, rope_key: torch.Tensor) -> dict[str, float]:
    weight = _normal(_HEADS, _PLAIN + _VALUE, _LATENT)
    to_keys, to_values = weight.split([_PLAIN, _VALUE], dim=1)
    plain_keys = _normal(_CONTEXT, _HEADS, _PLAIN + _VALUE)[..., :_PLAIN]
    key_parts = plain_keys, rope_key[:, None].expand(-1, _HEADS, -1)
    queries = _normal(_CHUNK, _HEADS, _PLAIN).transpose(0, 1)
    return {
        "projected products": _rate(
            _CONTEXT * weight.numel(), lambda: latent @ weight.flatten(0, 1).T
        ),
        "joined heads": _rate(_CONTEXT * _HEADS, lambda: torch.cat(key_parts, dim=2)),
        "folded heads": _rate(_CHUNK * _HEADS, lambda: queries @ to_keys @ to_values.mT),
    }


def measure() -> dict[str, float]:
    floats = _normal(_CONTEXT, _LATENT + _ROPE)
    latent, rope_key = floats.split([_LATENT, _ROPE], dim=1)
    width = indexattn.kv_row_bytes("fp8_blocks", _LATENT, _ROPE)
    codes, slots = torch.empty(_CONTEXT, width, dtype=torch.uint8), torch.arange(_CONTEXT)
    indexattn.kv_store(latent, rope_key=rope_key, slots=slots, cache=codes)
    rates = {
        "new products": _dense_rate(_PROMPT, _PROMPT),
        "prefix products": _dense_rate(_CHUNK, _CONTEXT),
        **_projection_rates(latent, rope_key),
        "loaded rows": _rate(
            _CONTEXT,
            lambda: indexattn.kv_load(codes, slots=slots, latent=latent, rope_key=rope_key),
        ),
    }
    picks = _picks(_CHUNK, _CONTEXT)
    for heads in (16, 32, 64, 128):
        for kind, cache in (("floats", floats), ("bytes", codes)):
            rates[f"sparse keys, {heads} heads, {kind}"] = _sparse_rate(heads, cache, picks)
    indexattn.check_faults()
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.prefill_rates", description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    print(f"{indexattn.info('cuda').name}, in a microsecond")
    torch.manual_seed(0)
    with torch.device("cuda"):
        for name, rate in measure().items():
            print(f"{name:32} {rate:.3g}")


if __name__ == "__main__":
    main()
