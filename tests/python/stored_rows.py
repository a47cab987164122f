"""Random rows in the byte layouts that the peers document, and the numbers that they stand for."""

from dataclasses import dataclass

from torch_reference import torch

FP8 = torch.float8_e4m3fn
NAN = 0xFF  # In a code or a scale of one byte, and repeated in a wider float.
FP4_MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def random_bytes(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.uint8)


@dataclass(frozen=True)
class Layout:
    """A row is codes, scales and bf16 numbers. With `planes`, the scales end the page instead."""

    code: str
    coded_dims: int
    scale: str
    group: int
    plain_dims: int = 0
    planes: bool = False
    scale_padding: int = 0

    def random_rows(self, *shape):
        """The three parts of each row, as bytes. A KV row's numbers are about 0.1 in size."""
        groups = self.coded_dims // self.group
        if self.code == "fp4":
            codes = random_bytes(0, 256, *shape, self.coded_dims // 2)
        else:
            codes = random_bytes(0, 256, *shape, self.coded_dims).bitwise_and_(0xBF)  # Below 2.
        if self.scale == "f32":
            scales = (2.0 ** torch.randint(-4, -1, (*shape, groups))).view(torch.uint8)
        else:
            low, high = {"e8m0": (123, 126), "fp8": (8, 24)}[self.scale]
            scales = random_bytes(low, high, *shape, groups + self.scale_padding)
        plain = (torch.randn(*shape, self.plain_dims) / 10).bfloat16()
        return codes, scales, plain.view(torch.uint8) if self.plain_dims else codes[..., :0]

    def numbers(self, codes, scales, plain=None):
        if self.code == "fp4":
            values = torch.tensor(FP4_MAGNITUDES + [-x for x in FP4_MAGNITUDES])
            coded = values[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]
        else:
            coded = codes.view(FP8).float()
        if self.scale == "e8m0":
            factors = torch.exp2(scales[..., : self.coded_dims // self.group].float() - 127)
        else:
            factors = scales.view(FP8 if self.scale == "fp8" else torch.float32).float()
        coded = (coded.unflatten(-1, (-1, self.group)) * factors[..., None]).flatten(-2)
        return torch.cat([coded, plain.view(torch.bfloat16)], -1) if self.plain_dims else coded

    def cache(self, pages, page_size, slots, rows, page_alignment=1):
        """Bytes [pages, page_size, 1, width] that hold `rows` at `slots`, and NaN elsewhere."""
        codes, scales, plain = rows
        width = sum(part.shape[-1] for part in rows)
        stride = -(-page_size * width // page_alignment) * page_alignment
        memory = torch.full((pages, stride), NAN, dtype=torch.uint8)[:, : page_size * width]
        planes = [[codes, plain], [scales]] if self.planes else [[codes, scales, plain]]
        start = 0
        for plane in (torch.cat(parts, -1) for parts in planes):
            end = start + page_size * plane.shape[-1]
            place = memory[:, start:end].unflatten(1, (page_size, -1))
            place[slots // page_size, slots % page_size] = plane
            start = end
        return memory.view(pages, page_size, 1, width)


KV_LAYOUTS = {
    "V32": Layout("fp8", 512, "f32", 128, plain_dims=64),
    "V32_NO_ROPE": Layout("fp8", 512, "f32", 128),
    "V4": Layout("fp8", 448, "e8m0", 64, plain_dims=64, planes=True, scale_padding=1),
    "V41": Layout("fp8", 512, "e8m0", 32, planes=True),
    "V41_NEW": Layout("fp8", 512, "e8m0", 32),
    "V41_FP4": Layout("fp4", 512, "fp8", 16, planes=True),
    "V41_FP4_NEW": Layout("fp4", 512, "fp8", 16),
}


def index_layout(name, dim):
    """DeepGEMM's keys, whose scales always take four bytes."""
    if name == "fp8":
        return Layout("fp8", dim, "f32", dim, planes=True)
    return Layout(name[2:], dim, "e8m0", 32, planes=True, scale_padding=4 - dim // 32)
