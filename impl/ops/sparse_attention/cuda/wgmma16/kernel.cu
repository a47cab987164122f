// The instances of the wgmma kernel for 16 heads.
#include "impl/ops/sparse_attention/cuda/heads16/bulk_loader.cuh"
#include "impl/ops/sparse_attention/cuda/heads16/kernel.cuh"
#include "impl/ops/sparse_attention/cuda/wgmma16/products.cuh"

namespace ixa::cuda::sparse_attention {
namespace wgmma16 {
namespace {

// Those with an e8m0 scale for whole panels. With one fp32 scale for each warp's dims, mma.sync is
// faster.
constexpr FormatSet kServed = FormatSet::where([](const Format& format) {
  return format.scale == Scale::kE8m0 && format.group >= kPanelDims;
});

template <FormatSet kFormats>
struct Instance {
  static TiledKernel describe() { return heads16::describe<Shape<kFormats>, BulkLoader>(); }
};

}  // namespace
}  // namespace wgmma16

TiledKernel wgmma16_kernel(const TileContents& contents) {
  if (contents.decoder != Decoder::kStaged || contents.type != DType::kBF16 || !contents.near)
    return {};
  return heads16::describe_family<wgmma16::Instance, wgmma16::kServed>(contents);
}

}  // namespace ixa::cuda::sparse_attention
