"""Allocates the outputs that a caller leaves out, from the shapes that the C headers state.

torch.compile traces this module for indexattn.torch, so it keeps to plain Python.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from . import _frameworks
from ._frameworks import Tensor
from ._queries import Query

Arguments: TypeAlias = dict[str, Any]
Layouts: TypeAlias = dict[str, tuple[tuple[str, ...], str, bool]]
"""Each tensor's named sizes, its dtype or the input that has it, and whether it is written."""

_NAMED_DTYPES = {"int32": "int32", "float32": "float32", "fp8": "float8_e4m3fn", "uint8": "uint8"}
_MX_GROUP = 32
_SIZE_KEYWORDS = ("rows", "width")
_SCALE_BYTES = 4
_MX_GROUP_BYTES = {"mxfp8": 32, "mxfp4": 16}  # The codes that share one byte of scale.
# The library's limits, checked here too so that a call past one allocates nothing.
_MAX_ROWS, _MAX_CONTEXT, _MAX_HEAD_DIM = 2**31 - 1, 2**30, 1024
_LIMITS = {"k": _MAX_CONTEXT, "width": _MAX_CONTEXT, "value_dim": _MAX_HEAD_DIM}


def _shape_of(label: str, tensor: Tensor) -> tuple[int, ...]:
    _frameworks.require_tensor(label, tensor)
    if not hasattr(tensor, "shape"):
        raise TypeError(f"{label} has no shape, so the outputs must be passed")
    return tuple(tensor.shape)


def _is_integer(value: Any) -> bool:
    """Without converting it, which would fix the value of one of torch's symbolic sizes."""
    if isinstance(value, int):
        return not isinstance(value, bool)
    if hasattr(value, "dtype"):  # Every array has __index__.
        return len(value.shape) == 0 and "int" in str(value.dtype)
    return hasattr(value, "__index__")


class _Sizes:
    """A call's named sizes, looked up in its scalars and its inputs' shapes."""

    def __init__(self, operation: str, layouts: Layouts, arguments: Arguments) -> None:
        self.operation = operation
        self.layouts = layouts
        self.arguments = arguments

    def scalar(self, name: str) -> int:
        value = self.arguments[name]
        if not _is_integer(value):
            raise TypeError(f"{self.operation}: {name} must be an integer, got {type(value)}")
        if value < 0:
            raise ValueError(f"{self.operation}: {name} must be at least 0, got {value}")
        return self.within(name, value, _LIMITS.get(name, _MAX_ROWS))

    def within(self, name: str, size: int, limit: int) -> int:
        if size > limit:
            raise ValueError(f"{self.operation}: {name} = {size} is past the limit of {limit}")
        return size

    def optional_scalar(self, name: str) -> int:
        return self.scalar(name) if self.given(name) else 0

    def shape(self, name: str) -> tuple[int, ...]:
        return _shape_of(f"{self.operation}: {name}", self.arguments[name])

    def given(self, name: str) -> bool:
        return self.arguments.get(name) is not None

    def of(self, size: str) -> int:
        if size in self.arguments:
            return self.scalar(size)
        if size.endswith(" + 1"):
            return self.of(size[: -len(" + 1")]) + 1
        if size in _DERIVED_SIZES.get(self.operation, {}):
            return _DERIVED_SIZES[self.operation][size](self)
        holders = [
            name
            for name, (sizes, _, written) in self.layouts.items()
            if size in sizes and not written
        ]
        for name in holders:
            if self.given(name):
                sizes, shape = self.layouts[name][0], self.shape(name)
                if len(shape) != len(sizes):
                    expected = f"[{', '.join(sizes)}], got {list(shape)}"
                    raise ValueError(f"{self.operation}: {name} must have shape {expected}")
                return shape[sizes.index(size)]
        raise ValueError(f"{self.operation}: the outputs need {' or '.join(holders)}")


def _metadata_rows(sizes: _Sizes) -> int:
    if sizes.given("rows"):
        return sizes.scalar("rows")
    for lengths in ("extend_lens", "cu_extend_lens"):
        if sizes.given(lengths):
            raise ValueError(f"batch_metadata: with {lengths}, allocating outputs needs rows=")
    rows = sizes.of("B") * max(sizes.optional_scalar("draft_tokens"), 1)
    return sizes.within("B * draft_tokens", rows, _MAX_ROWS)


def _table_width(sizes: _Sizes) -> int:
    return sizes.scalar("width") if sizes.given("width") else sizes.of("C")


def _score_width(sizes: _Sizes) -> int:
    if sizes.given("width"):
        return sizes.scalar("width")
    if sizes.given("keys"):
        return sizes.of("N")
    if not sizes.given("cache"):
        raise ValueError("index_scores: keys: expected one of cache and keys")
    shape, codes = sizes.shape("cache"), sizes.of("D")
    if len(shape) != 2:
        return sizes.of("Wp") * (shape[1] if len(shape) > 2 else 0)
    group_bytes = _MX_GROUP_BYTES.get(sizes.arguments["index_format"])
    key_bytes = codes + (codes // group_bytes if group_bytes else _SCALE_BYTES)
    return sizes.of("Wp") * (shape[1] // max(key_bytes, 1))


def _block_count(sizes: _Sizes) -> int:
    if not sizes.given("width"):
        raise ValueError(f"{sizes.operation}: allocating blocks needs width=, their number")
    return sizes.scalar("width")


def _list_width(sizes: _Sizes) -> int:
    if sizes.given("width"):
        return sizes.scalar("width")
    for passed in ("indices", "slots"):
        if sizes.given(passed) and len(sizes.shape(passed)) == 2:
            return sizes.shape(passed)[1]
    if not sizes.given("blocks"):
        return sizes.within("window", sizes.optional_scalar("window"), _MAX_CONTEXT)
    block_size = sizes.optional_scalar("block_size")
    tail = max(block_size - 1, 0) if sizes.arguments["tail"] else 0
    return sizes.within("c * block_size", sizes.of("c") * block_size + tail, _MAX_CONTEXT)


# The sizes that no input has.
_DERIVED_SIZES: dict[str, dict[str, Callable[[_Sizes], int]]] = {
    "batch_metadata": {
        "R": _metadata_rows,
        "B or R": lambda sizes: sizes.of("R" if sizes.arguments["tables_per_row"] else "B"),
        "n": lambda sizes: sizes.optional_scalar("draft_tokens"),
        "W": _table_width,
        "Wp": lambda sizes: -(-_table_width(sizes) // max(sizes.optional_scalar("page_size"), 1)),
    },
    "expand_indices": {"k": _list_width},
    "index_query": {"D / 32": lambda sizes: sizes.of("D") // _MX_GROUP},
    "index_scores": {"W": _score_width},
    "topk": {"c": _block_count},
    "index_select": {"c": _block_count},
}


def _particular_layout(sizes: _Sizes, name: str) -> tuple[Sequence[int], Any] | None:
    """The shape and dtype of an output for which the header allows several."""
    arguments = sizes.arguments
    if sizes.operation == "norm_rope":
        return sizes.shape("input"), arguments["input"].dtype
    if sizes.operation == "compress":
        dim = sizes.of("width") // (2 if arguments["overlap"] else 1)
        return (sizes.of("T"), dim), arguments["value"].dtype
    if sizes.operation == "kv_load":
        raise TypeError(f"kv_load: {name} must be passed, since it gives the width and the dtype")
    if name == "codes" and arguments["index_format"] == "mxfp4":
        return (sizes.of("R"), sizes.of("Hi"), sizes.of("D") // 2), "uint8"
    return None


def _main_outputs(sizes: _Sizes, written: list[str]) -> str | tuple[str, ...]:
    if sizes.operation == "batch_metadata":
        return "row_lens"
    if sizes.operation == "index_query":
        is_mx = sizes.arguments["index_format"] in ("mxfp8", "mxfp4")
        return ("codes", "weights", "query_scales") if is_mx else ("codes", "weights")
    if "slots" in written and (sizes.given("page_table") or sizes.given("offsets")):
        return "slots"
    return written[0]


def _new_tensor(sizes: _Sizes, name: str, like: Tensor, shape: Sequence[int], dtype: Any) -> Tensor:
    framework = _frameworks.framework_of(like)
    stream = sizes.arguments.get("stream")
    if stream is None:
        tensor = framework.empty(like, tuple(shape), dtype)
    else:
        with framework.on_stream(like, _frameworks.stream_handle(sizes.operation, stream)):
            tensor = framework.empty(like, tuple(shape), dtype)
    if tensor is None:
        raise TypeError(f"{sizes.operation}: {name} must be passed with inputs of {type(like)}")
    return tensor


def _new_output(sizes: _Sizes, name: str) -> Tensor:
    first_input = next(iter(sizes.layouts))
    like = sizes.arguments[first_input]
    _frameworks.require_tensor(f"{sizes.operation}: {first_input}", like)
    particular = _particular_layout(sizes, name)
    if particular is not None:
        return _new_tensor(sizes, name, like, particular[0], particular[1])
    named_sizes, dtype, _ = sizes.layouts[name]
    if dtype not in _NAMED_DTYPES and dtype not in sizes.layouts:
        raise TypeError(f"{sizes.operation}: {name} is updated in place, so it must be passed")
    shape = [sizes.of(size) for size in named_sizes]
    chosen = _NAMED_DTYPES[dtype] if dtype in _NAMED_DTYPES else sizes.arguments[dtype].dtype
    return _new_tensor(sizes, name, like, shape, chosen)


def _new_gathered(sizes: _Sizes) -> list[Tensor]:
    indices, sources = sizes.arguments["indices"], sizes.arguments["sources"]
    if not isinstance(sources, (list, tuple)):
        raise TypeError(f"gather_rows: sources must be a list or tuple, got {type(sources)}")
    outputs = []
    for source in sources:
        shape = [sizes.of("M"), *_shape_of("gather_rows: sources", source)[1:]]
        is_pinned = _frameworks.on_gpu(indices) and not _frameworks.on_gpu(source)
        like = indices if is_pinned else source
        outputs.append(_new_tensor(sizes, "outputs", like, shape, source.dtype))
    return outputs


def add_outputs(operation: str, layouts: Layouts, arguments: Arguments) -> Any:
    """Puts the outputs that are asked for into `arguments`, and returns the call's result.

    The keywords that serve only for allocation are taken out.
    """
    sizes = _Sizes(operation, layouts, arguments)
    if operation == "gather_rows":
        if not sizes.given("outputs"):
            arguments["outputs"] = _new_gathered(sizes)
        return arguments["outputs"]

    written = [
        name for name, layout in layouts.items() if layout[2] and not name.endswith("_state")
    ]
    passed = [name for name in written if sizes.given(name)]
    asked = arguments.pop("outputs")
    if asked is None and not passed:
        asked = _main_outputs(sizes, written)
    elif asked is None:
        asked = passed[0] if len(passed) == 1 else passed
    names = [asked] if isinstance(asked, str) else asked
    if not isinstance(names, (list, tuple)) or not names or any(n not in written for n in names):
        raise ValueError(f"{operation}: outputs must name some of {written}, got {asked!r}")

    new = [name for name in names if name not in passed]
    for keyword in _SIZE_KEYWORDS:
        if sizes.given(keyword) and not new:
            raise ValueError(f"{operation}: {keyword} sizes allocated outputs, and there are none")
    for name in new:
        arguments[name] = _new_output(sizes, name)
    for keyword in _SIZE_KEYWORDS:
        arguments.pop(keyword, None)
    # A new tensor has no contents worth leaving untouched.
    if operation == "index_scores" and new:
        arguments["fill"] = True
    if operation == "batch_metadata" and "token_table" not in passed and "page_table" not in passed:
        arguments["trim_tables"] = False
    return arguments[asked] if isinstance(asked, str) else tuple([arguments[n] for n in names])


def without_states(returned: Any, workspace: Any) -> Any:
    """The one output among the tensors that a call wrote, or the answer to a query."""
    return returned if isinstance(workspace, Query) else returned[0]


def call_with_new_outputs(
    function: Callable[..., Any], layouts: Layouts, arguments: Arguments
) -> Any:
    arguments = dict(arguments)
    result = add_outputs(function.__name__, layouts, arguments)
    returned = function(**arguments)
    return returned if isinstance(arguments["workspace"], Query) else result
