"""The caches' formats at the models' sizes, read back with NumPy alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from .numbers import Array, from_bfloat16, from_e8m0, from_fp4, from_fp8

# What rounding leaves of normal numbers, with room for a short row's luck. Three bits of fraction
# leave a relative error of about 0.027, and one bit about 0.11.
_ROUNDING = {8: 0.04, 4: 0.2}


def _from_float32(scales: Array) -> Array:
    return np.ascontiguousarray(scales).view(np.float32)


@dataclass(frozen=True, kw_only=True)
class Format:
    """A row is `coded` codes and `plain` bfloat16, with scales between them or in a plane."""

    name: str
    coded: int
    bits: int = 8
    plain: int = 0
    group: int
    scale_bytes: int
    from_scales: Callable[[Array], Array] = from_e8m0
    planes: bool = False

    @property
    def code_bytes(self) -> int:
        return self.coded * self.bits // 8

    @property
    def width(self) -> int:
        return self.code_bytes + self.scale_bytes + 2 * self.plain

    @property
    def rounding(self) -> float:
        return _ROUNDING[self.bits]

    def numbers(self, codes: Array, scales: Array) -> Array:
        factors = self.from_scales(scales).repeat(self.group, axis=-1)[..., : self.coded]
        return np.asarray((from_fp8 if self.bits == 8 else from_fp4)(codes) * factors)

    def read(self, pages: Array, slots: Array) -> Array:
        """The rows at `slots` of a cache [pages, P, width], in float64."""
        count, size, _ = pages.shape
        page, offset = np.divmod(slots, size)
        if self.planes:
            planes = np.split(pages.reshape(count, -1), [size * (self.width - self.scale_bytes)], 1)
            data, scales = (plane.reshape(count, size, -1)[page, offset] for plane in planes)
            codes, plain = np.split(data, [self.code_bytes], axis=1)
        else:
            ends = [self.code_bytes, self.code_bytes + self.scale_bytes]
            codes, scales, plain = np.split(pages[page, offset], ends, axis=1)
        bits = np.ascontiguousarray(plain).view(np.uint16)
        return np.hstack([self.numbers(codes, scales), from_bfloat16(bits)])


FP8_BLOCKS = Format(
    name="fp8_blocks", coded=512, plain=64, group=128, scale_bytes=16, from_scales=_from_float32
)
FP8_BLOCKS_NO_ROPE = replace(FP8_BLOCKS, plain=0)
FP8_PLANES = Format(name="fp8_planes", coded=448, plain=64, group=64, scale_bytes=8, planes=True)
MXFP8 = Format(name="mxfp8", coded=512, group=32, scale_bytes=16)
NVFP4 = Format(name="nvfp4", coded=512, bits=4, group=16, scale_bytes=32, from_scales=from_fp8)
INDEX_FP8 = Format(
    name="fp8", coded=128, group=128, scale_bytes=4, from_scales=_from_float32, planes=True
)
INDEX_MXFP4 = Format(name="mxfp4", coded=128, bits=4, group=32, scale_bytes=4, planes=True)
