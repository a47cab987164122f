"""Notes in the run's folder how each process calls the library, and steers a few of the calls."""

import functools
import os
from pathlib import Path

import torch

import indexattn

FOLDER = Path(os.environ["IXA_TEST_RUN"])
SPOIL = FOLDER / "spoil"

_KEYWORDS = ("batch_invariant", "draft_tokens", "extra_cache", "key_cache", "selected")


@functools.cache
def _note(what):
    with (FOLDER / f"calls-{os.getpid()}").open("a") as notes:
        print(what, file=notes)


def _watch(name):
    operator = getattr(indexattn, name)

    def call(first, **more):
        _note(name)
        for keyword in _KEYWORDS:
            if more.get(keyword) is not None and more[keyword] is not False:
                _note(f"{name} {keyword}")
        if first.is_cuda and torch.cuda.is_current_stream_capturing():
            _note(f"{name} in a graph")
        if name == "sparse_attention":
            _note(f"cache rows of {more['cache'].shape[-1]}")
            if more["cache"].ndim == 2:
                _note(f"{name} over loaded rows")
        if name == "batch_metadata" and SPOIL.exists():
            first = first + 1_000_000  # Lengths past every table.
        return operator(first, **more)

    setattr(indexattn, name, call)


def _any_path(*, chunk, context, can_project, **sizes):
    """Every path gives one result, and at a test's sizes the rule would take few of them."""
    _prefill_path(chunk=chunk, context=context, can_project=can_project, **sizes)
    if chunk == context or context // 64 % 2:
        return "dense" if can_project else "direct"
    return "widened"


for _name in indexattn.operators.__all__:
    _watch(_name)
_prefill_path, indexattn.prefill_path = indexattn.prefill_path, _any_path
