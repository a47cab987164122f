// One tensor has many DLPack descriptions, and its offsets need 64 bits.
#include <sys/mman.h>

#include "cases/extend_attention.h"
#include "cases/kv_store.h"
#include "cases/sparse_attention.h"
#include "cases/topk.h"
#include "suite.h"

namespace ixa_test {
namespace {

// Past 2^31 elements of four bytes. On the CPU only the pages that are touched take memory.
class VastMemory {
 public:
  static constexpr int64_t kBytes = int64_t{9} << 30;

  explicit VastMemory(const Device& device) : device_(device) {
    if (device.is_cuda()) {
      if (ixa_device_allocate(device.context(), kBytes, &data_) != IXA_OK) skip(ixa_last_error());
      return;
    }
    data_ = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data_ == MAP_FAILED) skip("cannot reserve 9 GiB of addresses");
    madvise(data_, kBytes, MADV_NOHUGEPAGE);
  }
  VastMemory(const VastMemory&) = delete;
  VastMemory& operator=(const VastMemory&) = delete;
  ~VastMemory() {
    device_.is_cuda() ? ixa_device_free(device_.context(), data_) : munmap(data_, kBytes);
  }

  uint8_t* data() const { return static_cast<uint8_t*>(data_); }

 private:
  const Device& device_;
  void* data_ = nullptr;
};

// Copies of a call's compact tensors, with their first dimension stretched.
class Stretcher {
 public:
  explicit Stretcher(Placed& placed) : placed_(placed) {}

  void stretch(Argument& argument, uint8_t* first, int64_t step_bytes) {
    const int64_t bytes = row_bytes(argument);
    for (int64_t i = 0; i < argument.tensor.shape[0]; ++i) {
      const Row row = {placed_.stage.address(argument.tensor) + i * bytes, first + i * step_bytes,
                       bytes};
      placed_.device.copy(row.stretched, row.compact, bytes);
      if (argument.written) output_rows_.push_back(row);
    }
    argument.description.data = first;
    argument.description.strides = strides_.emplace_back(argument.tensor.strides).data();
    argument.description.strides[0] = step_bytes / size_of(argument.tensor.type);
  }

  Outcome finish() {
    placed_.enqueue(placed_.device.stream());
    for (const Row& row : output_rows_) placed_.device.copy(row.compact, row.stretched, row.bytes);
    return placed_.collect();
  }

  static int64_t row_bytes(const Argument& argument) {
    return argument.tensor.strides[0] * size_of(argument.tensor.type);
  }

 private:
  struct Row {
    uint8_t* compact;
    uint8_t* stretched;
    int64_t bytes;
  };

  Placed& placed_;
  std::list<Ints> strides_;
  std::vector<Row> output_rows_;
};

// The tensors interleave: each has its own place within every stripe.
OPERATOR_TEST(RowsGigabytesApart) {
  constexpr int64_t kStripe = 2 << 20;
  const VastMemory memory(device);
  Maker make;
  const auto c = op.typical(make, 3);
  Placed placed(device, *c);
  Stretcher stretcher(placed);
  int64_t place = 0;
  for (Argument& argument : placed.call.arguments) {
    const int64_t stripes = (VastMemory::kBytes / kStripe - 1) / (argument.tensor.shape[0] - 1);
    stretcher.stretch(argument, memory.data() + place, stripes * kStripe);
    place += ceil_div(Stretcher::row_bytes(argument), 256) * 256;
  }
  require_right(*c, stretcher.finish());
}

TIER_TEST(SparseAttention, SlotPastFourGigabytes) {
  constexpr int64_t kSlot = 3'728'271;
  const VastMemory memory(device);
  for (const int64_t heads : {16, 128}) {
    Maker make;
    SparseAttention c(make, {.heads = heads, .k = 1, .byte_cache = false});
    c.batch_invariant = true;  // Or a GPU would give 128 heads to the kernel for 16.
    c.slots = ints({1, 1}, {kSlot});
    c.cache = reals(kBf16, {1, 576}, {1});
    Placed placed(device, c);
    device.copy(memory.data() + kSlot * 576 * 2, c.cache.at(), 576 * 2);
    int64_t shape[] = {kSlot + 1, 576};
    placed.call["cache"].description.shape = shape;
    placed.call["cache"].description.data = memory.data();
    require_close("out", placed.finish()[c.out], Reals(c.out.count(), 1), 0);
  }
}

TIER_TEST(ExtendAttention, QueryRowsPastFourGigabytes) {
  const VastMemory memory(device);
  Maker make;
  const ExtendAttention c(make, {.prefixes = {0, 0, 0}, .extends = {1, 1, 1}});
  for (int b = 0; b < 3; ++b) c.value[b].fill(b + 1);
  Placed placed(device, c);
  Stretcher stretcher(placed);
  stretcher.stretch(placed.call["query"], memory.data(), size_of(kBf16) << 30);
  require_close("out", stretcher.finish()[c.out].slice(1, 7, 1).slice(2, 0, 1), {1, 2, 3}, 0);
}

OPERATOR_TEST(NullStridesMeanCompact) {
  Maker make;
  const auto c = op.typical(make, 2);
  Placed placed(device, *c);
  for (Argument& argument : placed.call.arguments) argument.description.strides = nullptr;
  require_same_outcome(*c, placed.finish(), run(device, *c));
}

OPERATOR_TEST(StridesOfUnitDimensionsAreIgnored) {
  Maker make;
  const auto c = op.typical(make, 1);
  Placed placed(device, *c);
  std::list<Ints> odd_strides;
  for (Argument& argument : placed.call.arguments) {
    Ints& strides = odd_strides.emplace_back(argument.tensor.strides);
    for (int64_t d = 0; d < length(strides); ++d) {
      if (argument.tensor.shape[d] == 1) strides[d] = 999;
    }
    argument.description.strides = strides.data();
  }
  require_same_outcome(*c, placed.finish(), run(device, *c));
}

OPERATOR_TEST(EmptyTensorsMayHaveNullData) {
  Maker make;
  const auto c = op.typical(make, 0);
  Placed placed(device, *c);
  for (Argument& argument : placed.call.arguments) {
    if (argument.tensor.count() == 0) argument.description.data = nullptr;
  }
  require_right(*c, placed.finish());
}

OPERATOR_TEST(FloatInputsMayRepeatOneRow) {
  Maker make;
  const auto c = op.typical(make, 3);
  Placed placed(device, *c);
  std::list<Ints> strides;
  for (Argument& argument : placed.call.arguments) {
    const Tensor& tensor = argument.tensor;
    if (argument.written || !is_float(tensor.type) || tensor.shape[0] != 3) continue;
    argument.description.strides = strides.emplace_back(tensor.strides).data();
    argument.description.strides[0] = 0;
  }
  const Outcome got = placed.finish();
  for (const Argument& argument : placed.call.arguments) {
    if (argument.description.strides[0] != 0) continue;
    const Bytes first = argument.tensor[0].bytes();
    for (int64_t r = 1; r < 3; ++r) std::memcpy(argument.tensor.at(r), first.data(), first.size());
  }
  require_right(*c, got);
}

OPERATOR_TEST(Uint32IsReadAsInt32) {
  Maker make;
  const auto c = op.typical(make, 3);
  Placed placed(device, *c);
  for (Argument& argument : placed.call.arguments) {
    const bool copied = argument.name.starts_with("sources");
    if (argument.written || copied || argument.tensor.type != kI32) continue;
    argument.description.dtype.code = kDLUInt;
  }
  require_same_outcome(*c, placed.finish(), run(device, *c));
}

TIER_TEST(Topk, TheLargestUint32IsPadding) {
  Topk c(reals(kF32, {2, 2}, {1, 2, 3, 4}), 1);
  c.row_lens = ints({-1, 2});
  Placed placed(device, c);
  placed.call["row_lens"].description.dtype.code = kDLUInt;
  const Outcome got = placed.finish();
  require_integers("indices", got[c.indices], {-1, 1});
  require_right(c, got);
}

TIER_TEST(KvStore, InputsMayCarryAHeadDimensionOfOne) {
  Maker make;
  const KvStore flat(make, {.tokens = 3});
  KvStore headed = flat;
  headed.latent = flat.latent.with_unit_dimension(1);
  require_right(flat, run(device, headed));
  headed.rope_key = flat.rope_key.with_unit_dimension(1);
  require_right(flat, run(device, headed));
}

TIER_TEST(Topk, ByteOffsetIsHonoured) {
  const Topk c(reals(kF32, {1, 5}, {9, 8, 1, 3, 2}).slice(1, 2, 3), 1);
  Placed placed(device, c);
  if (placed.call["scores"].description.byte_offset != 8) fail("the offset is not being passed");
  require_integers("indices", placed.finish()[c.indices], {1});
}

TIER_TEST(Topk, OneLayoutHasSeveralDescriptions) {
  for (const int64_t stride : {1, 3, 999}) {
    const Topk c(reals(kF32, {1, 3}, {1, 3, 2}).viewed({1, 3}, {stride, 1}), 1);
    require_integers("indices", run(device, c)[c.indices], {1});
  }
}

TIER_TEST(Topk, OutputsMayInterleave) {
  Maker make;
  Topk c(make, {.rows = 3, .width = 3000, .slots_by = SlotsBy::kOffsets});
  const Tensor pairs(kI32, {3, 2048, 2});
  c.indices = pairs.viewed({3, 2048}, {4096, 2});
  c.slots = pairs.slice(2, 1, 1).viewed({3, 2048}, {4096, 2});
  expect_right(device, c);
}

}  // namespace
}  // namespace ixa_test
