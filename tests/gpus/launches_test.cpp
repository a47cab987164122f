// Every launch that the planners make fits each imitated GPU. No tensor has memory behind it, so a
// small case can take any size.
#include <gtest/gtest.h>

#include <numeric>
#include <set>

#include "cases/extend_attention.h"
#include "cases/index_scores.h"
#include "cases/operators.h"
#include "cases/sparse_attention.h"
#include "cases/topk.h"
#include "gpus/imitation.h"
#include "impl/core/error.h"
#include "support/settings.h"

namespace ixa_test {
namespace {

// The sizes that cases are built with, to be replaced. No other dimension has them.
constexpr int64_t kRequests = 7;
constexpr int64_t kRowsEach = 3;
constexpr int64_t kPicks = 11;

constexpr double kMostElements = 2e11;  // More than any GPU holds.

struct Batch {
  int64_t requests;
  int64_t rows_each;
};

// The benchmark's batches, and one that is longer than a grid's y.
constexpr Batch kBatches[] = {{1, 1},    {2, 1},    {3, 1},     {4, 1},     {8, 1},     {16, 1},
                              {16, 4},   {33, 1},   {34, 1},    {64, 1},    {64, 2},    {64, 4},
                              {67, 1},   {100, 1},  {128, 1},   {128, 2},   {256, 1},   {4096, 1},
                              {1, 4096}, {1, 8192}, {1, 16384}, {1, 32768}, {70'000, 1}};
constexpr int64_t kContexts[] = {4096, 8192, 16'384, 32'768, 131'072, 1'048'576};

const std::vector<ixa_context*>& contexts() {
  static const std::vector<ixa_context*> all = [] {
    std::vector<ixa_context*> opened(imitated_gpus().size());
    for (int32_t id = 0; ixa_context * &context : opened) {
      const ixa_context_options options = {
          .struct_size = sizeof options, .device_type = kDLCUDA, .device_id = id++};
      require_ok(ixa_context_create(&options, &context));
    }
    return opened;
  }();
  return all;
}

// Far apart, and never read.
void* address(int64_t number) { return reinterpret_cast<void*>((number + 1) << 52); }

// A case's call, whose shapes can change.
class Shapes {
 public:
  explicit Shapes(const Case& test_case) {
    test_case.bind(call_);
    for (int64_t number = 1; Argument & argument : call_.arguments) {
      argument.description.data = address(number++);
      argument.description.byte_offset = argument.tensor.origin - fence_bytes();
      original_.push_back(argument.tensor.shape);
    }
  }

  std::set<int64_t> sizes() const {
    std::set<int64_t> all;
    for (const Ints& shape : original_) all.insert(shape.begin(), shape.end());
    return all;
  }

  // Replaces every dimension that the case made `from`. Changed tensors become compact.
  void resize(int64_t from, int64_t to) {
    for (auto shape = original_.begin(); Argument & argument : call_.arguments) {
      const int64_t plus = argument.name.starts_with("cu_") ? 1 : 0;
      for (int64_t d = 0; d < length(*shape); ++d) {
        if ((*shape)[d] == from + plus) set(argument, d, to + plus);
      }
      ++shape;
    }
  }

  void resize(const Batch& batch) {
    resize(kRequests, batch.requests);
    resize(kRequests * kRowsEach, batch.requests * batch.rows_each);
  }

  // Sets one dimension of an argument, if the call has it.
  void resize(const std::string& name, int64_t dimension, int64_t size) {
    for (Argument& argument : call_.arguments) {
      if (argument.name == name) set(argument, dimension, size);
    }
  }

  bool is_legal() {
    for (const Argument& argument : call_.arguments) {
      const Ints& shape = argument.tensor.shape;
      if (std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies()) > kMostElements) {
        return false;
      }
    }
    place(0);
    return call_.workspace(contexts()[0], call_.args.data(), nullptr, nullptr) == IXA_OK;
  }

  // With the preferred workspace, and with the least.
  void require_fit() {
    for (int32_t id = 0; id < length(contexts()); ++id) {
      place(id);
      int64_t sizes[2] = {};
      require(call_.workspace(contexts()[id], call_.args.data(), &sizes[0], &sizes[1]));
      // In the least, index_select makes launches for each row, so many rows add only time.
      if (sizes[0] > 0 && call_.arguments.front().tensor.shape[0] > 64) sizes[0] = sizes[1];
      for (int64_t& bytes : sizes) {
        DLTensor workspace = {.data = address(0),
                              .device = {kDLCUDA, id},
                              .ndim = 1,
                              .dtype = dl_type(kU8),
                              .shape = &bytes};
        const ixa_launch launch = {.struct_size = sizeof launch, .workspace = &workspace};
        require(call_.run(contexts()[id], call_.args.data(), &launch));
      }
    }
  }

 private:
  static void set(Argument& argument, int64_t dimension, int64_t size) {
    argument.tensor.shape[dimension] = size;
    argument.description.strides = nullptr;
  }

  void place(int32_t id) {
    for (Argument& argument : call_.arguments) argument.description.device = {kDLCUDA, id};
  }

  void require(ixa_status status) const {
    if (status == IXA_OK) return;
    std::string shapes;
    for (const Argument& each : call_.arguments) {
      shapes += text(" ", each.name, " ", each.tensor.description());
    }
    fail(ixa_last_error(), "\n  in ", call_.description(), "\n  resized to", shapes);
  }

  Call call_;
  std::vector<Ints> original_;
};

TEST(Launches, OneThatAGpuWouldRefuseFails) {
  const GpuLimits gpu = {"small", 89, 10, 100, 6, 1};
  const KernelNeeds kernel = {"kernel", 128, 1024};
  cudaLaunchAttribute cluster = {.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {2, 1, 1};
  cudaLaunchAttribute dependent = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  EXPECT_NO_THROW(require_fit(gpu, kernel, {{2, 65'535}, 512, size_t{98} * 1024}));
  for (const cudaLaunchConfig_t& launch : {cudaLaunchConfig_t{2, 512, size_t{98} * 1024 + 1},
                                           {2, 513},
                                           {0, 32},
                                           {{2, 65'536}, 32},
                                           {2, 32, 0, nullptr, &cluster, 1},
                                           {2, 32, 0, nullptr, &dependent, 1}}) {
    EXPECT_THROW(require_fit(gpu, kernel, launch), ixa::Error);
  }
}

// Each case as it is, and then with one of its sizes grown, where that is legal.
void plan_random_cases(const Operator& op) {
  for (int64_t i = 0; i < settings().cases; ++i) {
    const int64_t seed = settings().first_seed + i;
    Maker make(2 * seed, seed % 2 == 0 ? Layout::kCompact : Layout::kMixed);
    const auto c = op.random(make);
    Shapes(*c).require_fit();
    for (const int64_t size : Shapes(*c).sizes()) {
      Shapes grown(*c);
      for (const int64_t larger : {128, 576, 4096, 70'000}) {
        grown.resize(size, larger);
        if (grown.is_legal()) grown.require_fit();
      }
    }
  }
}

TEST(Launches, RandomCases) {
  for (const Operator& op : operators()) {
    try {
      plan_random_cases(op);
    } catch (const Mismatch& error) {
      ADD_FAILURE() << error.what();
    }
  }
}

TEST(Launches, EveryOperatorAtEveryBatch) {
  for (const Operator& op : operators()) {
    Maker make;
    Shapes shapes(*op.typical(make, kRequests));
    int64_t legal = 0;
    for (const Batch& batch : kBatches) {
      shapes.resize(kRequests, batch.requests * batch.rows_each);
      if (!shapes.is_legal()) continue;
      shapes.require_fit();
      ++legal;
    }
    EXPECT_GT(legal, 1) << op.suite << ": " << ixa_last_error();
  }
}

// Sets the length of a row wherever the call has one.
void plan_every_batch_and_context(const Case& test_case, int64_t page_size) {
  Shapes shapes(test_case);
  for (const Batch& batch : kBatches) {
    shapes.resize(batch);
    for (const int64_t context : kContexts) {
      if (batch.requests * context > int64_t{1} << 28) continue;  // No GPU holds so many keys.
      shapes.resize("scores", 1, context);
      shapes.resize("req_to_token", 1, context);
      shapes.resize("page_table", 1, context / page_size);
      shapes.require_fit();
    }
  }
}

TEST(Launches, Topk) {
  for (const Type type : {kF32, kBf16}) {
    for (const int64_t k : {512, 1024, 2048, 2051, 8192}) {
      Maker make;
      const TopkShape shape = {.rows = kRequests * kRowsEach,
                               .width = 100,
                               .k = k,
                               .type = type,
                               .ragged = true,
                               .slots_by = SlotsBy::kTable};
      plan_every_batch_and_context(Topk(make, shape), shape.page_size);
    }
  }
}

TEST(Launches, Scoring) {
  for (const ixa_index_format format : {IXA_INDEX_FORMAT_FP8, IXA_INDEX_FORMAT_MXFP4}) {
    for (const int64_t heads : {32, 64, 128}) {
      for (const auto& [dim, page_size] : {std::pair{128, 64}, {128, 16}, {128, 1}, {256, 64}}) {
        Maker make;
        const Scoring scoring(make, {.contexts = Ints(kRequests, 100),
                                     .rows_each = {kRowsEach},
                                     .heads = heads,
                                     .dim = dim,
                                     .page_size = page_size,
                                     .format = format});
        plan_every_batch_and_context(IndexScores(make, scoring), page_size);
        plan_every_batch_and_context(IndexSelect(make, scoring, 2048), page_size);
      }
    }
  }
}

TEST(Launches, SparseAttention) {
  const SparseShape layouts[] = {
      {},
      {.byte_cache = false},
      {.type = kF32, .byte_cache = false},
      {.rope_dim = 0},
      {.value_dim = 256},
      {.rope_dim = 0, .byte_cache = false, .extra_k = kPicks, .byte_extra = false},
      {.rope_dim = 0,
       .cache_rank = 3,
       .format = IXA_CACHE_FORMAT_FP8_PLANES,
       .extra_k = kPicks,
       .extra_format = IXA_CACHE_FORMAT_FP8_PLANES},
      {.rope_dim = 0,
       .format = IXA_CACHE_FORMAT_MXFP8,
       .extra_k = kPicks,
       .extra_format = IXA_CACHE_FORMAT_NVFP4},
      {.value_dim = 128, .rope_dim = 0, .byte_cache = false, .kv_heads = 4, .list_per_head = true}};
  for (SparseShape shape : layouts) {
    for (const int64_t heads : {8, 16, 32, 64, 128}) {
      Maker make;
      shape.rows = kRequests * kRowsEach;
      shape.heads = heads;
      shape.k = kPicks;
      SparseAttention c(make, shape);
      for (const bool invariant : {false, true}) {
        c.batch_invariant = invariant;
        Shapes shapes(c);
        for (const Batch& batch : kBatches) {
          shapes.resize(batch);
          for (const int64_t k : {128, 512, 1024, 2048}) {
            shapes.resize(kPicks, k);
            shapes.require_fit();
          }
        }
      }
    }
  }
}

TEST(Launches, ExtendAttention) {
  const std::pair<int64_t, int64_t> head_sizes[] = {{64, 64},   {80, 80},   {96, 96},   {128, 128},
                                                    {192, 128}, {192, 192}, {256, 256}, {576, 512}};
  for (const auto& [dim, value_dim] : head_sizes) {
    for (const Type type : {kBf16, kF32}) {
      for (const uint32_t options : {uint32_t{0}, uint32_t{kWindow}, uint32_t{kSelected}}) {
        Maker make;
        const ExtendShape shape = {.prefixes = Ints(kRequests, 2),
                                   .extends = Ints(kRequests, kRowsEach),
                                   .heads = 32,
                                   .kv_heads = options == kSelected ? 32 : 8,
                                   .dim = dim,
                                   .value_dim = value_dim,
                                   .type = type,
                                   .options = options};
        plan_every_batch_and_context(ExtendAttention(make, shape), 1);
      }
    }
  }
}

}  // namespace
}  // namespace ixa_test

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
