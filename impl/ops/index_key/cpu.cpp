#include "impl/cpu/rows/rotator.h"
#include "impl/cpu/runtime/threads.h"
#include "impl/cpu/simd/vector.h"
#include "impl/ops/index_key/params.h"

namespace ixa::cpu::IXA_TIER::index_key {
namespace {

class LayerNorm {
 public:
  explicit LayerNorm(const IndexKeyParams& p) : dim_(p.dim), eps_(p.eps) {
    for (int i = 0; i < round_up(dim_, kLanes); ++i) {
      gamma_.numbers[i] = i < dim_ ? p.gamma.get(i, 1) : 0;
      beta_.numbers[i] = i < dim_ ? p.beta.get(i, 0) : 0;
    }
  }

  void apply(FloatRow& row) const {
    float* x = row.numbers;
    const float mean = mean_of(x, [](Floats v) { return v; });
    const float variance = mean_of(x, [=](Floats v) { return (v - mean) * (v - mean); });
    const float factor = 1 / __builtin_sqrtf(variance + eps_);
    for (int i = 0; i < dim_; i += kLanes) {
      const Floats normal = (load_vector(x + i) - mean) * factor;
      store_vector(x + i,
                   normal * load_vector(gamma_.numbers + i) + load_vector(beta_.numbers + i));
    }
  }

 private:
  template <typename Function>
  float mean_of(const float* x, const Function& function) const {
    Floats sum = {};
    for (int i = 0; i < dim_; i += kLanes) {
      sum += choose(first_lanes(dim_ - i), function(load_vector(x + i)), Floats{});
    }
    return sum_of_lanes(sum) / static_cast<float>(dim_);
  }

  int dim_;
  float eps_;
  FloatRow gamma_;
  FloatRow beta_;
};

void prepare_key(const IndexKeyParams& p, const LayerNorm& norm, int64_t token,
                 const Faults& faults) {
  const DType dtype = p.key.dtype;
  const IndexKeyTarget target = p.target(token, faults);
  if (target.position < 0) {
    if (p.out) memset(p.out.row(token), 0, p.dim * size_of(dtype));
    return;
  }
  FloatRow row;
  widen_row(p.key.row(token), dtype, p.dim, row.numbers);
  if (p.gamma) norm.apply(row);
  Rotator(p.rotation, target.position, p.dim).apply(row);

  FloatRow spare;
  std::byte* rounded = p.out ? p.out.row(token) : bytes_of(spare.numbers);
  narrow_row(row.numbers, 1, p.dim, rounded, dtype);
  if (target.slot < 0) return;
  widen_row(rounded, dtype, p.dim, row.numbers);
  const int64_t page = p.cache.page_size.quotient(target.slot);
  const int64_t offset = p.cache.page_size.remainder(target.slot);
  store(p.cache.scale(page, offset),
        quantise_group(row.numbers, p.dim, p.scale_format, p.cache.codes(page, offset)));
}

}  // namespace

void run(const Call& call, const IndexKeyParams& p) {
  const LayerNorm norm(p);
  parallel_for(call.device, p.tokens, p.tokens * (200 + 3.0 * p.dim),
               [&](int64_t token) { prepare_key(p, norm, token, call.faults); });
}

}  // namespace ixa::cpu::IXA_TIER::index_key
