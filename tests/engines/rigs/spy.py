"""Notes in the run's folder how each process calls the library, and spoils a step on request."""

import functools
import os
from pathlib import Path

import indexattn

FOLDER = Path(os.environ["IXA_TEST_RUN"])
SPOIL = FOLDER / "spoil"


@functools.cache
def _note(what):
    with (FOLDER / f"calls-{os.getpid()}").open("a") as notes:
        print(what, file=notes)


def _watch(name):
    operator = getattr(indexattn, name)

    def call(first, **more):
        _note(name)
        for keyword in "batch_invariant", "draft_tokens":
            if more.get(keyword):
                _note(f"{name} {keyword}")
        if name == "sparse_attention":
            _note(f"cache rows of {more['cache'].shape[-1]}")
        if name == "batch_metadata" and SPOIL.exists():
            first = first + 1_000_000  # Lengths past every table.
        return operator(first, **more)

    setattr(indexattn, name, call)


for _name in indexattn.operators.__all__:
    _watch(_name)
