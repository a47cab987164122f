"""index_scores over mx formats and float caches, from Python."""

import numpy as np
import pytest

import indexattn

PAGE_SIZE = 2
# A byte of codes that are all 1, and the bytes of 32 codes.
ONES = {"mxfp8": (0x38, 32), "mxfp4": (0x22, 16)}


def paged_rows(put):
    return {
        "weights": put(np.float32([[1]])),
        "row_lens": put(np.int32([3])),
        "page_table": put(np.int32([[0, 0]])),
    }


@pytest.mark.parametrize("index_format", ONES)
def test_allocated_scores_cover_the_pages_of_an_mx_cache(put, index_format):
    one, width = ONES[index_format]
    page = [one] * (PAGE_SIZE * width) + [127, 129]
    scores = indexattn.index_scores(
        put(np.full((1, 1, width), one, np.uint8)),
        query_scales=put(np.uint8([[[126]]])),
        cache=put(np.uint8([page])),
        index_format=index_format,
        **paged_rows(put),
    )
    assert scores.tolist() == [[16, 64, 16, -np.inf]]


def test_allocated_scores_cover_the_pages_of_a_float_cache(put):
    query, cache = put(np.float32([[[1, 2]]])), put(np.float32([[[1, 1], [-1, -2]]]))
    scores = indexattn.index_scores(query, cache=cache, no_relu=True, **paged_rows(put))
    assert scores.tolist() == [[3, -5, 3, -np.inf]]
