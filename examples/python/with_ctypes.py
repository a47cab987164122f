"""Calls the C library through ctypes, on plain C arrays.

python with_ctypes.py [path of libindexattn.so]
"""

import ctypes
import sys
from ctypes import byref, c_float, c_int32, c_int64, c_void_p
from typing import Any

from indexattn import capi  # One generated file, which a program may copy instead.


def tensor(array: Any, dtype: Any, *shape: int) -> Any:
    """Describes a ctypes array, which must outlive the description."""
    cpu, sizes = capi.DLDevice(capi.kDLCPU, 0), (c_int64 * len(shape))(*shape)
    return ctypes.pointer(capi.DLTensor(ctypes.addressof(array), cpu, len(shape), dtype, sizes))


def main() -> None:
    library = capi.load(*sys.argv[1:])

    def check(status: int) -> None:
        if status != capi.IXA_OK:
            sys.exit(library.ixa_last_error().decode())

    context = c_void_p()
    check(library.ixa_context_create(None, byref(context)))

    # Select the best two of four tokens.
    scores, best = (c_float * 4)(0.5, 3, -1, 2), (c_int32 * 2)()
    topk = capi.ixa_topk_args(
        scores=tensor(scores, capi.IXA_FLOAT32, 1, 4),
        k=2,
        indices=tensor(best, capi.IXA_INT32, 1, 2),
    )
    check(library.ixa_topk(context, topk, None))

    # A query of zeros attends to them evenly.
    cache = (c_float * 8)(0, 0, 10, 1, 20, 2, 30, 3)
    query, out = (c_float * 2)(), (c_float * 2)()
    attention = capi.ixa_sparse_attention_args(
        query=tensor(query, capi.IXA_FLOAT32, 1, 1, 2),
        cache=tensor(cache, capi.IXA_FLOAT32, 4, 2),
        slots=topk.indices,
        scale=1,
        value_dim=2,
        out=tensor(out, capi.IXA_FLOAT32, 1, 1, 2),
    )
    check(library.ixa_sparse_attention(context, attention, None))
    library.ixa_context_destroy(context)

    print(f"selected {list(best)}, attention {list(out)}")
    if list(best) != [1, 3] or list(out) != [20, 2]:
        sys.exit("that should have been [1, 3] and [20, 2]")


if __name__ == "__main__":
    main()
