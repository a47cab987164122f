"""SGLang's plugin: with IXA_PLUGIN=1, sparse attention and its indexer run on indexattn."""

from .._serving import require_release, switched_on

SERIES = "1.0"


def register() -> None:
    """The entry point, which SGLang calls once in each of its processes."""
    try:
        if switched_on():
            require_release("sglang", SERIES)
            from .hooks import install

            install()
    except Exception as error:  # SGLang would log it, and serve without us.
        raise SystemExit(f"indexattn's plugin cannot start: {error}") from error
