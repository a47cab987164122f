// sm_90a: asynchronous products by a warpgroup, 64 x kN at a time, summed in fp32.
//
// Warp w of the group holds rows 16w..16w + 15. d[4i..4i + 3] is the 16 x 8 tile of columns
// 8i..8i + 7, and a register operand is a 16 x 16 tile, both laid out as in mma.cuh.
#pragma once

#include "impl/core/numbers.h"

namespace ixa::cuda {

inline constexpr int kWarpgroup = 128;

// An operand in shared memory, made of panels: rows of 128 bytes, swizzled() from a 1024-byte
// boundary. If the rows run along K, a step in K adds its 32 bytes to `address`. If the operand is
// transposed (rows run along M or N), a step adds 16 rows, and the next 64 of M or N lie
// `panel_bytes` further on.
struct SharedOperand {
  uint64_t descriptor;

  __device__ __forceinline__ static SharedOperand at(uint32_t address, uint32_t panel_bytes = 16) {
    constexpr uint64_t kEightRows = uint64_t{1024 / 16} << 32;
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    return {kSwizzle128 | kEightRows | (panel_bytes / 16) << 16 | (address & 0x3ffff) / 16};
  }
  // An operand of just one step along K, unswizzled: two 16-byte chunks a row, at step_offset().
  __device__ __forceinline__ static SharedOperand step_at(uint32_t address) {
    return {uint64_t{256 / 16} << 32 | (128 / 16) << 16 | (address & 0x3ffff) / 16};
  }
  __device__ __forceinline__ static int step_offset(int row, int chunk) {
    return row / 8 * 256 + chunk * 128 + row % 8 * 16;
  }
  // The same, hidden from the compiler, which would otherwise build each sum from its fields again.
  __device__ __forceinline__ SharedOperand opaque() const {
    auto low = static_cast<uint32_t>(descriptor);
    asm("" : "+r"(low));
    return {(descriptor & 0xffffffff00000000) | low};
  }
  // The address field never carries, so only the low word changes.
  __device__ __forceinline__ SharedOperand operator+(int bytes) const {
    return {(descriptor & 0xffffffff00000000) | (static_cast<uint32_t>(descriptor) + bytes / 16)};
  }
};

// Before the first product, and after other instructions have written its registers.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most kPending committed groups are still running. Then pin() what they wrote.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of these registers across this point.
template <int kCount>
__device__ __forceinline__ void pin(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

// clang-format off
#define IXA_D4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define IXA_D8(i) IXA_D4(i), IXA_D4((i) + 4)
#define IXA_D16(i) IXA_D8(i), IXA_D8((i) + 8)
#define IXA_D32(i) IXA_D16(i), IXA_D16((i) + 16)
#define IXA_D64(i) IXA_D32(i), IXA_D32((i) + 32)
#define IXA_D128(i) IXA_D64(i), IXA_D64((i) + 64)
#define IXA_TEN(p) ",%" #p "0,%" #p "1,%" #p "2,%" #p "3,%" #p "4,%" #p "5,%" #p "6,%" #p "7,%" #p "8,%" #p "9"
#define IXA_R8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define IXA_R16 IXA_R8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define IXA_R32 IXA_R16 ",%16,%17,%18,%19" IXA_TEN(2) ",%30,%31"
#define IXA_R64 IXA_R32 ",%32,%33,%34,%35,%36,%37,%38,%39" IXA_TEN(4) IXA_TEN(5) ",%60,%61,%62,%63"
#define IXA_R128 IXA_R64 ",%64,%65,%66,%67,%68,%69" IXA_TEN(7) IXA_TEN(8) IXA_TEN(9) IXA_TEN(10) \
  IXA_TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127"

// o0..o6 are the numbers of the operands that follow the `count` accumulators.
#define IXA_WGMMA_SHARED(shape, count, o0, o1, o2, o3)                                             \
  asm volatile("{\n.reg .pred keep;\nsetp.ne.b32 keep, %" #o2 ", 0;\n"                             \
               "wgmma.mma_async.sync.aligned." shape " {" IXA_R##count "}, %" #o0 ", %" #o1        \
               ", keep, 1, 1, 0, %" #o3 ";\n}"                                                     \
               : IXA_D##count(0)                                                                   \
               : "l"(a.descriptor), "l"(b.descriptor), "r"(int{accumulate}),                       \
                 "n"(int{kTransposeB}))
#define IXA_WGMMA_REGISTERS(shape, count, o0, o1, o2, o3, o4, o5, o6)                              \
  asm volatile("{\n.reg .pred keep;\nsetp.ne.b32 keep, %" #o5 ", 0;\n"                             \
               "wgmma.mma_async.sync.aligned." shape " {" IXA_R##count "}, {%" #o0 ", %" #o1       \
               ", %" #o2 ", %" #o3 "}, %" #o4 ", keep, 1, 1, %" #o6 ";\n}"                         \
               : IXA_D##count(0)                                                                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor),                    \
                 "r"(int{accumulate}), "n"(int{kTransposeB}))
#define IXA_DEFINE_WGMMA(n, count, o0, o1, o2, o3, o4, o5, o6)                                     \
  template <DType kType, bool kTransposeB = false>                                                 \
  __device__ __forceinline__ void wgmma(float (&d)[count], SharedOperand a, SharedOperand b,       \
                                        bool accumulate) {                                         \
    if constexpr (kType == DType::kBF16) {                                                         \
      IXA_WGMMA_SHARED("m64n" #n "k16.f32.bf16.bf16", count, o0, o1, o2, o3);                      \
    } else {                                                                                       \
      IXA_WGMMA_SHARED("m64n" #n "k16.f32.f16.f16", count, o0, o1, o2, o3);                        \
    }                                                                                              \
  }                                                                                                \
  template <DType kType, bool kTransposeB = false>                                                 \
  __device__ __forceinline__ void wgmma(float (&d)[count], const uint32_t (&a)[4],                 \
                                        SharedOperand b, bool accumulate) {                        \
    if constexpr (kType == DType::kBF16) {                                                         \
      IXA_WGMMA_REGISTERS("m64n" #n "k16.f32.bf16.bf16", count, o0, o1, o2, o3, o4, o5, o6);       \
    } else {                                                                                       \
      IXA_WGMMA_REGISTERS("m64n" #n "k16.f32.f16.f16", count, o0, o1, o2, o3, o4, o5, o6);         \
    }                                                                                              \
  }

// d = a * b, plus d if `accumulate`, over 16 of K. The size of d gives kN.
IXA_DEFINE_WGMMA(16, 8, 8, 9, 10, 11, 12, 13, 14)
IXA_DEFINE_WGMMA(32, 16, 16, 17, 18, 19, 20, 21, 22)
IXA_DEFINE_WGMMA(64, 32, 32, 33, 34, 35, 36, 37, 38)
IXA_DEFINE_WGMMA(128, 64, 64, 65, 66, 67, 68, 69, 70)
IXA_DEFINE_WGMMA(256, 128, 128, 129, 130, 131, 132, 133, 134)

#define IXA_DEFINE_WGMMA_FP8(n, count, o0, o1, o2)                                                 \
  __device__ __forceinline__ void wgmma_fp8(float (&d)[count], SharedOperand a, SharedOperand b,   \
                                            bool accumulate) {                                     \
    asm volatile("{\n.reg .pred keep;\nsetp.ne.b32 keep, %" #o2 ", 0;\n"                           \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" IXA_R##count "}, %"  \
                 #o0 ", %" #o1 ", keep, 1, 1;\n}"                                                  \
                 : IXA_D##count(0)                                                                 \
                 : "l"(a.descriptor), "l"(b.descriptor), "r"(int{accumulate}));                    \
  }

// The same for fp8, over 32 of K. The hardware keeps about 14 bits of the sum.
IXA_DEFINE_WGMMA_FP8(64, 32, 32, 33, 34)
IXA_DEFINE_WGMMA_FP8(128, 64, 64, 65, 66)

enum class Fp8 { kE4m3, kE5m2 };

#define IXA_WGMMA_FP8_REGISTERS(shape, count, o0, o1, o2, o3, o4, o5)                              \
  asm volatile("{\n.reg .pred keep;\nsetp.ne.b32 keep, %" #o5 ", 0;\n"                             \
               "wgmma.mma_async.sync.aligned." shape " {" IXA_R##count "}, {%" #o0 ", %" #o1       \
               ", %" #o2 ", %" #o3 "}, %" #o4 ", keep, 1, 1;\n}"                                   \
               : IXA_D##count(0)                                                                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor),                    \
                 "r"(int{accumulate}))
#define IXA_DEFINE_WGMMA_FP8_REGISTERS(n, count, o0, o1, o2, o3, o4, o5)                           \
  template <Fp8 kType>                                                                             \
  __device__ __forceinline__ void wgmma_fp8(float (&d)[count], const uint32_t (&a)[4],             \
                                            SharedOperand b, bool accumulate) {                    \
    if constexpr (kType == Fp8::kE4m3) {                                                           \
      IXA_WGMMA_FP8_REGISTERS("m64n" #n "k32.f32.e4m3.e4m3", count, o0, o1, o2, o3, o4, o5);       \
    } else {                                                                                       \
      IXA_WGMMA_FP8_REGISTERS("m64n" #n "k32.f32.e5m2.e5m2", count, o0, o1, o2, o3, o4, o5);       \
    }                                                                                              \
  }

// Each word of `a` holds four codes where mma.cuh has a pair.
IXA_DEFINE_WGMMA_FP8_REGISTERS(32, 16, 16, 17, 18, 19, 20, 21)
IXA_DEFINE_WGMMA_FP8_REGISTERS(64, 32, 32, 33, 34, 35, 36, 37)
IXA_DEFINE_WGMMA_FP8_REGISTERS(128, 64, 64, 65, 66, 67, 68, 69)
// clang-format on

}  // namespace ixa::cuda
