// Decoder::kAny: rows of any format, size and alignment, decoded straight from global memory.
#pragma once

#include "impl/ops/sparse_attention/cuda/keys.cuh"

namespace ixa::cuda::sparse_attention {

// Words at any alignment, through the aligned words that hold their bytes. It reads no byte after
// them.
template <int kWords>
struct LooseWords {
  uint32_t held[kWords] = {};
  uint32_t rest = 0;  // The bytes after the last aligned word.
  int words = 0;
  int shift = 0;

  // The first `count`. `misalignment` has every low bit that the address or the size in bytes has,
  // and should be the same in all lanes. Wider loads make fewer requests of L1.
  __device__ __forceinline__ void read(const std::byte* at, int count, unsigned misalignment) {
    words = count;
    if (kWords % 4 == 0 && misalignment % 16 == 0) return read_as<uint4>(at, count);
    if (kWords % 2 == 0 && misalignment % 8 == 0) return read_as<uint2>(at, count);
    shift = reinterpret_cast<uintptr_t>(at) % 4 * 8;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if (i < count) held[i] = load<uint32_t>(at - shift / 8 + 4 * i);
    }
    if (shift >= 16) rest = load<uint16_t>(at - shift / 8 + 4 * count);
    if (shift % 16 != 0) [[unlikely]] {
      rest |= uint32_t{load<uint8_t>(at + 4 * count - 1)} << (shift - 8);
    }
  }
  __device__ __forceinline__ uint32_t operator[](int i) const {
    return __funnelshift_r(held[i], i + 1 < min(words, kWords) ? held[i + 1] : rest, shift);
  }

 private:
  template <typename Vector>
  __device__ __forceinline__ void read_as(const std::byte* at, int count) {
    constexpr int kEach = sizeof(Vector) / 4;
#pragma unroll
    for (int i = 0; i + kEach <= kWords; i += kEach) {
      if (i >= count) continue;
      const auto words = load<Vector>(at + 4 * i);
      memcpy(held + i, &words, sizeof words);
    }
  }
};

// Codes [0, end) of a row, for a multiple of 16. In each trip to memory a lane takes 16 of them
// from each half of 128, so that neighbouring lanes write to different banks.
template <DType kType, Widening kWidening, Code kCode, Scale kScale, typename Keep>
__device__ __forceinline__ void decode_codes(StoredRow row, unsigned misalignment, int group,
                                             int end, int lane, int lanes, Keep keep) {
  constexpr int kWords = bits_of(kCode) / 2;
  const int shift = 31 - __clz(group);  // It is a power of two, and from 128 for scales of fp32.
#pragma unroll 1
  for (unsigned first = lane / 4 * 128 + lane % 4 * 16; first < end; first += 32 * lanes) {
    // A lane with no second half does its first twice, which spares branches.
    const unsigned dims[2] = {first, first + 64 < end ? first + 64 : first};
    LooseWords<kWords> codes[2];
    LooseWords<1> wide_scale;
    uint32_t scale_bytes[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      codes[i].read(row.data + dims[i] * bits_of(kCode) / 8, kWords, misalignment);
      if constexpr (size_of(kScale) == 1)
        scale_bytes[i] = load<uint8_t>(row.scales + (dims[i] >> shift));
    }
    if constexpr (kScale == Scale::kF32) wide_scale.read(row.scales + 4 * (first >> shift), 1, 1);
    // Widening waits for its load, so it comes after all of them.
    asm volatile("" : "+r"(scale_bytes[0]), "+r"(scale_bytes[1])::"memory");
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float scale = kScale == Scale::kFp8   ? from_fp8<kWidening>(scale_bytes[i])
                          : kScale == Scale::kF32 ? __uint_as_float(wide_scale[0])
                                                  : scale_from_bits(kScale, scale_bytes[i]);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        uint2 octet;
        if constexpr (kCode == Code::kFp4) {
          octet = fp4_as_fp8(codes[i][j]);
        } else {
          octet = {codes[i][2 * j], codes[i][2 * j + 1]};
        }
        keep(dims[i] + 8 * j, decode_fp8<kType, kWidening>(octet, scale));
      }
    }
  }
}

// From `end` on they are zeros. Floats are of kType, and number i of them lies at origin + 2 i.
template <DType kType, typename Keep>
__device__ __forceinline__ void decode_16_numbers(const Format& format, StoredRow row, int origin,
                                                  unsigned misalignment, int dim, int end,
                                                  Keep keep) {
  const bool plain = dim >= format.coded_dims;
  const int count = min(end - dim, 16);
  if (count % 2 == 0 && (plain || !format.quantised())) {
    LooseWords<8> x;
    x.read(row.data + origin + 2 * dim, count / 2, misalignment | origin | 2 * end);
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) pairs[j] = 2 * (i + j) < count ? x[i + j] : 0;
      const uint4 octet = {pairs[0], pairs[1], pairs[2], pairs[3]};
      keep(dim + 2 * i, plain ? decode_bf16<kType>(octet) : octet);
    }
    return;
  }
#pragma unroll 1
  for (int first = dim; first < dim + 16; first += 8) {
    uint4 octet = {};
#pragma unroll 1
    for (int i = first; i < first + 8 && first < end; ++i) {
      const uint32_t last = pack_pair<kType>(i < end ? decode(format, row, i) : 0, 0);
      octet = {__funnelshift_r(octet.x, octet.y, 16), __funnelshift_r(octet.y, octet.z, 16),
               __funnelshift_r(octet.z, octet.w, 16), __funnelshift_r(octet.w, last, 16)};
    }
    keep(first, octet);
  }
}

// `lanes` lanes share the row, of which this is number `lane`.
__device__ __forceinline__ void prefetch_key(const TiledAttention& task, int pool, int slot,
                                             int lane, int lanes) {
  constexpr int kStep = kLineBytes / 2;  // Memory may deliver only the half that is asked for.
  if (slot < 0) return;
  const TiledPool& from = task.pools[pool];
  const std::byte* data = from.row(slot);
  const int bytes = from.data_bytes;
  if (from.plane_bytes > 0 && lane == lanes - 1) {
    prefetch_line(data + from.to_scales(from.in_page(slot)));
  }
#pragma unroll 1
  for (int offset = kStep * lane; offset < bytes + kStep - 1; offset += kStep * lanes) {
    prefetch_line(data + min(offset, bytes - 1));
  }
}

// Likewise, for a multiple of four lanes. Calls keep(dim, octet) for the lane's share of a row of a
// tile, with zeros up to at least `tile_dims`.
template <DType kType, Widening kWidening, typename Keep>
__device__ __forceinline__ void decode_key(const TiledAttention& task, int pool, int slot, int lane,
                                           int lanes, int tile_dims, Keep keep) {
  const Format& format = task.p.pools[pool].cache.format;
  const TiledPool& from = task.pools[pool];
  const std::byte* data = from.row(max(slot, 0));
  const StoredRow row = {data, data + from.to_scales(from.in_page(max(slot, 0)))};
  const unsigned misalignment = static_cast<unsigned>(reinterpret_cast<uintptr_t>(from.data)) |
                                from.row_stride | from.page_gap;
  const int dims = slot >= 0 ? format.dims() : 0;
  int coded = min(dims, format.coded_dims) & ~15;
  const auto decode_as = [&]<Code kCode, Scale kScale>() {
    decode_codes<kType, kWidening, kCode, kScale>(row, misalignment, format.group, coded, lane,
                                                  lanes, keep);
  };
  const bool fp8 = format.code == Code::kFp8;
  if (fp8 && format.scale == Scale::kF32) {
    decode_as.template operator()<Code::kFp8, Scale::kF32>();
  } else if (fp8 && format.scale == Scale::kE8m0) {
    decode_as.template operator()<Code::kFp8, Scale::kE8m0>();
  } else if (fp8 && format.scale == Scale::kNone) {
    decode_as.template operator()<Code::kFp8, Scale::kNone>();
  } else if (format.code == Code::kFp4 && format.scale == Scale::kFp8) {
    decode_as.template operator()<Code::kFp4, Scale::kFp8>();
  } else {
    coded = 0;
  }
  const int origin = from.data_bytes - 2 * format.dims();
#pragma unroll 1
  for (int dim = coded + 16 * lane; dim < dims; dim += 16 * lanes) {
    decode_16_numbers<kType>(format, row, origin, misalignment, dim, dims, keep);
  }
#pragma unroll
  for (int first = 0; first < kTileDims; first += 16 * lanes) {
    if (first >= tile_dims) break;
    const int dim = first + 16 * lane;
    if (dim < dims || dim >= kTileDims) continue;
    keep(dim, uint4{});
    keep(dim + 8, uint4{});
  }
}

}  // namespace ixa::cuda::sparse_attention
