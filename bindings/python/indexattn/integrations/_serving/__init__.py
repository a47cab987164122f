"""What the plugins of vLLM and SGLang share. Only this module is imported while they are off."""

import os
from collections.abc import Collection, Mapping
from importlib.metadata import version

# DeepSeek-V3.2 and GLM-5, which share a layer.
DSA_ARCHITECTURES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")


class NotServedError(ValueError):
    """The engine was started with something that its plugin does not serve."""

    def __str__(self) -> str:
        return (
            f"indexattn does not serve {self.args[0]}."
            " Change that, or unset IXA_PLUGIN to use the engine's own kernels."
        )


def switched_on() -> bool:
    value = os.environ.get("IXA_PLUGIN", "")
    if value not in ("", "0", "1"):
        raise ValueError(f"IXA_PLUGIN must be 0 or 1, got {value!r}")
    return value == "1"


def require_release(package: str, series: str) -> None:
    """The plugins reach into an engine, so each serves one series of its releases."""
    installed = version(package)
    if not installed.startswith(f"{series}."):
        raise NotServedError(f"{package} {installed} (only {series}.x)")


def refuse(asked: Mapping[str, object]) -> None:
    """Raises NotServedError with the name of everything in `asked` whose value is true."""
    if names := [name for name, value in asked.items() if value]:
        raise NotServedError(", ".join(names))


def refuse_other_models(architecture: str, served: Collection[str]) -> None:
    if architecture not in served:
        raise NotServedError(f"{architecture} (only {', '.join(served)})")
