#include "impl/cpu/rows/decode.h"
#include "impl/cpu/rows/rows.h"
#include "impl/cpu/runtime/threads.h"
#include "impl/ops/kv_load/params.h"

namespace ixa::cpu::IXA_TIER::kv_load {
namespace {

void decode_row(StoredRow from, const Format& format, float* to) {
  decode_codes<1>(from, format,
                  [=](int i, const Floats(&numbers)[1]) { store_vector(to + i, numbers[0]); });
  widen_row(from.data + format.plain_offset(), DType::kBF16, format.plain_dims,
            to + format.coded_dims);
}

// From a row of floats, or from null for zeros.
void write_parts(const KvLoadParams& p, int64_t token, const std::byte* row, DType dtype) {
  const auto write = [&](int first, int count) {
    if (count == 0) return;
    std::byte* to = p.floats.at(token, first);
    if (row == nullptr) {
      memset(to, 0, count * size_of(p.floats.dtype()));
    } else {
      convert_row(row + first * size_of(dtype), dtype, count, to, p.floats.dtype());
    }
  };
  write(0, p.floats.latent_dim);
  write(p.floats.latent_dim, p.floats.rope_dim);
}

void load_token(const KvLoadParams& p, int64_t token, const Faults& faults) {
  const Format& format = p.cache.format;
  const StoredRow from = p.source(token, faults);
  if (from.data == nullptr) return write_parts(p, token, nullptr, DType::kF32);
  if (!format.quantised()) return write_parts(p, token, from.data, format.dtype());
  FloatRow row;
  decode_row(from, format, row.numbers);
  write_parts(p, token, bytes_of(row.numbers), DType::kF32);
}

}  // namespace

void run(const Call& call, const KvLoadParams& p) {
  parallel_for(call.device, p.tokens, p.tokens * (100.0 + p.floats.dims()),
               [&](int64_t token) { load_token(p, token, call.faults); });
}

}  // namespace ixa::cpu::IXA_TIER::kv_load
