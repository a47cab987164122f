"""The operators of DeepSeek Sparse Attention, on CPU and CUDA, for any DLPack tensor.

Arguments after the first are keywords. If any output is passed, only those passed are written. If
none is, the main output is allocated in the inputs' framework; `outputs=` names others.
"""

from ._prefill import PrefillPath as PrefillPath
from ._prefill import prefill_path as prefill_path
from ._protocols import Stream as Stream
from ._protocols import Tensor as Tensor
from ._queries import kernel_name as kernel_name
from ._queries import workspace_size as workspace_size
from ._runtime import FaultError as FaultError
from ._runtime import Info as Info
from ._runtime import __version__ as __version__
from ._runtime import check_faults as check_faults
from ._runtime import get_include as get_include
from ._runtime import info as info
from ._runtime import library_path as library_path
from ._runtime import set_max_tier as set_max_tier
from ._runtime import set_num_threads as set_num_threads
from .operators import *  # noqa: F403
from .operators import index_page_bytes as index_page_bytes
from .operators import kv_row_bytes as kv_row_bytes
