"""Questions about a call that is not run. Each travels to the native module as its workspace."""

from collections.abc import Callable
from typing import Any


class Query:
    """Stands where a call's workspace would."""


WORKSPACE, KERNEL = Query(), Query()


def workspace_size(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[int, int]:
    """The (minimum, preferred) bytes of workspace for operation(*args, **kwargs), which is not run.

    Pass the outputs too, or they are allocated just to be measured.
    """
    sizes: tuple[int, int] = operation(*args, **{**kwargs, "workspace": WORKSPACE})
    return sizes


def kernel_name(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Names the kernel that operation(*args, **kwargs) would get with its preferred workspace.

    The name starts with "general" if the kernel is not tuned, and may differ between releases. The
    call is checked but not run. Pass the outputs too, or they are allocated just to be looked at.
    """
    name: str = operation(*args, **{**kwargs, "workspace": KERNEL})
    return name
