"""What the adapters have in common."""

from torch import Tensor, int32


class UnservedError(NotImplementedError):
    """`drop_in` puts the function's name before the message, and the releases after it."""


def refuse(form: str = "", /, **options: object) -> None:
    """Raises for the first of `options` that is set. `form` says when, such as "with indices"."""
    for name, value in options.items():
        if value is not None:
            raise UnservedError(f"{name} is not served {form}".rstrip())


def require_shape(function: str, name: str, tensor: Tensor, *sizes: int | str) -> None:
    """Checks the rank, and each size that is given as a number."""
    if tensor.dim() != len(sizes) or any(
        isinstance(size, int) and size != actual
        for size, actual in zip(sizes, tensor.shape, strict=True)
    ):
        expected = ", ".join(map(str, sizes))
        raise ValueError(
            f"{function}: {name} must have shape [{expected}], got {list(tensor.shape)}"
        )


def per_row(values: Tensor, rows_each: int) -> Tensor:
    """Repeats each request's value for its rows."""
    return values if rows_each == 1 else values[:, None].expand(-1, rows_each).flatten()


def new_picks(scores: Tensor, k: int) -> Tensor:
    return scores.new_empty((len(scores), k), dtype=int32)
