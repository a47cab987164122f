"""What a patched layer keeps between calls, inside transformers' own DynamicCache.

A CompactLayer takes the place of the cache's empty layer. transformers' layers hold index keys in a
way that changes from release to release, and this one needs only the methods that they all share.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from indexattn import PrefillPath

from .masks import Call
from .releases import refuse


@dataclass(frozen=True)
class Options:
    """patch's options. Two are equal if they lay out the cache alike."""

    fp8_index: bool
    fp8_cache: bool
    prefill: PrefillPath | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Stream:
    """rows [B, n, ...]: one for each of the last n columns, or with `entries`, for each entry."""

    rows: Tensor
    keep: int | None = None
    """How many of the last columns the next call needs, by default all."""
    entries: bool = False

    def trimmed(self) -> "Stream":
        if self.keep is None or self.rows.shape[1] <= self.keep:
            return self
        return replace(self, rows=self.rows[:, self.rows.shape[1] - self.keep :].clone())


class CompactLayer(DynamicLayer):
    """Named streams, which beams, cropping and offloading all treat alike."""

    supports_early_init = False

    def __init__(self, options: Options, record_past: bool) -> None:
        # The base's constructor only assigns what are properties here.
        self.options, self.record_past = options, record_past
        self.streams: dict[str, Stream] = {}
        self.length = 0

    def _rows(self, name: str) -> Tensor | None:
        return self.streams[name].rows if name in self.streams else None

    @property
    def is_initialized(self) -> bool:
        return bool(self.streams)

    @property
    def keys(self) -> Tensor | None:
        """[B, Hkv, n, width], as transformers lays them out."""
        keys = self._rows("keys")
        return None if keys is None else keys.transpose(1, 2)

    @property
    def values(self) -> Tensor | None:
        """Of no width, where a key holds its value."""
        keys, values = self.keys, self._rows("values")
        if values is not None:
            return values.transpose(1, 2)
        return None if keys is None else keys[..., :0]

    @property
    def indexer_keys(self) -> Tensor | None:
        return self._rows("index keys")

    def update(self, *_states: Any, memory: "Memory | None" = None, **_: Any) -> tuple[Any, Any]:
        if memory is None:
            raise ValueError(
                "this cache was filled by a patched model: an unpatched one needs its own"
            )
        self.streams, self.length = memory.streams, memory.call.columns
        if not self.record_past:
            self._trim()
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.length

    def activate_past_recording(self, **_: Any) -> None:
        """Keeps every column until the next crop, so that they can be taken back."""
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number counts the tokens to remove, and a positive one those to keep."""
        count = int(tokens_to_remove)
        length = min(count, self.length) if count > 0 else max(self.length + count, 0)
        streams = dict(self.streams)  # A rejected entry lies past every length, so it stays.
        for name, stream in self.streams.items():
            if not stream.entries:
                left = max(stream.rows.shape[1] - (self.length - length), 0)
                if left < min(stream.keep or 0, length):
                    raise RuntimeError(
                        f"crop: the earlier {name} are gone; call activate_past_recording() before "
                        "the tokens that may be removed"
                    )
                streams[name] = replace(stream, rows=stream.rows[:, :left])
        self.streams, self.length = streams if length else {}, length
        self._trim()

    def reset(self) -> None:
        self.streams, self.length = {}, 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._map(lambda rows: rows.index_select(0, beam_idx.to(rows.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map(lambda rows: rows.repeat_interleave(repeats, dim=0))

    def batch_select_indices(self, indices: Any) -> None:
        self._map(lambda rows: rows[torch.as_tensor(indices, device=rows.device)])

    def offload(self) -> None:
        """It waits for the copies, since beams and cropping then read them on the host."""
        self._map(
            lambda rows: torch.empty_like(rows, device="cpu", pin_memory=rows.is_cuda).copy_(rows)
        )

    def prefetch(self) -> None:
        """Memory fetches the rows itself, when a layer reads them."""

    def _map(self, change: Callable[[Tensor], Tensor]) -> None:
        self.streams = {name: replace(s, rows=change(s.rows)) for name, s in self.streams.items()}

    def _trim(self) -> None:
        self.streams = {name: stream.trimmed() for name, stream in self.streams.items()}


def past_length(cache: Any, layer_index: int, options: Options) -> int:
    """The columns that a layer has cached. It refuses a cache that a patched model cannot use."""
    if cache is None:
        return 0
    if not isinstance(cache, DynamicCache):
        refuse(f"a {type(cache).__name__}", "use a DynamicCache")
    layer = cache.layers[layer_index] if layer_index < len(cache.layers) else DynamicLayer()
    ours, kind = isinstance(layer, CompactLayer), type(layer)
    if not ours and not (
        kind.__module__ == DynamicLayer.__module__ and kind.__name__.startswith("Dynamic")
    ):
        refuse(
            f"a cache whose layer {layer_index} is a {kind.__name__}", "use a DynamicCache's own"
        )
    length: int = layer.get_seq_length()
    if length > 0 and not (ours and layer.options == options):
        raise ValueError("the cache was filled by an unpatched model, or under other fp8 options")
    if cache.get_query_offset(layer_index) != length:
        refuse(f"a {type(cache).__name__}, which moves the queries", "use a DynamicCache")
    return length


class Memory:
    """One call's view of a layer's streams. The cache changes only at `commit`."""

    def __init__(self, cache: Any, layer_index: int, call: Call, options: Options) -> None:
        self.cache, self.layer_index, self.call, self.options = cache, layer_index, call, options
        self.streams: dict[str, Stream] = {}

    def _held(self, name: str) -> Tensor | None:
        length = past_length(self.cache, self.layer_index, self.options)
        if length != self.call.past:
            raise ValueError(
                f"the cache holds {length} tokens in layer {self.layer_index}, and "
                f"{self.call.past} in an earlier one"
            )
        if length == 0:
            return None
        rows = self.cache.layers[self.layer_index].streams[name].rows
        return rows.to(self.call.device, non_blocking=True)

    def append(self, name: str, rows: Tensor, keep: int | None = None) -> Tensor:
        """Adds a row [B * S, ...] for each new token. Returns all that are held, as [B, n, ...]."""
        held, rows = self._held(name), rows.unflatten(0, (self.call.batch, self.call.new))
        rows = rows.contiguous() if held is None else torch.cat([held, rows], dim=1)
        self.streams[name] = Stream(rows, keep)
        return rows

    def put_entries(self, name: str, rows: Tensor, ids: Tensor, width: int) -> Tensor:
        """Stores rows [B * S, ...] as the entries `ids`. Returns all entries, as [B, width, ...].

        The last of a request's is spare: it takes the rows whose id is -1.
        """
        held, batch = self._held(name), self.call.batch
        entries = rows.new_zeros((batch, width, *rows.shape[1:]))
        if held is not None:
            entries[:, : held.shape[1]] = held[:, :width]
        requests = torch.arange(batch, device=rows.device)[:, None]
        entries[requests, ids.view(batch, -1)] = rows.unflatten(0, (batch, -1))
        self.streams[name] = Stream(entries, entries=True)
        return entries

    def commit(self) -> None:
        if self.cache is None or not self.streams:
            return
        layers, index = self.cache.layers, self.layer_index
        layers.extend(DynamicLayer() for _ in range(len(layers), index + 1))
        if self.call.past == 0:
            layers[index] = CompactLayer(self.options, getattr(layers[index], "record_past", False))
        # The cache's own update does the offloading, on the device of its first argument.
        rows = next(iter(self.streams.values())).rows
        self.cache.update(rows, rows, index, memory=self)
