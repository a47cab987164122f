#pragma once

#include "impl/core/views.h"
#include "impl/ops/dispatch.h"

namespace ixa {

struct GroupToken {
  int64_t request = -1;
  int64_t position = -1;

  IXA_INLINE bool operator==(const GroupToken& other) const {
    return request == other.request && position == other.position;
  }
};

template <typename Byte>
struct TokenRowsOf {
  Byte* value = nullptr;
  Byte* gate = nullptr;
};

// The D numbers of each tensor that one term reads. `value` is null if the term is left out.
struct EntryTerm {
  const std::byte* value = nullptr;
  const std::byte* gate = nullptr;
  const std::byte* bias = nullptr;
};

// An entry is a softmax over terms(), in the order of their positions.
struct CompressParams {
  static constexpr Tier kTopCpuTier = Tier::kAvx512;
  static constexpr int kMaxRatio = 65536;

  int64_t tokens = 0;  // T
  int dim = 0;         // D
  Divisor ratio;       // m
  bool overlap = false;
  Rows value;
  Rows gate;
  Rows bias;
  IntVector positions;
  IntVector row_requests;
  IntTable state_table;
  Divisor state_span;  // kMaxContext where column 0 serves every position.
  Divisor state_rows;  // S
  int64_t state_pages = 0;

  OutRows out;
  OutRows value_state;
  OutRows gate_state;  // Present with `gate`.

  bool empty() const { return tokens == 0; }
  IXA_INLINE int width() const { return overlap ? 2 * dim : dim; }
  IXA_INLINE int terms() const { return static_cast<int>(ratio.value) * (overlap ? 2 : 1); }

  // Admitted positions fit 32 bits, in which a GPU divides several times faster.
  IXA_INLINE static uint32_t quotient(int64_t position, const Divisor& by) {
    const auto narrow = static_cast<uint32_t>(position);
    return by.shift >= 0 ? narrow >> by.shift : narrow / static_cast<uint32_t>(by.value);
  }
  IXA_INLINE static uint32_t remainder(int64_t position, const Divisor& by) {
    return static_cast<uint32_t>(position - quotient(position, by) * by.value);
  }

  // As the caller gave it. Rows outside the call have a position of -1.
  IXA_INLINE GroupToken token_at(int64_t row) const {
    if (row < 0 || row >= tokens) return {};
    const FetchedInt fetched[] = {row_requests.fetch(row), positions.fetch(row)};
    return {fetched[0].value(), fetched[1].value()};
  }

  // Whether the row is neither padding nor a fault. Only such a token may go to the rules below.
  IXA_INLINE bool admits(GroupToken token, int64_t row, const Faults& faults) const {
    return token.position >= 0 &&
           faults.in_range(token.request, state_table.rows, Fault::kRequest, row) &&
           faults.in_range(token.position, kMaxContext, Fault::kPosition, row);
  }

  IXA_INLINE bool closes_group(GroupToken token) const {
    return remainder(token.position + 1, ratio) == 0;
  }

  // Where the states hold a token, or nulls. Faults name `row`.
  IXA_INLINE TokenRowsOf<std::byte> in_states(GroupToken token, int64_t row,
                                              const Faults& faults) const {
    const int64_t column = quotient(token.position, state_span);
    if (!faults.in_range(column, state_table.columns, Fault::kPosition, row)) return {};
    const int64_t page = state_table.row(token.request)[column];
    if (!faults.in_range(page, state_pages, Fault::kPage, row)) return {};
    const int64_t within = remainder(token.position, state_rows);
    return {value_state.row(page, within), gate_state.row(page, within)};
  }

  // Where a row's token is saved, or nulls. A later token of its column may take its place.
  IXA_INLINE TokenRowsOf<std::byte> save_target(int64_t row, const Faults& faults) const {
    const GroupToken token = token_at(row);
    const GroupToken later = token_at(row + state_rows.value);
    if (!admits(token, row, faults)) return {};
    const bool replaced =
        later == GroupToken{token.request, token.position + state_rows.value} &&
        quotient(later.position, state_span) == quotient(token.position, state_span);
    return replaced ? TokenRowsOf<std::byte>{} : in_states(token, row, faults);
  }

  // Term `i` of the entry that `closer` closes at `row`.
  IXA_INLINE EntryTerm term(int64_t row, GroupToken closer, int i, const Faults& faults) const {
    const int distance = terms() - 1 - i;
    const GroupToken wanted = {closer.request, closer.position - distance};
    if (wanted.position < 0) return {};
    TokenRowsOf<const std::byte> rows;
    if (token_at(row - distance) == wanted) {
      rows = {value.row(row - distance), gate.row(row - distance)};
    } else {
      const TokenRowsOf<std::byte> saved = in_states(wanted, row, faults);
      if (saved.value == nullptr) return {};
      rows = {saved.value, saved.gate};
    }
    return term_in(rows, i);
  }

  // Term `i`, given the rows of its token.
  IXA_INLINE EntryTerm term_in(TokenRowsOf<const std::byte> rows, int i) const {
    const int second_half = i >= ratio.value ? 1 : 0;
    const auto from_column = [&](const std::byte* start, const Rows& of) {
      return start + second_half * dim * size_of(of.dtype);
    };
    return {from_column(rows.value, value), gate ? from_column(rows.gate, gate) : nullptr,
            bias ? from_column(bias.row(i - second_half * ratio.value), bias) : nullptr};
  }
};

IXA_DECLARE_KERNELS(compress, CompressParams)

}  // namespace ixa
