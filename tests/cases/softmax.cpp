#include "cases/softmax.h"

#include <algorithm>
#include <cmath>

namespace ixa_test {
namespace {

// The bound on error / reference is for norms over many numbers, so it is applied to each row, and
// to the whole output, that has this many. One head alone gets a multiple of it.
constexpr int64_t kManyNumbers = 512;
constexpr double kSingleHeadFactor = 3;

double error_bound(Type type) {
  if (type == kBf16) return 5e-3;
  return type == kF16 ? 1e-3 : 1e-5;
}

struct Norms {
  double squared_error = 0;
  double squared_reference = 0;
  int64_t numbers = 0;

  void add(const Norms& other) {
    squared_error += other.squared_error;
    squared_reference += other.squared_reference;
    numbers += other.numbers;
  }
  // What rounding to subnormal numbers may add.
  double underflow(Type type) const {
    return std::max(smallest(type), 1e-37) * std::sqrt(static_cast<double>(numbers));
  }
  void require_within_bound(const std::string& where, Type type) const {
    const double allowed = error_bound(type) * std::sqrt(squared_reference) + underflow(type);
    if (numbers < kManyNumbers || std::sqrt(squared_error) <= allowed) return;
    fail("the relative error of ", where, " is ", std::sqrt(squared_error / squared_reference),
         ", above ", error_bound(type));
  }
};

std::string logit_complaint(const char* name, const Tensor& got, int64_t row, int64_t head,
                            double expected) {
  if (!got || is_close(got.real(row, head), expected, 1e-3 + 1e-5 * std::abs(expected))) return {};
  return text(name, "[", row, ", ", head, "] is ", got.real(row, head), ", expected ", expected,
              ". ");
}

std::string out_complaint(const Reals& got, const Attended& expected, Type type, int64_t row,
                          int64_t head, Norms& norms) {
  int64_t worst = 0;
  for (int64_t i = 0; i < length(got); ++i) {
    const double error = got[i] - expected.out[i];
    norms.add({error * error, expected.out[i] * expected.out[i], 1});
    if (std::isnan(error) || std::abs(error) > std::abs(got[worst] - expected.out[worst]))
      worst = i;
  }
  const double size = std::max(std::sqrt(norms.squared_reference), expected.usual_norm);
  const double error = std::sqrt(norms.squared_error);
  const bool has_keys = expected.lse > -kInf;
  const double allowed = kSingleHeadFactor * error_bound(type) * size + norms.underflow(type);
  if (error <= (has_keys ? allowed : 0)) return {};
  return text("out[", row, ", ", head, ", ", worst, "] is ", got[worst], ", expected ",
              expected.out[worst], "; the head's relative error is ", error / size, ". ");
}

// A NaN that the head sees must reach every number that depends on it.
std::string nan_complaint(const Reals& got, const Attended& expected, int64_t row, int64_t head) {
  for (int64_t i = 0; i < length(got); ++i) {
    if (!std::isnan(expected.out[i]) || std::isnan(got[i])) continue;
    return text("out[", row, ", ", head, ", ", i, "] is ", got[i], ", expected NaN. ");
  }
  return {};
}

bool is_finite(const Reals& numbers) {
  return std::isfinite(dot(numbers.data(), numbers.data(), length(numbers)));
}

}  // namespace

Attended attend(const Reals& logits, int64_t value_dim, double sink,
                const std::function<void(int64_t, double*)>& value) {
  Attended result = {.out = Reals(value_dim)};
  if (logits.empty()) return result;
  result.max_logit = *std::max_element(logits.begin(), logits.end());
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - result.max_logit);
  result.lse = result.max_logit + std::log(sum);
  const double denominator = sum + std::exp(sink - result.max_logit);
  Reals numbers(value_dim);
  double squared_norm = 0;
  for (int64_t j = 0; j < length(logits); ++j) {
    const double weight = std::exp(logits[j] - result.max_logit) / denominator;
    value(j, numbers.data());
    for (int64_t i = 0; i < value_dim; ++i) result.out[i] += weight * numbers[i];
    squared_norm += weight * weight * dot(numbers.data(), numbers.data(), value_dim);
  }
  result.usual_norm = std::sqrt(squared_norm);
  return result;
}

void AttentionOutputs::verify_rows(
    const Outcome& outcome, const Ints& rows, int64_t multiply_adds,
    const std::function<Attended(int64_t, int64_t)>& reference) const {
  const Tensor got = outcome[out];
  const Tensor got_lse = outcome[lse];
  const Tensor got_max_logits = outcome[max_logits];
  const int64_t heads = (out ? out : lse).shape[1];
  const int64_t width = out ? out.width() : 0;
  const int64_t count = length(rows) * heads;
  const int64_t interval = sampling_interval(*outcome.device, multiply_adds);
  std::vector<std::string> complaints(count);
  std::vector<Norms> norms(count);
#pragma omp parallel for schedule(guided) if (multiply_adds > 500'000)
  for (int64_t i = 0; i < count; ++i) {
    const int64_t row = rows[i / heads];
    const int64_t head = i % heads;
    Reals numbers(width);
    if (out) load_row(out.type, got.at(row, head), width, numbers.data());
    const bool sampled = i % interval == 0 || i == count - 1;
    const bool has_lse = !lse || !std::isnan(got_lse.real(row, head));
    if (!sampled && has_lse && is_finite(numbers)) continue;
    const Attended expected = reference(row, head);
    if (!is_finite(expected.out)) {
      complaints[i] = nan_complaint(numbers, expected, row, head);
      continue;
    }
    if (out) complaints[i] = out_complaint(numbers, expected, out.type, row, head, norms[i]);
    complaints[i] += logit_complaint("lse", got_lse, row, head, expected.lse) +
                     logit_complaint("max_logits", got_max_logits, row, head, expected.max_logit);
  }
  require_no_complaints(complaints, "heads (not all were compared)");
  Norms whole;
  for (int64_t r = 0; r < length(rows); ++r) {
    Norms row;
    for (int64_t head = 0; head < heads; ++head) row.add(norms[r * heads + head]);
    if (width >= 64) row.require_within_bound(text("row ", rows[r]), out.type);
    whole.add(row);
  }
  whole.require_within_bound("out", out.type);
}

}  // namespace ixa_test
