// The decoders, which turn one slab of a warp's 16 or 32 rows into the tensor cores' first operand.
//
// A decoder has kCode, the stored code, and kOperand, the code that is multiplied. Its load() takes
// the slab's panels, the scales of the lane's own row, and whether the GPU converts fp8. Queries
// pass through the same decoder, so it may put the dims in any order.
#pragma once

#include "impl/cuda/ptx/mma.cuh"
#include "impl/cuda/tiles/fp8.cuh"
#include "impl/ops/index_scores/cuda/panels.cuh"

namespace ixa::cuda::index_scores {

// kSets sets of 16 rows, in steps of 32 bytes along the dims, each laid out as in mma.cuh.
template <Code kOperand, int kSets = 2>
struct Fragments {
  static constexpr int kSteps = slab_bytes(kOperand) / 32;

  uint32_t words[kSets][kSteps][4];

  // Word i of the lane's share of row lane / 4 + 8 * nth. It goes at byte 16 i + 4 (lane % 4).
  __device__ __forceinline__ uint32_t& word(int nth, int i) {
    return words[nth / 2][i / 2][i % 2 * 2 + nth % 2];
  }
};

// What the products of the lane's own row are yet to be multiplied by.
struct RowFactor {
  float value = 1;
  bool is_lost = false;  // The operand could not hold the row, and `value` is NaN.
};

// Calls take(i, word) with the words of dims 32 (lane % 4) onward, which are one mx group, of row
// lane / 4 + 8 * nth.
template <Code kCode, typename Take>
__device__ __forceinline__ void for_each_group_word(Panels slab, int nth, Take take) {
  constexpr int kChunks = slab_bytes(kCode) / 4 / 16;
  constexpr int kLineChunks = line_bytes(kCode) / 16;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const int chunk = lane_id() % 4 * kChunks + i;
    const uint4 x = load16_shared(
        slab.address + chunk / kLineChunks * slab.stride + 8 * nth * line_bytes(kCode) +
        panel_offset<line_bytes(kCode)>(lane_id() / 4, chunk % kLineChunks));
    take(4 * i, x.x);
    take(4 * i + 1, x.y);
    take(4 * i + 2, x.z);
    take(4 * i + 3, x.w);
  }
}

// Codes that the tensor cores take as they are, with the dims in their own order.
template <Code kStored>
struct Plain {
  static constexpr Code kCode = kStored;
  static constexpr Code kOperand = kStored;

  template <int kSets>
  static __device__ __forceinline__ RowFactor load(Fragments<kOperand, kSets>& to, Panels slab,
                                                   uint32_t, bool) {
    const uint32_t first = slab.address + swizzled(lane_id() % 16, lane_id() / 16);
#pragma unroll
    for (int step = 0; step < to.kSteps; ++step) {
      const uint32_t row = (first ^ step % 4 * 32) + step / 4 * slab.stride;
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        load_matrices(to.words[set][step], row + set * 16 * kPanelLine);
      }
    }
    return {};
  }
};

// Floats in the order of dims that the widening decoders give fp8.
template <Code kStored>
struct Reordered {
  static constexpr Code kCode = kStored;
  static constexpr Code kOperand = kStored;

  template <int kSets>
  static __device__ __forceinline__ RowFactor load(Fragments<kOperand, kSets>& to, Panels slab,
                                                   uint32_t, bool) {
#pragma unroll
    for (int nth = 0; nth < 2 * kSets; ++nth) {
      for_each_group_word<kCode>(slab, nth, [&](int i, uint32_t x) { to.word(nth, i) = x; });
    }
    return {};
  }
};

// A NaN in fp16 and in bf16.
inline constexpr uint32_t kNanHalf = 0x7fff;

struct Fp8AsF16 {
  static constexpr Code kCode = Code::kFp8;
  static constexpr Code kOperand = Code::kF16;

  template <int kSets>
  static __device__ __forceinline__ RowFactor load(Fragments<kOperand, kSets>& to, Panels slab,
                                                   uint32_t,
                                                   [[maybe_unused]] bool has_fp8_conversion) {
#if __CUDA_ARCH__ >= 890
    if (has_fp8_conversion) return widen<Widening::kHardware>(to, slab);
#endif
    return widen<Widening::kSoftware>(to, slab);
  }

 private:
  template <Widening kWidening, int kSets>
  static __device__ __forceinline__ RowFactor widen(Fragments<kOperand, kSets>& to, Panels slab) {
#pragma unroll
    for (int nth = 0; nth < 2 * kSets; ++nth) {
      NanWatch watch;
      for_each_group_word<kCode>(slab, nth, [&](int i, uint32_t codes) {
        const uint2 pairs = widen_adjacent<kWidening>(codes);
        to.word(nth, 2 * i) = pairs.x;
        to.word(nth, 2 * i + 1) = pairs.y;
        watch.see(codes);
      });
      if (kWidening == Widening::kSoftware && watch.any()) to.word(nth, 0) = kNanHalf;
    }
    return {widening_factor(kWidening)};
  }
};

// fp8 or fp4 codes times their e8m0 scales, which bf16 holds exactly. A code's bits go to the foot
// of a bf16's exponent and the head of its mantissa, and one product makes up for the bias.
template <Code kStored>
struct MxAsBF16 {
  static constexpr Code kCode = kStored;
  static constexpr Code kOperand = Code::kBF16;

  template <int kSets>
  static __device__ __forceinline__ RowFactor load(Fragments<kOperand, kSets>& to, Panels slab,
                                                   uint32_t own_scales, bool) {
    const __nv_bfloat162 bias = __float2bfloat162_rn(kCode == Code::kFp8 ? 0x1p120F : 0x1p126F);
#pragma unroll
    for (int nth = 0; nth < 2 * kSets; ++nth) {
      const uint32_t byte = __shfl_sync(kAllLanes, own_scales, nth, 4) >> lane_id() % 4 * 8;
      const uint32_t wide = bits_as<uint32_t>(from_e8m0(byte & 0xff));
      const auto scale = bits_as<__nv_bfloat162>(__byte_perm(wide, 0, 0x3232));
      const auto put = [&](int i, uint32_t tiny) {
        to.word(nth, i) =
            bits_as<uint32_t>(__hmul2(__hmul2(bits_as<__nv_bfloat162>(tiny), bias), scale));
      };
      NanWatch watch;
      for_each_group_word<kCode>(slab, nth, [&](int i, uint32_t codes) {
        if constexpr (kCode == Code::kFp8) {
          put(2 * i, spread_codes<0, 1>(codes) << 4 & 0x87f087f0);
          put(2 * i + 1, spread_codes<2, 3>(codes) << 4 & 0x87f087f0);
          watch.see(codes);
        } else {
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            put(4 * i + j, (codes >> 4 * j & 0x000f000f) * 0x1040 & 0x81c081c0);
          }
        }
      });
      if (watch.any()) to.word(nth, 0) = kNanHalf;
    }
    return {};
  }
};

// mxfp4 rows of one slab as e5m2, which the fp8 tensor cores multiply at twice bf16's rate. Its
// normal numbers hold an fp4 code at any of 27 powers of two. A row's highest scale takes the last
// of those, and becomes the row's factor. A row with a group further down is lost.
struct Mxfp4AsE5m2 {
  static constexpr Code kCode = Code::kFp4;
  static constexpr Code kOperand = Code::kFp8;

  template <int kSets>
  static __device__ __forceinline__ RowFactor load(Fragments<kOperand, kSets>& to, Panels slab,
                                                   uint32_t own_scales, bool) {
    return decode<false>(to, slab, own_scales);
  }

 protected:
  // With kHalf, two lanes share each of the first two groups, and the later steps are zeros.
  template <bool kHalf, int kSets>
  static __device__ __forceinline__ RowFactor decode(Fragments<kOperand, kSets>& to, Panels slab,
                                                     uint32_t own_scales) {
    if constexpr (kHalf) to = {};
    uint32_t own_raises = 0;
    const RowFactor factor =
        fit(own_scales, slab, row_of_lane(lane_id()) % (16 * kSets), own_raises);
    const uint32_t own_byte = 0x1111 * (lane_id() % 4 / (kHalf ? 2 : 1));
#pragma unroll
    for (int nth = 0; nth < 2 * kSets; ++nth) {
      const uint32_t raises = __shfl_sync(kAllLanes, own_raises, nth, 4);
      const uint32_t raise = permute(raises, 0, own_byte);
      // The magnitudes of codes 0 to 3 and 4 to 7, from 2^-14 for 0.5.
      const uint32_t low = 0x0a080400 + (raise << 8);
      const uint32_t high = 0x12100e0c + raise;
      const auto take = [&](int i, uint32_t codes) {
        const uint32_t magnitudes = codes & 0x77777777;
        const uint32_t even = codes << 4;
        to.word(nth, 2 * i) =
            permute(low, high, magnitudes) | (permute(even, codes, 0x5140) & 0x80808080);
        to.word(nth, 2 * i + 1) =
            permute(low, high, magnitudes >> 16) | (permute(even, codes, 0x7362) & 0x80808080);
      };
      if constexpr (kHalf) {
        const uint2 codes = load8_shared(
            slab.address + (lane_id() / 4 + 8 * nth) * line_bytes(kCode) + lane_id() % 4 * 8);
        take(0, codes.x);
        take(1, codes.y);
      } else {
        for_each_group_word<kCode>(slab, nth, take);
      }
    }
    return factor;
  }

 private:
  // In powers of two: how far below its value a code starts, and how far it may rise.
  static constexpr uint32_t kLowestDrop = 13;
  static constexpr uint32_t kMostRaise = 26;
  // Within these, the factors neither overflow nor underflow in a score.
  static constexpr uint32_t kLeastTop = 127 - 40;
  static constexpr uint32_t kMostTop = 127 + 40;

  // __byte_perm would mask the selector.
  static __device__ __forceinline__ uint32_t permute(uint32_t low, uint32_t high,
                                                     uint32_t selector) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
    return bytes;
  }

  // Sets each byte of `raises` to what its group's e5m2 bytes lie above the lowest.
  static __device__ __forceinline__ RowFactor fit(uint32_t scales, Panels slab, int row,
                                                  uint32_t& raises) {
    const uint32_t bytes[] = {scales & 0xff, permute(scales, 0, 0x4441), permute(scales, 0, 0x4442),
                              scales >> 24};
    const uint32_t highest = max(max(bytes[0], bytes[1]), max(bytes[2], bytes[3]));
    const uint32_t lowest = min(min(bytes[0], bytes[1]), min(bytes[2], bytes[3]));
    const uint32_t top = min(max(highest, kLeastTop), kMostTop);
    const uint32_t bottom = top - kMostRaise;
    RowFactor factor = {bits_as<float>((bottom + kLowestDrop) << 23)};
    raises = (scales - bottom * 0x01010101) * 4;
    if (lowest >= bottom && highest <= top) [[likely]] {
      return factor;
    }
    raises = 0;
#pragma unroll 1
    for (int group = 0; group < 4; ++group) {
      const uint32_t scale = scales >> 8 * group & 0xff;
      if (scale >= bottom && scale <= top) {
        raises |= (scale - bottom) * 4 << 8 * group;
        continue;
      }
      const uint4 codes = load16_shared(slab.address + panel_offset<line_bytes(kCode)>(row, group));
      const bool is_zero = ((codes.x | codes.y | codes.z | codes.w) & 0x77777777) == 0;
      if (scale == 0xff || !is_zero) factor.value = bits_as<float>(kF32NanBits);
      factor.is_lost |= scale != 0xff && !is_zero;
    }
    return factor;
  }
};

// The same for rows of at most half a slab, in half the steps.
struct HalfMxfp4AsE5m2 : Mxfp4AsE5m2 {
  template <int kSets>
  static __device__ __forceinline__ RowFactor load(Fragments<kOperand, kSets>& to, Panels slab,
                                                   uint32_t own_scales, bool) {
    return decode<true>(to, slab, own_scales);
  }
};

// Replaces a slab of a warp's rows, whose codes lie at its start, with the products' second
// operand.
template <typename Decoder, int kSets>
__device__ __forceinline__ RowFactor decode_in_place(Panels slab, uint32_t own_scales,
                                                     bool has_fp8_conversion) {
  Fragments<Decoder::kOperand, kSets> decoded;
  const RowFactor factor = Decoder::load(decoded, slab, own_scales, has_fp8_conversion);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 2 * decoded.kSteps; ++i) {
    const uint32_t at =
        slab.address + i / 8 * slab.stride + swizzled(lane_id() / 4, i % 8) + lane_id() % 4 * 4;
#pragma unroll
    for (int nth = 0; nth < 2 * kSets; ++nth) {
      *shared_pointer<uint32_t>(at + 8 * nth * kPanelLine) = decoded.word(nth, i);
    }
  }
  return factor;
}

}  // namespace ixa::cuda::index_scores
