// Brings rows of the caller's tensors into the layouts that multiply() reads.
#include "impl/cpu/products/operands.h"
#include "impl/cpu/rows/decode.h"

namespace ixa::cpu::IXA_TIER {
namespace {

// One vector from each of kLanes keys, at `offset` bytes, becomes kLanes words of depth.
template <DType kType>
IXA_INLINE void transpose_keys(const std::byte* const* keys, int offset, float* to) {
  Floats block[kLanes];
  IXA_UNROLL
  for (int key = 0; key < kLanes; ++key) block[key] = load_operands<kType>(keys[key] + offset);
  transpose(block);
  IXA_UNROLL
  for (int word = 0; word < kLanes; ++word) store_vector(to + word * kPanel, block[word]);
}

template <DType kType>
void pack_keys_of(const std::byte* const* keys, int dim, float* to, Prefetcher& ahead) {
  constexpr int kBytes = kPerVector * size_of(kType);
  const int row_bytes = dim * size_of(kType);
  int offset = 0;
  for (; offset + kBytes <= row_bytes; offset += kBytes, to += kLanes * kPanel) {
    ahead.step();
    // The panels are too large for L1, and each word of depth has a line of its own.
    for (int word = kLanes; IXA_TIER_HAS(amx) && word < 2 * kLanes; ++word) {
      prefetch_for_writing(to + word * kPanel, kVectorBytes);
    }
    transpose_keys<kType>(keys, offset, to);
  }
  if (offset == row_bytes) return;
  PaddedTail tails[kLanes];
  const std::byte* padded[kLanes];
  for (int key = 0; key < kLanes; ++key) {
    tails[key] = PaddedTail(keys[key] + offset, row_bytes - offset);
    padded[key] = tails[key].bytes;
  }
  pack_keys_of<kType>(padded, kPerVector, to, ahead);
}

// kPerWord values become one word of depth, a panel at a time.
template <DType kType, bool kWholePanel>
IXA_INLINE void pack_value_panel(const std::byte* const* values, int column, int dim, float* to) {
  IXA_UNROLL
  for (int i = 0; i < kPanel; i += kPerVector) {
    Floats words[kPerWord];
    for (int v = 0; v < kPerWord; ++v) {
      words[v] = kWholePanel ? load_operands<kType>(values[v] + (column + i) * size_of(kType))
                             : load_operands<kType>(values[v], column + i, dim);
    }
    interleave(words);
    for (int v = 0; v < kPerWord; ++v) store_vector(to + i + v * kLanes, words[v]);
  }
}

// A quicker way to the same bits, for fp8 in groups of whole vectors. False if it does not apply.
IXA_INLINE bool dequantise_fp8_pairs([[maybe_unused]] StoredRow from,
                                     [[maybe_unused]] const Format& format,
                                     [[maybe_unused]] std::byte* to) {
#if IXA_TIER_HAS(avx512_bf16)
  const int count = format.coded_dims;
  const int group = format.group;
  if (format.code != Code::kFp8 || (group | count) % kPerVector != 0) return false;
  const Scale kind = format.scale;
  for (int i = 0, number = 0; i < count; ++number) {
    const float factor = 256 * load_scale(kind, from.scales, number);
    if (magnitude_bits(factor) >= kF32InfinityBits) return false;
    for (const int end = smaller(i + group, count); i < end; i += kPerVector) {
      store(to + i * size_of(kOperandType), scaled_fp8_to_pairs(from.data + i, splat(factor)));
    }
  }
  return true;
#else
  return false;
#endif
}

}  // namespace

void pack_query(const std::byte* from, DType dtype, int dim, float* to) {
  with_operand_source(dtype, [=]<DType kType>() {
    for (int i = 0; i < dim; i += kPerVector) {
      store_vector(to + i / kPerWord, load_operands<kType>(from, i, dim));
    }
  });
}

void dequantise_row(StoredRow from, const Format& format, std::byte* to) {
  constexpr int kBytes = size_of(kOperandType);
  if (!dequantise_fp8_pairs(from, format, to)) {
    decode_codes<kPerWord>(from, format, [=](int i, const Floats(&numbers)[kPerWord]) {
      store(to + i * kBytes, to_operands(numbers));
    });
  }
  const std::byte* plain = from.data + format.plain_offset();
  for (int i = 0; i < format.plain_dims; i += kPerVector) {
    store(to + (format.coded_dims + i) * kBytes,
          load_operands<DType::kBF16>(plain, i, format.plain_dims));
  }
}

void pack_keys(const std::byte* const* keys, DType dtype, int dim, const Panels& to, int first,
               Prefetcher& ahead) {
  with_operand_source(
      dtype, [&]<DType kType>() { pack_keys_of<kType>(keys, dim, to.at(0, first), ahead); });
}

void pack_values(const std::byte* const* values, DType dtype, int dim, const Panels& to, int first,
                 Prefetcher& ahead) {
  with_operand_source(dtype, [&]<DType kType>() {
    int column = 0;
    for (; column + kPanel <= dim; column += kPanel) {
      float* panel = to.at(first / kPerWord, column);
      ahead.step();
      for (int key = 0; key < kLanes; key += kPerWord) {
        pack_value_panel<kType, true>(values + key, column, dim, panel + key / kPerWord * kPanel);
      }
    }
    for (int key = 0; column < dim && key < kLanes; key += kPerWord) {
      pack_value_panel<kType, false>(values + key, column, dim,
                                     to.at((first + key) / kPerWord, column));
    }
  });
}

}  // namespace ixa::cpu::IXA_TIER
