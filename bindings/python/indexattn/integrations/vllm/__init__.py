"""vLLM's plugin: with IXA_PLUGIN=1, sparse attention and its indexer run on indexattn."""

from .._serving import require_release, switched_on

SERIES = "0.36"


def register() -> None:
    """The entry point, which vLLM calls once in each of its processes."""
    if switched_on():
        require_release("vllm", SERIES)
        from .hooks import install

        install()
