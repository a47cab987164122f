"""mypy checks this, and nothing runs it. It reports an `ignore` that hides no error."""

import numpy as np

import indexattn


def accepted(scores: indexattn.Tensor, stream: indexattn.Stream) -> None:
    indexattn.topk(scores, k=1, stream=stream)
    indexattn.topk(np.ones((1, 2), np.float32), k=1, row_lens=np.array([1]), stream=0).tolist()
    indexattn.gather_rows(np.array([0]), sources=[scores, np.ones(1)])


def refused(scores: indexattn.Tensor) -> None:
    indexattn.topk([[1.0]], k=1)  # type: ignore[arg-type]
    indexattn.topk(scores, k=1, row_lens=1)  # type: ignore[arg-type]
    indexattn.topk(scores, k=1, stream="default")  # type: ignore[arg-type]
    indexattn.check_faults([0, 0])  # type: ignore[arg-type]
