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
      keys_(depth_of(shape.dim), direct_ ? 0 : kTileKeys),
      values_(kTileKeys / kPerWord, direct_ ? 0 : shape.value_dim),
      dequantised_(shape.quantised ? kLanes : 0, depth_of(shape.dim) + kLanes) {}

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

// kLanes keys and their values.
void TileProducts::pack(const std::byte* const* keys, const std::byte* const* values, DType dtype,
                        int first) {
  pack_keys(keys, dtype, shape_.dim, keys_, first, ahead_);
  pack_values(values, dtype, shape_.value_dim, values_, first, ahead_);
}

void TileProducts::start(const KeyTile& tile, const KeyTile& next) {
  const bool is_first = tile_ == nullptr;
  tile_ = &tile;
  next_ = &next;
  if (direct_) return;
  if (is_first) queue_prefetches(tile);
  queue_prefetches(next);
  const Range keys = panels_spanning(tile.present);
  for (int first = keys.begin; first < keys.end; first += kLanes) {
    if (tile.format == nullptr) {
      pack(tile.keys + first, tile.values + first, shape_.dtype, first);
      continue;
    }
    const std::byte* rows[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      ahead_.step();
      dequantise_row({tile.keys[first + i], tile.scales[first + i]}, *tile.format,
                     bytes_of(dequantised_.row(i)));
      rows[i] = bytes_of(dequantised_.row(i));
    }
    pack(rows, rows, kOperandType, first);
  }
}

void TileProducts::find_logits(const Matrix& queries, int rows, Range keys, const Matrix& logits) {
  if (!direct_) {
    multiply({queries, keys_, logits, rows, {0, depth_of(shape_.dim)}, keys}, ahead_);
  } else if constexpr (kHasDirectProducts) {
    multiply_keys(queries, rows, {tile_->keys, tile_->values, keys, shape_.dtype, shape_.dim},
                  logits);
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
