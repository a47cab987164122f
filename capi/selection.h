// The arguments that topk and index_select have in common.
#pragma once

#include "capi/signature.h"
#include "impl/ops/topk/params.h"

namespace ixa::capi {

template <typename Args>
void check_blocks(Signature& s, const Args& a, Size& R, TopkParams& p) {
  require(a.candidates == nullptr || a.blocks == nullptr,
          "candidates: expected either it or blocks, got both");
  Size c = Size::context("c");
  p.candidates = s.optional("candidates", a.candidates, kInts, {R, c}).int_table();
  p.blocks = s.optional("blocks", a.blocks, kInt32, {R, c}).template out_table<int32_t>();
  p.keep_blocks = static_cast<int>(bounded("keep_blocks", a.keep_blocks, 0, kMaxContext));
  require(p.keep_blocks == 0 || p.blocks, "keep_blocks: it needs blocks");
  if (!p.candidates && !p.blocks) {
    return require(a.block_size == 0, "block_size: it needs blocks or candidates");
  }
  require(a.block_size != 0, "block_size: blocks and candidates need it: the scores in a block");
  p.block_size = Divisor::of(bounded("block_size", a.block_size, 1, kMaxContext));
}

template <typename Args>
TopkParams check_selection(Signature& s, const Args& a, Size& R, Dtypes values) {
  Size k = Size::context("k").fix("k", a.k);
  TopkParams p;
  p.rows = R.value;
  p.k = k.narrow();
  p.prefer_large = choice("tie_break", a.tie_break, 2) != 0;
  p.drop_neg_inf = flag("drop_neg_inf", a.drop_neg_inf);
  p.map.offsets = s.optional("offsets", a.offsets, kInts, {R}).ints();
  p.indices = s.optional("indices", a.indices, kInt32, {R, k}).template out_table<int32_t>();
  p.slots = s.optional("slots", a.slots, kInt32, {R, k}).template out_table<int32_t>();
  p.values = s.optional("values", a.values, values, {R, k}).out_rows();
  check_blocks(s, a, R, p);
  require(p.indices || p.slots || p.values || p.blocks,
          "outputs: expected indices, slots or values, or else blocks");
  require(!p.slots || a.page_table != nullptr || p.map.offsets,
          "slots: it needs page_table or offsets");
  return p;
}

// A table that row_requests indexes, or else the rows themselves.
inline IntTable check_page_table(Signature& s, const DLTensor* table, const DLTensor* row_requests,
                                 const Size& R) {
  Size B = Size::any("B"), Wp = Size::context("Wp");
  if (row_requests == nullptr) B.minimum = R.value;
  require(row_requests == nullptr || table != nullptr, "row_requests: it needs page_table");
  return s.optional("page_table", table, kInts, {B, Wp}).int_table();
}

inline Divisor page_size(int64_t value) {
  require(value != 0,
          "page_size: page_table needs it: the tokens in a page, or 1 for a table of slots");
  return Divisor::of(bounded("page_size", value, 1, kMaxContext));
}

}  // namespace ixa::capi
