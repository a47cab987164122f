// Copies rows at any address into shared memory by cp.async of 16 bytes, reading no byte outside
// them.
//
// A row's head is its bytes before the first multiple of 16, and its body is the rest. The body's
// whole chunks are copied to where the row belongs. The head goes to registers, and so does the
// tail, which is what the chunks leave. Once they have landed, a lane adds the tail and shifts the
// body in place to make room for the head.
//
// cp.async could copy a part of a chunk, but compute-sanitizer takes that for a read of all of it.
#pragma once

#include "impl/cuda/ptx/copy.cuh"

namespace ixa::cuda {

inline constexpr int kChunkBytes = 16;

__device__ __forceinline__ int head_bytes(const std::byte* row) {
  return -static_cast<int>(reinterpret_cast<uintptr_t>(row)) & (kChunkBytes - 1);
}

struct RowBody {
  const std::byte* data;
  int bytes;

  // A null row has none.
  __device__ __forceinline__ static RowBody of(const std::byte* row, int bytes) {
    return {row + head_bytes(row), row != nullptr ? bytes - head_bytes(row) : 0};
  }

  // Starts copying the chunk at `offset`, or zeros unless it is whole.
  __device__ __forceinline__ void copy_chunk(uint32_t to, int offset) const {
    copy16_async(to, data + offset, bytes - offset >= kChunkBytes);
  }
};

class RowTail {
 public:
  // Starts the loads, which are the tail's aligned pieces of 8, 4, 2 and 1 bytes. A null row has
  // none.
  __device__ __forceinline__ RowTail(const std::byte* row, int bytes) {
    const RowBody body = RowBody::of(row, bytes);
    body_bytes_ = max(body.bytes, 0);
    if (has(8)) eight_ = __ldca(reinterpret_cast<const uint2*>(body.data + (body_bytes_ & -16)));
    if (has(4)) four_ = __ldca(reinterpret_cast<const uint32_t*>(body.data + (body_bytes_ & -8)));
    if (has(2)) two_ = __ldca(reinterpret_cast<const uint16_t*>(body.data + (body_bytes_ & -4)));
    if (has(1)) one_ = __ldca(reinterpret_cast<const uint8_t*>(body.data + (body_bytes_ & -2)));
  }

  // For a caller that has no registers for the tail until later.
  __device__ __forceinline__ static void prefetch(const std::byte* row, int bytes) {
    if (row != nullptr) prefetch_line(row + bytes - 1);
  }

  // Stores its chunk of the body, followed by zeros, if that is one of first..end - 1.
  template <typename Address>
  __device__ __forceinline__ void store(int first, int end, Address address) const {
    const int chunk = body_bytes_ / kChunkBytes;
    if (!has(kChunkBytes - 1) || chunk < first || chunk >= end) return;
    const uint32_t word = has(2) ? two_ | one_ << 16 : one_;
    const uint2 pair = has(4) ? uint2{four_, word} : uint2{word, 0};
    store16_shared(address(chunk), has(8) ? uint4{eight_.x, eight_.y, pair.x, pair.y}
                                          : uint4{pair.x, pair.y, 0, 0});
  }

 private:
  __device__ __forceinline__ bool has(int pieces) const { return (body_bytes_ & pieces) != 0; }

  int body_bytes_;
  uint2 eight_ = {};
  uint32_t four_ = 0;
  uint32_t two_ = 0;
  uint32_t one_ = 0;
};

class RowHead {
 public:
  RowHead() = default;
  // Starts the loads, which are the head's aligned pieces of 1, 2, 4 and 8 bytes.
  __device__ __forceinline__ RowHead(const std::byte* row, int bytes) : size_(head_bytes(row)) {
    if (bytes < kChunkBytes) [[unlikely]] {
      load_short_row(row, bytes);
      return;
    }
    if ((size_ & 1) != 0) one_ = __ldca(reinterpret_cast<const uint8_t*>(row));
    if ((size_ & 2) != 0) two_ = __ldca(reinterpret_cast<const uint16_t*>(row + (size_ & 1)));
    if ((size_ & 4) != 0) four_ = __ldca(reinterpret_cast<const uint32_t*>(row + (size_ & 3)));
    if ((size_ & 8) != 0) eight_ = __ldca(reinterpret_cast<const uint2*>(row + (size_ & 7)));
  }

  // Turns chunks first..end - 1 of the body into those of the row. address(i) gives chunk i's.
  // The whole warp calls it, after a wait for its copies, and several lanes may share a row.
  // With kVaried, the rows' heads are expected to differ, and lanes do not branch on them.
  template <bool kVaried = false, typename Address>
  __device__ __forceinline__ void restore(const RowTail& tail, int first, int end,
                                          Address address) const {
    __syncwarp();
    tail.store(first, end, address);
    __syncwarp();
    if (size_ == 0) end = 0;
    const uint4 before = first > 0 && first < end ? load16_shared(address(first - 1)) : as_chunk();
    __syncwarp();
    if (first >= end) return;
    if constexpr (kVaried) {
      shift<-1>(before, first, end, address);
    } else if (size_ < 8) {
      size_ < 4 ? shift<0>(before, first, end, address) : shift<1>(before, first, end, address);
    } else {
      size_ < 12 ? shift<2>(before, first, end, address) : shift<3>(before, first, end, address);
    }
  }

 private:
  // For a head of kWords whole words, or with -1 of any. A chunk is read while the one before it is
  // shifted.
  template <int kWords, typename Address>
  __device__ __forceinline__ void shift(uint4 before, int first, int end, Address address) const {
    uint32_t at = address(first);
    uint4 chunk = load16_shared(at);
#pragma unroll 1
    for (int i = first + 1;; ++i) {
      uint32_t words[] = {before.x, before.y, before.z, before.w,
                          chunk.x,  chunk.y,  chunk.z,  chunk.w};
      const int whole = kWords < 0 ? size_ / 4 : kWords;
#pragma unroll
      for (int j = 7; j >= 2; --j) words[j] = (whole & 2) != 0 ? words[j - 2] : words[j];
#pragma unroll
      for (int j = 7; j >= 3; --j) words[j] = (whole & 1) != 0 ? words[j - 1] : words[j];
      const auto word = [&](int j) {
        return __funnelshift_l(words[3 + j], words[4 + j], 8 * size_);
      };
      const uint32_t to = at;
      before = chunk;
      at = address(i);
      if (i < end) chunk = load16_shared(at);
      store16_shared(to, {word(0), word(1), word(2), word(3)});
      if (i >= end) return;
    }
  }

  // It may end within its head.
  __device__ __forceinline__ void load_short_row(const std::byte* row, int bytes) {
    uint64_t eight = 0;
#pragma unroll 1
    for (int i = 0; i < min(size_, bytes); ++i) {
      const uint32_t byte = load<uint8_t>(row + i);
      if (i >= (size_ & 7)) {
        eight |= uint64_t{byte} << 8 * (i - (size_ & 7));
      } else if (i >= (size_ & 3)) {
        four_ |= byte << 8 * (i - (size_ & 3));
      } else if (i >= (size_ & 1)) {
        two_ |= byte << 8 * (i - (size_ & 1));
      } else {
        one_ = byte;
      }
    }
    eight_ = bits_as<uint2>(eight);
  }

  // With the head at its end.
  __device__ __forceinline__ uint4 as_chunk() const {
    const uint32_t word = (size_ & 2) != 0 ? one_ << 8 | two_ << 16 : one_ << 24;
    const uint2 pair = (size_ & 4) != 0 ? uint2{word, four_} : uint2{0, word};
    return (size_ & 8) != 0 ? uint4{pair.x, pair.y, eight_.x, eight_.y}
                            : uint4{0, 0, pair.x, pair.y};
  }

  int size_ = 0;
  uint32_t one_ = 0;
  uint32_t two_ = 0;
  uint32_t four_ = 0;
  uint2 eight_ = {};
};

}  // namespace ixa::cuda
