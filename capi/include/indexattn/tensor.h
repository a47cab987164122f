/** Inline helpers that describe a pointer and a shape as a DLTensor. They own and copy nothing. */
#ifndef INDEXATTN_TENSOR_H_
#define INDEXATTN_TENSOR_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

static inline DLDevice ixa_cpu(void) {
  const DLDevice device = {kDLCPU, 0};
  return device;
}

static inline DLDevice ixa_cuda(int32_t ordinal) {
  const DLDevice device = {kDLCUDA, ordinal};
  return device;
}

static inline DLDataType ixa_dtype(DLDataTypeCode code, uint8_t bits) {
  const DLDataType dtype = {(uint8_t)code, bits, 1};
  return dtype;
}

#define IXA_FLOAT32 ixa_dtype(kDLFloat, 32)
#define IXA_FLOAT16 ixa_dtype(kDLFloat, 16)
#define IXA_BFLOAT16 ixa_dtype(kDLBfloat, 16)
#define IXA_FP8 ixa_dtype(kDLFloat8_e4m3fn, 8)
#define IXA_INT32 ixa_dtype(kDLInt, 32)
#define IXA_INT64 ixa_dtype(kDLInt, 64)
#define IXA_UINT8 ixa_dtype(kDLUInt, 8)

/* Private. DLTensor's pointers are not const, and a direct cast would trip -Wcast-qual. */
static inline void* ixa_without_const_(const void* pointer) {
  return (void*)(uintptr_t)pointer; /* NOLINT(performance-no-int-to-ptr) */
}

/** A tensor with `strides` in elements. It points to `shape` and `strides`, so they must last. */
static inline DLTensor ixa_tensor_strided(const void* data, DLDevice device, DLDataType dtype,
                                          int32_t ndim, const int64_t* shape,
                                          const int64_t* strides) {
  void* const numbers = ixa_without_const_(data);
  int64_t* const sizes = (int64_t*)ixa_without_const_(shape);
  int64_t* const steps = (int64_t*)ixa_without_const_(strides);
  const DLTensor tensor = {numbers, device, ndim, dtype, sizes, steps, 0};
  return tensor;
}

/**
 * A compact row-major tensor. It points to `shape`, so that must last. Its strides are NULL, which
 * this library accepts. DLPack forbids that from 1.2 on, so give other libraries a strided one.
 */
static inline DLTensor ixa_tensor(const void* data, DLDevice device, DLDataType dtype, int32_t ndim,
                                  const int64_t* shape) {
  /* NOLINTNEXTLINE(modernize-use-nullptr): this is C. */
  return ixa_tensor_strided(data, device, dtype, ndim, shape, NULL);
}

/** The bytes of a compact tensor. */
static inline int64_t ixa_tensor_bytes(const DLTensor* tensor) {
  int64_t bytes = (tensor->dtype.bits * tensor->dtype.lanes + 7) / 8;
  for (int32_t i = 0; i < tensor->ndim; ++i) bytes *= tensor->shape[i];
  return bytes;
}

#endif
