// Decodes the codes of a quantised row, a few vectors at a time.
#pragma once

#include "impl/cpu/simd/convert.h"
#include "impl/formats/codec.h"

namespace ixa::cpu::IXA_TIER {

// kLanes codes, from half as many bytes.
IXA_INLINE Floats load_fp4(const std::byte* at) {
  uint32_t words[2] = {};
  memcpy(words, at, kLanes / 2);
  const Words codes = (kLaneNumbers < 8 ? Words{} + words[0] : Words{} + words[1]) >>
                      bits_as<Words>(kLaneNumbers % 8 * 4);
  const Words rest = codes & 7;
  const Words magnitude = rest < 2 ? (0 - rest) & (126U << 23) : (rest << 22) + (126U << 23);
  return bits_as<Floats>(magnitude | (codes & 8) << 28);
}

template <Code kCode, int kVectors, typename Sink>
IXA_INLINE void decode_codes_of(StoredRow row, const Format& format, const Sink& sink) {
  constexpr int kStep = kVectors * kLanes;
  constexpr int kCodesInByte = 8 / bits_of(kCode);
  int group = 0;
  int group_end = 0;
  float scale = 1;
  const auto decode = [&](int i, const std::byte* codes) __attribute__((always_inline)) {
    Floats numbers[kVectors];
    for (int v = 0; v < kVectors; ++v, codes += kLanes / kCodesInByte) {
      if (i + v * kLanes == group_end && group_end < format.coded_dims) {
        scale = load_scale(format.scale, row.scales, group++);
        group_end += format.group;
      }
      numbers[v] = (kCode == Code::kFp4 ? load_fp4(codes) : load_fp8(codes)) * scale;
    }
    sink(i, numbers);
  };
  const int count = format.coded_dims;
  int i = 0;
  for (; i + kStep <= count; i += kStep) decode(i, row.data + i / kCodesInByte);
  if (i < count) {
    decode(i, PaddedTail(row.data + i / kCodesInByte, (count - i) / kCodesInByte).bytes);
  }
}

// Calls sink(i, numbers) with each kVectors vectors of code * scale, from number i. Past the last
// code they are zeros, unless its scale is not finite. A group is whole vectors, or the row's last.
template <int kVectors, typename Sink>
IXA_INLINE void decode_codes(StoredRow row, const Format& format, const Sink& sink) {
  if (format.code == Code::kFp4) return decode_codes_of<Code::kFp4, kVectors>(row, format, sink);
  decode_codes_of<Code::kFp8, kVectors>(row, format, sink);
}

}  // namespace ixa::cpu::IXA_TIER
