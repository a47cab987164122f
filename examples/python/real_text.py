"""Feeds real text to transformers' sparse attention and to indexattn, and compares them.

    python examples/python/real_text.py [--device cuda] [--text book.txt]
    python examples/python/real_text.py --save states.npy   # with no network: --load states.npy

A small pretrained model turns the text into hidden states. They go through one layer each of
DeepSeek-V3.2, GLM-5 and DeepSeek-V4, with seeded weights and the real head sizes. It needs torch
and transformers.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import real_text_v4
import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer, DynamicCache
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm

import indexattn
from indexattn.integrations.transformers import Projections, releases

LAYERS = {
    "DeepSeek-V3.2": (
        deepseek.DeepseekV32Config,
        deepseek.DeepseekV32Attention,
        deepseek.DeepseekV32RotaryEmbedding,
    ),
    "GLM-5": (glm.GlmMoeDsaConfig, glm.GlmMoeDsaAttention, glm.GlmMoeDsaRotaryEmbedding),
}
PAGE_SIZE = 64
CHUNK = 256  # Tokens per step. transformers holds heads x CHUNK x tokens scores.
SCORE_ROWS = 64  # The last rows, whose scores --selection keeps.
LEAST_AGREEMENT = 0.97
ERROR_BOUNDS = {
    "float32": 1e-5,
    **dict.fromkeys(("bfloat16", "fp8", "fp8, widened once", "fp8, dense"), 5e-3),
}


def default_text() -> str:
    """Parts of the language reference, which ship with Python for help()."""
    return "\n".join(topics.values())


def hidden_states(model_name: str, text: str, tokens: int) -> np.ndarray:
    """[tokens, hidden] float16: the input of the model's middle layer, RMS-normalised."""
    ids = AutoTokenizer.from_pretrained(model_name).encode(text, verbose=False)[:tokens]
    if len(ids) < tokens:
        raise SystemExit(f"the text has {len(ids)} tokens, fewer than --tokens {tokens}")
    model = AutoModel.from_pretrained(model_name, dtype=torch.float32)
    middle = model.config.num_hidden_layers // 2
    states = torch.cat(
        [
            model(window[None], output_hidden_states=True, use_cache=False).hidden_states[middle][0]
            for window in torch.tensor(ids).split(model.config.max_position_embeddings)
        ]
    )
    return np.asarray(torch.nn.functional.rms_norm(states, states.shape[1:]).half())


@dataclass(frozen=True)
class Layer:
    """One of transformers' attention modules, with its input [1, T, hidden] and its RoPE tables."""

    attention: Any
    states: Tensor
    cos_sin: tuple[Tensor, Tensor]

    def chunks(self) -> Iterator[slice]:
        tokens = self.states.shape[1]
        return (slice(start, min(start + CHUNK, tokens)) for start in range(0, tokens, CHUNK))


def seeded(attention: Any) -> Any:
    torch.manual_seed(0)
    for name, weight in attention.named_parameters():
        if name.endswith(("sinks", "position_bias")):
            weight.normal_()
        elif weight.dim() == 2:
            weight.normal_(std=weight.shape[1] ** -0.5)
        else:
            weight.add_(0.1 * torch.randn_like(weight))
    return attention.eval()


def seeded_layer(name: str, states: Tensor, heads: int, k: int) -> Layer:
    config_class, attention_class, rotary_class = LAYERS[name]
    config = config_class(
        hidden_size=states.shape[1],
        num_hidden_layers=1,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        index_topk=k,
        attn_implementation="sdpa",
    )
    attention = seeded(attention_class(config, layer_idx=0))
    cos_sin = rotary_class(config)(states, torch.arange(len(states))[None])
    return Layer(attention, states[None], cos_sin)


def run_transformers(layer: Layer) -> tuple[Tensor, Tensor]:
    """The output [T, hidden] and the picks [T, k], with -1 for those that causality masks."""
    attention, outputs, picks = layer.attention, [], []
    k, cache = attention.indexer.index_topk, DynamicCache(config=attention.config)
    hook = attention.indexer.register_forward_hook(lambda _, __, picked: picks.append(picked[0]))
    for rows in layer.chunks():
        positions = torch.arange(rows.start, rows.stop)[:, None]
        mask = releases.causal_mask(rows.start, len(positions))
        cos_sin = tuple(table[:, rows] for table in layer.cos_sin)
        outputs.append(attention(layer.states[:, rows], cos_sin, mask, cache)[0][0])
        seen = picks[-1].masked_fill(picks[-1] > positions, -1)
        picks[-1] = torch.nn.functional.pad(seen, (0, k - seen.shape[1]), value=-1)
    hook.remove()
    return torch.cat(outputs), torch.cat(picks)


class PagedLayer:
    """The same layer on indexattn's operators, over shuffled pages."""

    def __init__(self, layer: Layer, projections: Projections) -> None:
        self.layer, self.projections = layer, projections
        self.tokens = layer.states.shape[1]
        pages = torch.randperm(-(-self.tokens // PAGE_SIZE))
        req_to_token = (pages[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).view(1, -1)
        self.slots, self.capacity = req_to_token[0, : self.tokens], req_to_token.numel()
        lens = torch.tensor([self.tokens])
        self.row_lens, self.requests, self.page_table = indexattn.batch_metadata(
            lens,
            extend_lens=lens,
            req_to_token=req_to_token,
            page_size=PAGE_SIZE,
            rows=self.tokens,
            outputs=("row_lens", "row_requests", "page_table"),
        )

    def select(self) -> tuple[Tensor, Tensor]:
        """The picks [T, k] of the fp8 indexer, and the last rows' scores."""
        projections, indexer = self.projections, self.layer.attention.indexer
        page_bytes = PAGE_SIZE * (indexer.head_dim + 4)
        cache = torch.empty(self.capacity // PAGE_SIZE, page_bytes, dtype=torch.uint8)
        indexattn.index_key(**projections.index_key(), hadamard=True, slots=self.slots, cache=cache)
        picks: list[Tensor] = []
        scores: list[Tensor] = []
        for rows in self.layer.chunks():
            inputs = projections.index_query(rows, projections.queries(rows))
            codes, weights = indexattn.index_query(**inputs, hadamard=True)
            row_scores = indexattn.index_scores(
                codes,
                weights=weights,
                row_lens=self.row_lens[rows],
                row_requests=self.requests[rows],
                cache=cache,
                page_table=self.page_table,
                width=self.tokens,
            )
            scores = [*scores[-1:], row_scores]
            picks.append(
                indexattn.topk(row_scores, k=indexer.index_topk, row_lens=self.row_lens[rows])
            )
        return torch.cat(picks), torch.cat(scores)[-SCORE_ROWS:]

    def store(self, dtype: torch.dtype) -> Tensor:
        """A KV cache of floats, or for uint8 of 656-byte fp8 rows."""
        cache = torch.empty(self.capacity, 656 if dtype == torch.uint8 else 576, dtype=dtype)
        latent, rope_key = self.projections.cache_row()
        indexattn.kv_store(latent, rope_key=rope_key, slots=self.slots, cache=cache)
        return cache

    def attend(
        self, picks: Tensor, cache: Tensor, stored: torch.dtype, used: torch.dtype
    ) -> Tensor:
        """The output [T, hidden]. Queries are rounded to `stored`, and passed as `used`."""
        outputs = []
        for rows in self.layer.chunks():
            queries = self.projections.queries(rows)
            slots = indexattn.map_indices(
                picks[rows],
                page_table=self.page_table,
                page_size=PAGE_SIZE,
                row_requests=self.requests[rows],
            )
            attended = indexattn.sparse_attention(
                queries.latent.to(stored).to(used),
                query_rope=queries.rope.to(stored).to(used),
                cache=cache,
                slots=slots,
                scale=self.layer.attention.scaling,
                value_dim=self.layer.attention.kv_lora_rank,
            )
            outputs.append(self.projections.output(attended.float()))
        return torch.cat(outputs)

    def widened(self, cache: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
        floats = torch.empty(len(slots), 576, dtype=dtype)
        indexattn.kv_load(cache, slots=slots, latent=floats[:, :512], rope_key=floats[:, 512:])
        return floats

    def attend_densely(self, picks: Tensor, cache: Tensor) -> Tensor:
        """The same output, from bfloat16 keys that were projected up to their heads."""
        projections, lens = self.projections, torch.tensor([self.tokens])
        keys, values = projections.keys_and_values(self.widened(cache, self.slots, torch.float32))
        attended = indexattn.extend_attention(
            projections.query_heads(slice(None)).heads.bfloat16(),
            key=keys.bfloat16(),
            value=values.bfloat16(),
            seq_lens=lens,
            extend_lens=lens,
            selected=picks,
            scale=self.layer.attention.scaling,
        )
        return projections.join_heads(attended.float())


def as_mask(picks: Tensor) -> Tensor:
    """[T, T] bool. Padding goes to a spare column."""
    mask = torch.zeros(len(picks), len(picks) + 1, dtype=torch.bool)
    return mask.scatter_(1, picks.long() + 1, True)[:, 1:]


def agreement(ours: Tensor, theirs: Tensor, ratio: int = 1) -> float:
    """The share of picks in common, over the rows that have more than k keys to choose from."""
    first = (ours.shape[1] + 1) * ratio - 1
    return float((as_mask(ours) & as_mask(theirs))[first:].sum() / ours[first:].numel())


def error(actual: Tensor, reference: Tensor) -> float:
    return float((actual - reference).norm() / reference.norm())


def output_errors(
    paged: PagedLayer | real_text_v4.PagedLayer, picks: Tensor, expected: Tensor
) -> dict[str, float]:
    """Given the same picks, each kind of cache's error against the result for its stored inputs.

    In float32 that result is transformers'. The narrower caches are then held to our float32 path
    on their rounded inputs, and the rounding's own cost is reported apart.
    """
    wide, narrow = torch.float32, torch.bfloat16
    errors = {"float32": error(paged.attend(picks, paged.store(wide), wide, wide), expected)}
    for name, cache in (("bfloat16", paged.store(narrow)), ("fp8", paged.store(torch.uint8))):
        out = paged.attend(picks, cache, narrow, narrow)
        widened = cache.float() if cache.is_floating_point() else cache
        errors[name] = error(out, paged.attend(picks, widened, narrow, wide))
        errors[f"{name} with its rounding"] = error(out, expected)
    return errors


def path_errors(paged: PagedLayer, picks: Tensor) -> dict[str, float]:
    """The other two prefill paths over the fp8 cache, against the direct one in float32."""
    wide, narrow, cache = torch.float32, torch.bfloat16, paged.store(torch.uint8)
    direct = paged.attend(picks, cache, wide, wide)
    floats = paged.widened(cache, torch.arange(len(cache)), narrow)
    return {
        "fp8, widened once": error(paged.attend(picks, floats, narrow, narrow), direct),
        "fp8, dense": error(paged.attend_densely(picks, cache), direct),
    }


def report(title: str, picked: str, agreed: float, errors: dict[str, float]) -> bool:
    """Returns whether every figure is within its bound."""
    indexattn.check_faults()
    print(f"{title}\n  {picked} that agree: {agreed:.2%} (at least {LEAST_AGREEMENT:.0%})")
    for kind, value in errors.items():
        bound = f" (at most {ERROR_BOUNDS[kind]:g})" if kind in ERROR_BOUNDS else ""
        print(f"  output error, {kind}: {value:.1e}{bound}", flush=True)
    bounded = errors.keys() & ERROR_BOUNDS.keys()
    return agreed >= LEAST_AGREEMENT and all(errors[x] <= ERROR_BOUNDS[x] for x in bounded)


def compare(name: str, states: Tensor, flags: argparse.Namespace) -> bool:
    layer = seeded_layer(name, states, flags.heads, flags.k)
    expected, their_picks = run_transformers(layer)
    paged = PagedLayer(layer, Projections(layer.attention, layer.states, layer.cos_sin))
    picks, scores = paged.select()
    errors = output_errors(paged, their_picks, expected) | path_errors(paged, their_picks)
    if flags.selection and name == "DeepSeek-V3.2":
        bits = np.packbits(as_mask(picks).cpu().numpy(), axis=1)
        with flags.selection.open("wb") as file:
            np.savez_compressed(file, scores=scores.cpu().numpy(), picks=bits)
    title = f"{name}: {len(states)} tokens, {flags.heads} heads, k = {flags.k}"
    return report(title, "picks", agreement(picks, their_picks), errors)


def compare_v4(states: Tensor, flags: argparse.Namespace) -> bool:
    """It selects k tokens' worth of entries."""
    if releases.FOUND < releases.NEWEST:
        print(f"DeepSeek-V4: skipped ({releases.release_note(releases.NEWEST)})")
        return True
    k = flags.k // real_text_v4.RATIO
    attention = seeded(real_text_v4.new_attention(states.shape[1], flags.heads, k))
    expected, their_picks = real_text_v4.run_transformers(attention, states)
    paged = real_text_v4.PagedLayer(attention, states)
    agreed = agreement(paged.select(), their_picks, real_text_v4.RATIO)
    title = f"DeepSeek-V4: {len(states)} tokens, {flags.heads} heads, k = {k} entries"
    return report(title, "entries", agreed, output_errors(paged, their_picks, expected))


def parse_flags(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--text", type=Path, help="a UTF-8 file (default: Python's reference manual)"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--tokens", type=int, help="default: 4096, or all that --load has")
    parser.add_argument("--save", type=Path, help="write the hidden states here, and stop")
    parser.add_argument("--load", type=Path, help="read hidden states rather than run the model")
    parser.add_argument("--selection", type=Path, help="write scores and picks for the benchmark")
    parser.add_argument("--heads", type=int, default=16, help="the models have 64 or 128")
    parser.add_argument("-k", type=int, default=2048)
    parser.add_argument("--device", default="cpu")
    flags = parser.parse_args(argv)
    for name, least in (("tokens", 1), ("heads", 1), ("k", real_text_v4.RATIO)):
        if getattr(flags, name) is not None and getattr(flags, name) < least:
            parser.error(f"{name} must be at least {least}")
    if flags.load and flags.text:
        parser.error("--load takes the place of --text")
    for path in (flags.load, flags.text):
        if path and not path.is_file():
            parser.error(f"{path} is not a file")
    return flags


def main(argv: list[str] | None = None) -> int:
    flags = parse_flags(argv)
    if flags.load:
        states = np.load(flags.load)[: flags.tokens]
        if len(states) < (flags.tokens or 0):
            raise SystemExit(f"{flags.load} has {len(states)} tokens, fewer than {flags.tokens}")
    else:
        text = flags.text.read_text("utf-8") if flags.text else default_text()
        with torch.no_grad():
            states = hidden_states(flags.model, text, flags.tokens or 4096)
    if flags.save:
        with flags.save.open("wb") as file:
            np.save(file, states)
        return 0
    if len(states) < flags.k + real_text_v4.RATIO:
        raise SystemExit(f"{len(states)} tokens are too few: all are selected up to k = {flags.k}")
    with torch.device(flags.device), torch.no_grad():
        passed = [compare(name, torch.tensor(states).float(), flags) for name in LAYERS]
        passed.append(compare_v4(torch.tensor(states).float(), flags))
    print("OK" if all(passed) else "FAILED")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
