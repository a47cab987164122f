# The build generates capi.py from the C headers. Its other names are theirs.
import ctypes
from pathlib import Path
from typing import Any

def load(path: str | Path | None = None) -> ctypes.CDLL: ...
def __getattr__(name: str) -> Any: ...
