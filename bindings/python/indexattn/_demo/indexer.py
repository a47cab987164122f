"""A layer's indexer: a key for each token or entry, and each row's selection among them."""

from typing import Any

import numpy as np

from . import reference
from .layer import Layer, Rows
from .models import CANDIDATE_BLOCK, INDEX_DIM
from .numbers import Array, from_bfloat16, from_fp8
from .pools import Pool


class Indexer:
    """index_select scores and selects in one call. Apart, as here, both can be checked."""

    def __init__(self, layer: Layer, **quantising: Any) -> None:
        self.layer, self.stages, self.shape = layer, layer.stages, layer.shape
        self.pool = Pool(layer, self.shape.index_format, self.shape.ratio)
        self._rotation = {**layer.rope, "hadamard": self.shape.hadamard}
        self._quantising = {"index_format": self.pool.format.name, **quantising}

    def store(self, rows: Rows, keys: Array, norm: dict[str, Any]) -> None:
        layer, places, options = self.layer, rows.entries, norm | self._rotation
        arguments = layer.at(places, options) | self._quantising
        self.stages.run(
            "index_key", keys, {}, slots=places.slots, cache=self.pool.cache, **arguments
        )
        turned = {row: layer.turned(rows, places, keys, options, row) for row in places.checked}
        self.pool.check_stored("index_key", rows, turned)

    def select(self, rows: Rows, output: str) -> tuple[Array, dict[int, Array]]:
        """topk's `slots` or `indices`, and the ids that each checked row should have picked."""
        scores = self._scores(rows)
        options: dict[str, Any] = {"row_lens": rows.entries.lens}
        ranked = self._seen(rows, scores)
        if self.shape.candidate_blocks:
            blocks = self._candidates(rows, scores, ranked)
            scores = self._scores(rows)  # A later layer's, which has queries of its own.
            options |= {"candidates": blocks, "block_size": CANDIDATE_BLOCK}
            for row, own in self._seen(rows, scores).items():
                allowed = np.isin(np.arange(len(own)) // CANDIDATE_BLOCK, blocks[row])
                ranked[row] = np.where(allowed, own, -np.inf)
        k, table = self.shape.k, self.pool.table(rows) if output == "slots" else {}
        outputs = {output: (np.int32, (len(rows), k))}
        (picks,) = self.stages.run("topk", scores, outputs, k=k, **options, **table)
        best = {row: reference.best(own, k) for row, own in ranked.items()}
        self.pool.check_list("topk", rows, picks, best, output)
        return picks, best

    def _seen(self, rows: Rows, scores: Array) -> dict[int, Array]:
        ratio = self.shape.ratio
        return {row: scores[row, : rows.seen(row, ratio)] for row in rows.tokens.checked}

    def _candidates(self, rows: Rows, scores: Array, ranked: dict[int, Array]) -> Array:
        count = self.shape.candidate_blocks
        (blocks,) = self.stages.run(
            "topk blocks",
            scores,
            {"blocks": (np.int32, (len(rows), count))},
            k=0,
            row_lens=rows.entries.lens,
            block_size=CANDIDATE_BLOCK,
            keep_blocks=1,
        )
        best = {r: reference.best_blocks(own, count, CANDIDATE_BLOCK) for r, own in ranked.items()}
        self.pool.check_list("topk blocks", rows, blocks, best, "blocks")
        return blocks

    def _queries(self, rows: Rows) -> tuple[Array, dict[str, Array], dict[int, Array]]:
        """The codes, index_scores' other inputs, and the numbers that checked rows' codes mean."""
        layer, index_format = self.layer, self.pool.format
        heads = (len(rows), self.shape.index_heads)
        query, head_weights = layer.projected(*heads, INDEX_DIM), layer.projected(*heads)
        weight_scale = (heads[1] * INDEX_DIM) ** -0.5
        outputs: dict[str, Any] = {"weights": (np.float32, heads)}
        if index_format.bits == 4:
            outputs["query_scales"] = (np.uint8, (*heads, index_format.scale_bytes))
        codes, *results = self.stages.run(
            "index_query",
            query,
            {"codes": (np.uint8, (*heads, index_format.code_bytes)), **outputs},
            head_weights=head_weights,
            weight_scale=weight_scale,
            **layer.at(rows.tokens, self._rotation),
            **self._quantising,
        )
        weights, *scales = results
        numbers = {
            row: index_format.numbers(codes[row], scales[0][row])
            if scales
            else from_fp8(codes[row])
            for row in rows.tokens.checked
        }

        def error(row: int) -> float:
            expected = layer.turned(rows, rows.tokens, query, self._rotation, row)
            expected *= from_bfloat16(head_weights[row])[:, None] * weight_scale
            return reference.relative_error(numbers[row] * weights[row, :, None], expected)

        self.stages.check("index_query", index_format.rounding, numbers, error)
        return codes, dict(zip(outputs, results, strict=True)), numbers

    def _scores(self, rows: Rows) -> Array:
        codes, arguments, numbers = self._queries(rows)
        (scores,) = self.stages.run(
            "index_scores",
            codes,
            {"scores": (np.float32, (len(rows), self.layer.length // self.shape.ratio))},
            row_lens=rows.entries.lens,
            cache=self.pool.cache,
            index_format=self.pool.format.name,
            **arguments,
            **rows.table,
        )
        seen = self._seen(rows, scores)

        def error(row: int) -> float:
            keys = self.pool.read(rows.requests[row], np.arange(len(seen[row])))
            products, weights = np.maximum(keys @ numbers[row].T, 0), arguments["weights"][row]
            size = products @ np.abs(weights)
            return reference.relative_error(seen[row], products @ weights, size)

        self.stages.check("index_scores", reference.SCORES_LIMIT, seen, error)
        return scores
