// Finds the instance of the mma.sync kernel for 16 heads that serves a call.
#pragma once

#include "impl/ops/sparse_attention/cuda/heads16/kernel.cuh"
#include "impl/ops/sparse_attention/cuda/heads16/thread_loader.cuh"
#include "impl/ops/sparse_attention/cuda/mma16/codes.cuh"

namespace ixa::cuda::sparse_attention::mma16 {
namespace {

template <template <typename> typename Loader, bool kCompact>
TiledKernel describe_for_floats(DType type) {
  constexpr Widening kUnused = Widening::kSoftware;
  return type == DType::kBF16
             ? describe<Shape<DType::kBF16, FormatSet{}, kUnused, kCompact>, Loader>()
             : describe<Shape<DType::kF16, FormatSet{}, kUnused, kCompact>, Loader>();
}

template <template <typename> typename Loader, Widening kWidening, bool kCompact>
struct Instances {
  template <FormatSet kFormats>
  struct OfFamily {
    static TiledKernel describe() {
      return heads16::describe<Shape<DType::kF16, kFormats, kWidening, kCompact>, Loader>();
    }
  };

  static TiledKernel describe(const TileContents& contents) {
    if (contents.decoder == Decoder::kAny || !contents.near) return {};
    if (contents.decoder == Decoder::kCopy)
      return describe_for_floats<Loader, kCompact>(contents.type);
    return describe_family<OfFamily, kAllStagedFormats>(contents);
  }
};

template <bool kCompact>
TiledKernel describe_with_cp_async(const Device& device, const TileContents& contents) {
  return device.has_fp8_conversion()
             ? Instances<ThreadLoader, Widening::kHardware, kCompact>::describe(contents)
             : Instances<ThreadLoader, Widening::kSoftware, kCompact>::describe(contents);
}

}  // namespace
}  // namespace ixa::cuda::sparse_attention::mma16
