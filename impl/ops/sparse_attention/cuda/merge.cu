// Merges the parts of the rows that several blocks shared. Where every row has as many parts,
// merge_attention's kernel does that. Otherwise a team of lanes takes one octet of one head, and
// each member a batch of its parts, so that a row usually takes one trip to L2.
#include "impl/cuda/attention/partials.cuh"
#include "impl/cuda/collectives/block.cuh"
#include "impl/ops/sparse_attention/cuda/results.cuh"
#include "impl/ops/sparse_attention/cuda/share.cuh"

namespace ixa::cuda::sparse_attention {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
constexpr int kResident = 4;
constexpr int kBatch = 4;
constexpr int kOctets = kValueDims / 8;  // Of a head.
constexpr int kLineOctets = kLineBytes / 16;

struct MergeTask {
  PartialRows partials;
  ShortRowTest short_rows;
  Division division;
  int first_row;
  int rows;
  int heads;
  int value_dim;
  bool aligned_out;
  bool batch_invariant;
  AttentionOutputs outputs;
};

template <int kTeam>
struct Merger {
  static constexpr int kTeams = kWarp / kTeam;  // In a warp. A team's members lie this far apart.

  const MergeTask& task;
  int row;
  int head;
  int octet;
  int2 span;
  int member = lane_id() / kTeams;
  int64_t first = int64_t{span.x + member} * task.heads + head;  // Among the results.
  const std::byte* values = task.partials.values + (first * kOctets + octet) * 16;
  const float2* statistics = task.partials.statistics + first;
  std::byte* out = task.outputs.out.row(task.first_row + row, head);

  // Weights are exp2(lse - largest), and `largest` is the same in the whole team.
  float largest = -kInfinity;
  float weight = 0;
  float sums[8] = {};

  // Of the row's units of kTeams octets.
  __device__ __forceinline__ static Merger of(const MergeTask& task, int row, int2 span, int unit) {
    const unsigned index = unit * kTeams + lane_id() % kTeams;
    return {task, row, static_cast<int>(index / kOctets), static_cast<int>(index % kOctets), span};
  }

  // From the member's `part`.
  __device__ __forceinline__ void add_batch(int part) {
    const int step = kTeam * task.heads;
    uint4 octets[kBatch] = {};
    float2 stored[kBatch];
    float top = largest;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      stored[i] = {-kInfinity, 0};
      if (part + i * kTeam >= span.y) continue;
      stored[i] = __ldcg(statistics + i * step);
      octets[i] = __ldcg(reinterpret_cast<const uint4*>(values) + i * step * kOctets);
    }
#pragma unroll
    for (const float2 x : stored) top = fmaxf(top, x.x * kLog2E);
    top = lanes_max<kTeams>(top);
    if (part >= kTeam) {
      const float decay = fast_exp2(largest - softmax_origin(top));
      weight *= decay;
#pragma unroll
      for (float& x : sums) x *= decay;
    }
    largest = top;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float its_weight = fast_exp2(__fmul_rn(stored[i].x, kLog2E) - softmax_origin(top));
      const float factor = its_weight * stored[i].y;
      const uint32_t pairs[4] = {octets[i].x, octets[i].y, octets[i].z, octets[i].w};
      weight += its_weight;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 x = unpack_pair<DType::kF16>(pairs[j]);
        sums[2 * j] = fmaf(factor, x.x, sums[2 * j]);
        sums[2 * j + 1] = fmaf(factor, x.y, sums[2 * j + 1]);
      }
    }
    // The lanes that have read a line give it up, each for another part.
    if constexpr (kTeams >= kLineOctets) {
      const int i = octet % kLineOctets;
      __syncwarp();
      if (i < kBatch && part + i * kTeam < span.y)
        discard_line(values + (i * step * kOctets - i) * 16);
    }
    statistics += kBatch * step;
    values += kBatch * step * kOctets * 16;
  }

  template <DType kType>
  __device__ __forceinline__ uint4 packed(float factor) const {
    const auto pair = [&](int i) {
      return pack_pair<kType>(sums[i] * factor, sums[i + 1] * factor);
    };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (int part = 0; part < span.y; part += kTeam * kBatch) add_batch(part + member);
    weight = lanes_sum<kTeams>(weight);
#pragma unroll
    for (float& x : sums) x = lanes_sum<kTeams>(x);
    if (member != 0) return;

    const AttentionOutputs& outputs = task.outputs;
    const float factor = outputs.normaliser(head, largest, weight);
    const uint4 result = outputs.out.dtype == DType::kBF16 ? packed<DType::kBF16>(factor)
                                                           : packed<DType::kF16>(factor);
    if (outputs.out) store_octet(out, 8 * octet, result, task.value_dim, task.aligned_out);
    if (octet != 0) return;
    outputs.store_lse(task.first_row + row, head, largest, weight);
    if (!outputs.max_logits) return;
    float top = -kInfinity;
#pragma unroll 1
    for (int part = 0; part < span.y; ++part)
      top = fmaxf(top, task.partials.max_logits[first + part * task.heads]);
    outputs.max_logits.row(task.first_row + row).set(head, top);
  }
};

// Whether the kernel that made the parts divided the rows again, from its own test. This is the one
// read of a tensor before wait_for_inputs(). It is safe because that kernel does not write the
// lists, and lets this one start only after its own wait.
__device__ __forceinline__ bool was_divided(const MergeTask& task, int row) {
  if (task.partials.spans == nullptr) return false;
  __threadfence();  // Drops what L1 holds from before that wait.
  const ShortRowTest& test = task.short_rows;
  return __syncthreads_or(test.is_short(row, load<int>(test.sign_at(row)))) != 0;
}

// One wave of blocks, among which are spread those of up to kThreads rows that have parts.
__global__ void __launch_bounds__(kThreads, kResident)
    merge_rows(const __grid_constant__ MergeTask task) {
  static_assert(kThreads == kMostDividedRows);
  __shared__ int warp_totals[kWarps];
  __shared__ int3 split_rows[kMostDividedRows];
  const int own_row = static_cast<int>(blockIdx.y * kThreads + threadIdx.x);
  const int row = min(own_row, task.rows - 1);
  int2 span = row < task.division.whole_rows ? int2{} : PlacedRow::of(task.division, row).span();
  if (was_divided(task, row)) {
    wait_for_inputs();
    span = task.partials.spans[row];
  }
  const bool is_split = own_row < task.rows && span.y > 1;
  const auto [before, count] = block_prefix_sum(int{is_split}, warp_totals);
  if (count == 0) {
    // The other blocks make way for the next kernel, which cannot overtake while one of them waits.
    release_dependents();
    if (blockIdx.x == 0) wait_for_inputs();
    return;
  }
  if (is_split) split_rows[before] = {own_row, span.x, span.y};
  __syncthreads();
  wait_for_inputs();
  release_dependents();

  const auto merge_all = [&](auto team) {
    constexpr int kTeam = decltype(team)::value;
    const unsigned units = task.heads * kOctets / Merger<kTeam>::kTeams;
    for (unsigned i = blockIdx.x + threadIdx.x / kWarp * gridDim.x; i < count * units;
         i += gridDim.x * kWarps) {
      const int3 split = split_rows[i / units];
      Merger<kTeam>::of(task, split.x, {split.y, split.z}, i % units).run();
    }
  };
  // Teams are larger where that leaves no warp with more to do.
  if (!task.batch_invariant && 4U * count * task.heads * kOctets <= gridDim.x * kThreads) {
    return merge_all(std::integral_constant<int, 4>{});
  }
  merge_all(std::integral_constant<int, 1>{});
}

// For a division that gives every row blocks of its own.
Parts even_parts(const TiledAttention& task) {
  const int count = task.division.weight / task.division.quota;
  const int64_t heads = task.p.heads;
  const auto table = [&](const void* first, int64_t bytes) {
    return FloatTable{
        static_cast<const std::byte*>(first), {heads * bytes, count * heads * bytes}, bytes};
  };
  constexpr int64_t kBytes = 2 * kValueDims;
  return {
      .count = count,
      .rows = task.rows,
      .heads = task.p.heads,
      .value_dim = task.p.value_dim,
      .outs = {task.partials.values, {heads * kBytes, count * heads * kBytes, kBytes}, DType::kF16},
      .lses = table(task.partials.statistics, sizeof(float2)),
      .max_logits = table(task.partials.max_logits, sizeof(float)),
      .scratch = true,
      .has_units = true};
}

}  // namespace

void merge_partial_rows(const Call& call, const TiledAttention& task) {
  if (task.partials.spans == nullptr && task.division.whole_rows > 0) {
    TiledAttention rest = task;
    rest.first_row += task.division.whole_rows;
    rest.rows -= task.division.whole_rows;
    rest.division.whole_rows = 0;
    return merge_partial_rows(call, rest);
  }
  if (task.partials.spans == nullptr && !task.division.streamed) {
    const auto& [out, lse, max_logits, sinks] = task.outputs;
    const int first = task.first_row;
    const AttentionOutputs outputs = {out.from(first), lse.from(first), max_logits.from(first),
                                      sinks};
    const Parts parts = even_parts(task);
    if (merges_quickly(parts, outputs)) return merge_parts(call, parts, outputs);
  }
  // Blocks that the host's plan has no work for would keep the next kernel from starting.
  const int multiprocessors = call.device.multiprocessors;
  const int64_t octets = task.division.tiles > 1 ? int64_t{task.rows} * task.p.heads * kOctets : 0;
  const bool is_light = octets <= multiprocessors * kResident / 2 * kThreads;
  const dim3 grid(multiprocessors * (is_light ? kResident / 2 : kResident),
                  ceil_div(task.rows, kThreads));
  launch<merge_rows>(call, {.grid = grid, .threads = kThreads, .most_shared = true},
                     MergeTask{task.partials, task.short_rows, task.division, task.first_row,
                               task.rows, task.p.heads, task.p.value_dim, task.aligned_out,
                               task.p.batch_invariant, task.outputs});
}

}  // namespace ixa::cuda::sparse_attention
