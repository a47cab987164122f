// impl/cpu/products/amx.h's instructions on plain AVX-512, so that the AMX tier is tested without
// AMX. Like the processor, they stop the program if a thread uses tiles that it has not configured.
#pragma once

#include "tests/emulation/bf16_instructions.h"

namespace ixa::cpu::amx {

struct TileRegisters {
  bool configured = false;
  Floats tiles[8][kLanes] = {};
};

inline thread_local TileRegisters tile_registers;

inline Floats* rows_of_tile(int tile) {
  if (!tile_registers.configured) __builtin_trap();
  return tile_registers.tiles[tile];
}

inline bool obtain_tiles() { return true; }
inline void configure_tiles() { tile_registers = {true}; }
inline void release_tiles() { tile_registers.configured = false; }

template <int kTile>
void zero_tile() {
  for (int i = 0; i < kLanes; ++i) rows_of_tile(kTile)[i] = Floats{};
}

template <int kTile>
void load_tile(const float* from, int64_t stride) {
  for (int i = 0; i < kLanes; ++i) rows_of_tile(kTile)[i] = load_vector(from + i * stride);
}

template <int kTile>
void stream_tile(const float* from, int64_t stride) {
  load_tile<kTile>(from, stride);
}

template <int kTile>
void store_tile(void* to, int64_t stride) {
  for (int i = 0; i < kLanes; ++i) store(bytes_of(to) + 4 * i * stride, rows_of_tile(kTile)[i]);
}

// The first and the second numbers of the pairs are summed apart, as in Intel's pseudocode.
inline void multiply_tiles(Floats* sums, const Floats* left, const Floats* right) {
  Floats columns[kLanes][2];
  for (int d = 0; d < kLanes; ++d) {
    for (int which = 0; which < 2; ++which) columns[d][which] = half(right[d], which);
  }
  for (int i = 0; i < kLanes; ++i) {
    Floats partial[2] = {};
    for (int which = 0; which < 2; ++which) {
      const Floats row = half(left[i], which);
      for (int d = 0; d < kLanes; ++d) {
        partial[which] = multiply_add(splat(row[d]), columns[d][which], partial[which]);
      }
    }
    sums[i] = without_subnormals(sums[i] + (partial[0] + partial[1]));
  }
}

template <int kSums, int kLeft, int kRight>
void multiply_tiles() {
  multiply_tiles(rows_of_tile(kSums), rows_of_tile(kLeft), rows_of_tile(kRight));
}

}  // namespace ixa::cpu::amx
