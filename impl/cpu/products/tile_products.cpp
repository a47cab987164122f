#include "impl/cpu/products/tile_products.h"

#include "impl/cpu/simd/vector.h"

namespace ixa::cpu::IXA_TIER {

Range panels_spanning(KeyMask keys) {
  Range span = {0, kTileKeys};
  const auto is_empty = [&](int first) {
    return (keys & keys_between(first, first + kPanel)) == 0;
  };
  while (span.size() > 0 && is_empty(span.begin)) span.begin += kPanel;
  while (span.size() > 0 && is_empty(span.end - kPanel)) span.end -= kPanel;
  return span;
}

TileProducts::TileProducts(const AttentionShape& shape, int rows)
    : shape_(shape),
      direct_(kHasDirectProducts && rows <= kMaxDirectRows && !shape.quantised && !shape.invariant),
      turned_(IXA_TIER_HAS(amx) && shape.quantised && rows <= TurnedLogits::row_limit(shape.dim)),
      keys_(depth_of(shape.dim), direct_ || turned_ ? 0 : kTileKeys),
      values_(kTileKeys / kPerWord, direct_ ? 0 : shape.value_dim),
      widened_(shape.quantised ? (turned_ ? kPanel : kLanes) : 0, depth_of(shape.dim) + kLanes),
      turned_logits_(shape.dim, turned_ ? rows : 0, kTileKeys) {}

void TileProducts::queue_prefetches(const KeyTile& tile) {
  const int bytes = size_of(shape_.dtype);
  const int key_bytes = tile.format != nullptr ? tile.format->data_bytes() : shape_.dim * bytes;
  const bool planes = tile.format != nullptr && tile.format->planes;
  ahead_.finish();
  for (int key = 0; key < kTileKeys; ++key) {
    if (tile.keys[key] != kZeroRow) ahead_.add(tile.keys[key], key_bytes);
    if (planes) ahead_.add(tile.scales[key], tile.format->scale_bytes());
    if (tile.values[key] != tile.keys[key]) ahead_.add(tile.values[key], shape_.value_dim * bytes);
  }
}

const std::byte* TileProducts::widen(int key, int row) {
  const KeyTile& tile = *tile_;
  std::byte* to = bytes_of(widened_.row(row));
  ahead_.step();
  if (tile.format == nullptr) {
    pack_query(tile.keys[key], shape_.dtype, shape_.dim, widened_.row(row));
  } else {
    dequantise_row({tile.keys[key], tile.scales[key]}, *tile.format, to);
    store(to + shape_.dim * size_of(kOperandType), Floats{});  // Pads it to the depth.
  }
  return to;
}

// kLanes keys and their values.
void TileProducts::pack(int first) {
  const bool quantised = tile_->format != nullptr;
  const std::byte* rows[kLanes];
  for (int i = 0; quantised && i < kLanes; ++i) rows[i] = widen(first + i, i);
  const DType dtype = quantised ? kOperandType : shape_.dtype;
  pack_keys(quantised ? rows : tile_->keys + first, dtype, shape_.dim, keys_, first, ahead_);
  pack_values(quantised ? rows : tile_->values + first, dtype, shape_.value_dim, values_, first,
              ahead_);
}

// Finds the logits of kPanel keys, and packs their values.
void TileProducts::multiply_turned(int first) {
  const std::byte* rows[kPanel];
  for (int i = 0; i < kPanel; ++i) rows[i] = widen(first + i, i);
  turned_logits_.multiply_keys(widened_, first, ahead_);
  const bool quantised = tile_->format != nullptr;
  for (int i = 0; i < kPanel; i += kLanes) {
    pack_values(quantised ? rows + i : tile_->values + first + i,
                quantised ? kOperandType : shape_.dtype, shape_.value_dim, values_, first + i,
                ahead_);
  }
}

void TileProducts::start(const Matrix& queries, const KeyTile& tile, const KeyTile& next) {
  const bool is_first = tile_ == nullptr;
  queries_ = queries;
  tile_ = &tile;
  next_ = &next;
  if (direct_) return;
  if (is_first) queue_prefetches(tile);
  queue_prefetches(next);
  const Range keys = panels_spanning(tile.present);
  if (turned_) {
    if (is_first) turned_logits_.set_queries(queries, ahead_);
    for (int first = keys.begin; first < keys.end; first += kPanel) multiply_turned(first);
  } else {
    for (int first = keys.begin; first < keys.end; first += kLanes) pack(first);
  }
}

void TileProducts::find_logits(Range rows, Range keys, const Matrix& logits) {
  const Matrix queries = queries_.from(rows.begin);
  if (turned_) {
    turned_logits_.read(rows, keys, logits);
  } else if (!direct_) {
    multiply({queries, keys_, logits, rows.size(), {0, depth_of(shape_.dim)}, keys}, ahead_);
  } else if constexpr (kHasDirectProducts) {
    multiply_keys(queries, rows.size(),
                  {tile_->keys, tile_->values, keys, shape_.dtype, shape_.dim}, logits);
  }
}

void TileProducts::add_weighted_values(const Matrix& weights, int rows, Range keys,
                                       const Matrix& sums) {
  const int dim = shape_.value_dim;
  if (!direct_) {
    const Range depth = {keys.begin / kPerWord, keys.end / kPerWord};
    multiply({weights, values_, sums, rows, depth, {0, round_up(dim, kPanel)}, true}, ahead_);
  } else if constexpr (kHasDirectProducts) {
    add_values(weights, rows, {tile_->values, next_->keys, keys, shape_.dtype, dim}, sums);
  }
}

}  // namespace ixa::cpu::IXA_TIER
