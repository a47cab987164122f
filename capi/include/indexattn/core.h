/**
 * What every operator shares: statuses, contexts, launches, faults and device helpers.
 *
 * An operator `x` is `ixa_x(context, args, launch)`. `ixa_x_workspace` checks the same arguments,
 * whose data pointers may then be NULL, and gives the bytes of scratch that the call needs at
 * least and can put to use. `ixa_x_kernel` does likewise, and names the kernel that the call would
 * get with all of that scratch; a NULL pointer counts as aligned. The name lives as long as the
 * library, and may differ between releases. It starts with "general" if the kernel is not tuned.
 *
 * Structs start with `struct_size`, which the caller sets to their sizeof, with every unused field
 * zero. Fields are only ever appended. A shorter struct is zero-extended, and a longer one is
 * accepted if its unknown tail is zero.
 *
 * A `const DLTensor*` is read and a `DLTensor*` is written; an optional one may be NULL. Each
 * field's comment gives its shape, in named sizes, and its kind of element:
 *
 *   float   bfloat16, float16 or float32
 *   int     int32, int64, or uint32 read as int32's bits, so that 0xFFFFFFFF is -1
 *   fp8     float8_e4m3fn, or uint8 holding its bits
 *   bytes   uint8, int8 or float8_e4m3fn
 *
 * The sizes, and two terms:
 *
 *   B         requests
 *   R         query rows
 *   T         new tokens
 *   H         attention heads
 *   Hkv       key and value heads
 *   Hi        index heads
 *   D         the numbers in a query or a key
 *   Dv        the numbers in a value or a latent
 *   Dr        the numbers of a key that RoPE has turned, where they are kept apart
 *   r         the pairs of numbers that RoPE turns
 *   k         the keys that a row selects
 *   c         the blocks of scores that a row selects, or selects among
 *   n         the draft tokens of a request
 *   P         the tokens in a page
 *   N         the rows of a pool: of req_to_token, of flat keys, or of a source
 *   C         the positions that a row of req_to_token has room for
 *   W         the columns of scores or of a token table, one for each position
 *   Wp        the columns of a page table, one for each page
 *   M         gathered rows
 *   S         the parts that are merged
 *   position  a token's number within its request, from 0
 *   slot      a token's place in a cache: page * P + offset
 *
 * Strides are free, except that the last dimension of queries, keys, values, scores and caches is
 * contiguous. On CUDA an element must lie at a multiple of its own size. An output may not share
 * bytes with another tensor of the call. Where a field allows pinned host memory, a CUDA call takes
 * it as kDLCUDAHost or kDLCPU.
 *
 * A negative length, start, id, position, page or slot is padding and no error. One that is too
 * large has the same effect (a length is cut), and is reported as a fault.
 */
#ifndef INDEXATTN_CORE_H_
#define INDEXATTN_CORE_H_

#include <dlpack/dlpack.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define IXA_API __attribute__((visibility("default")))

#define IXA_VERSION_MAJOR 0
#define IXA_VERSION_MINOR 1
#define IXA_VERSION_PATCH 0

/* A call past one of these limits is refused with IXA_UNSUPPORTED. */
#define IXA_MAX_ROWS 2147483647    /**< B, R, M, and the T of a store. */
#define IXA_MAX_CONTEXT 1073741824 /**< The keys of one row, k, P, and extend_attention's T. */
#define IXA_MAX_HEADS 4096         /**< H and Hi. */
#define IXA_MAX_HEAD_DIM 1024      /**< The numbers in one query, key or value. */
#define IXA_MAX_GATHER_SOURCES 8   /**< The tensors of one gather_rows. */

/** 0 or 1. */
typedef int32_t ixa_bool;

/** What a call returns. Unless it is IXA_OK, ixa_last_error() has the reason. */
typedef int32_t ixa_status;
enum {
  IXA_OK = 0,
  IXA_INVALID_ARGUMENT = 1, /**< A value, shape, stride or device is wrong. Nothing was written. */
  IXA_INVALID_DTYPE = 2,    /**< A tensor has the wrong element type. Nothing was written. */
  IXA_UNSUPPORTED = 3,      /**< The call is past a limit. Nothing was written. */
  IXA_FAULT = 4,            /**< Tensor contents were out of range. The sound rows are right. */
  IXA_OUT_OF_MEMORY = 5,    /**< An allocation failed. */
  IXA_DEVICE_UNAVAILABLE = 6, /**< There is no such GPU, no driver, or no CUDA in this build. */
  IXA_DEVICE_ERROR = 7,       /**< The CUDA runtime reported an error. */
  IXA_INTERNAL_ERROR = 8      /**< A bug in this library. */
};

/** The message of this thread's last failed call. It is valid until the next failure. */
IXA_API const char* ixa_last_error(void);

/** The version of the loaded library, such as "0.1.0". */
IXA_API const char* ixa_version(void);

/* Contexts */

/** The instruction set that kernels use. A device runs every tier of its kind up to its own. */
typedef int32_t ixa_tier;
enum {
  IXA_TIER_BEST = 0,
  IXA_TIER_PORTABLE = 1, /**< The compiler's vectors: SSE2 on x86-64, NEON on Arm. */
  IXA_TIER_AVX2 = 2,
  IXA_TIER_AVX512 = 3,
  IXA_TIER_AMX = 4,
  IXA_TIER_SM_80 = 80, /**< Any NVIDIA GPU from Ampere on. */
  IXA_TIER_SM_90A = 90 /**< Hopper. */
};

/** "portable", "avx2", "avx512", "amx", "sm_80", "sm_90a", or NULL for any other value. */
IXA_API const char* ixa_tier_name(ixa_tier tier);

/** One device and tier. A context never changes, and threads may share it. */
typedef struct ixa_context ixa_context;

/** Takes pieces of a CPU call's work until none is left. It never waits for another thread. */
typedef void (*ixa_task)(void* work);

/**
 * A host's thread pool. It calls task(work) on up to `threads` threads, best with the calling
 * thread among them, and returns when those calls have. The caller then does whatever work is left,
 * so a busy pool may make fewer calls, or none. Threads that share a context may be in it at once.
 */
typedef void (*ixa_run_on_pool)(void* pool, int32_t threads, ixa_task task, void* work);

typedef struct ixa_context_options {
  int64_t struct_size;
  /** kDLCPU (or 0), or kDLCUDA. */
  int32_t device_type;
  /** The CUDA ordinal; 0 on the CPU. */
  int32_t device_id;
  /** The highest tier to use. The variable IXA_MAX_TIER ("avx2", "avx2,sm_80") also caps it. */
  ixa_tier max_tier;
  /** The most threads that a CPU call uses, up to 4096; 0 follows OpenMP's setting at each call. */
  int32_t num_threads;
  /** Optional. Runs CPU calls in place of OpenMP, which then starts no thread. Needs num_threads.
   */
  ixa_run_on_pool run_on_pool;
  /** Optional. The first argument of run_on_pool. It must last as long as the context. */
  void* pool;
} ixa_context_options;

typedef struct ixa_context_info {
  int64_t struct_size;
  /** kDLCPU or kDLCUDA. */
  int32_t device_type;
  int32_t device_id;
  /** The tier in use. */
  ixa_tier tier;
  /** The threads that a CPU call would use now, or the GPU's multiprocessors. */
  int32_t processors;
  /** The processor's name. It lives as long as the context. */
  const char* name;
} ixa_context_info;

/** Makes a context, and loads a GPU's kernels. NULL options mean the CPU at its best tier. */
IXA_API ixa_status ixa_context_create(const ixa_context_options* options, ixa_context** context);

/** Frees a context, or does nothing for NULL. Work that it has enqueued is unaffected. */
IXA_API void ixa_context_destroy(ixa_context* context);

/** Fills `info`, whose struct_size the caller has set. */
IXA_API ixa_status ixa_context_describe(const ixa_context* context, ixa_context_info* info);

/* Launches */

/**
 * Where and with what an operator runs; NULL stands for all zeros. A CPU call has finished when it
 * returns. A CUDA call only enqueues, so a graph can capture it.
 */
typedef struct ixa_launch {
  int64_t struct_size;
  /** A cudaStream_t; NULL is the default stream, and the only value for the CPU. */
  void* stream;
  /**
   * Optional [n] bytes. Scratch of at least the operator's minimum, with any alignment and any
   * contents. Calls that may overlap need one each. A CPU call without one allocates.
   */
  DLTensor* workspace;
  /**
   * Optional [2] int64, contiguous. The fault record. Without one, a CPU call that meets a fault
   * finishes and returns IXA_FAULT, and a CUDA call notes it for ixa_faults_check.
   */
  DLTensor* faults;
} ixa_launch;

/* Faults
 *
 * A fault record is two words, zero when clean. Calls only add to it, in a way that does not depend
 * on their order. Word 0 is the OR of 1 << kind. Word 1 is the largest
 * operator << 56 | kind << 48 | row. */

typedef int32_t ixa_fault_kind;
enum {
  IXA_FAULT_KIND_LENGTH = 1,   /**< A length or start runs past its tensor. */
  IXA_FAULT_KIND_REQUEST = 2,  /**< A request id is past its table's rows. */
  IXA_FAULT_KIND_POSITION = 3, /**< A position or index is past the table that it looks up. */
  IXA_FAULT_KIND_PAGE = 4,     /**< A page is past its cache. */
  IXA_FAULT_KIND_SLOT = 5,     /**< A slot is past its cache. */
  IXA_FAULT_KIND_OVERFLOW = 6, /**< A result does not fit int32. */
  IXA_FAULT_KIND_ROWS = 7      /**< extend_lens disagrees with the outputs' rows or a tree mask. */
};

typedef int32_t ixa_operator;
enum {
  IXA_OPERATOR_BATCH_METADATA = 1,
  IXA_OPERATOR_GATHER_ROWS = 2,
  IXA_OPERATOR_INDEX_KEY = 3,
  IXA_OPERATOR_INDEX_QUERY = 4,
  IXA_OPERATOR_INDEX_SCORES = 5,
  IXA_OPERATOR_INDEX_SELECT = 6,
  IXA_OPERATOR_TOPK = 7,
  IXA_OPERATOR_MAP_INDICES = 8,
  IXA_OPERATOR_KV_STORE = 9,
  IXA_OPERATOR_SPARSE_ATTENTION = 10,
  IXA_OPERATOR_EXTEND_ATTENTION = 11,
  IXA_OPERATOR_MERGE_ATTENTION = 12,
  IXA_OPERATOR_KV_LOAD = 13,
  IXA_OPERATOR_NORM_ROPE = 14,
  IXA_OPERATOR_COMPRESS = 15,
  IXA_OPERATOR_EXPAND_INDICES = 16
};

/** Puts a host copy of a record in words. The text is valid until this thread's next such call. */
IXA_API const char* ixa_faults_describe(const int64_t* record);

/**
 * Waits for `stream`, then reads and clears the record that a GPU keeps for calls that were given
 * none. Returns IXA_FAULT if it held any. On the CPU there is nothing to report.
 */
IXA_API ixa_status ixa_faults_check(const ixa_context* context, void* stream);

/* Device helpers, so that a program needs no CUDA toolkit. With a CPU context they use host
 * memory, and streams are NULL. */

/** Allocates memory on the context's device, aligned to 256 bytes. */
IXA_API ixa_status ixa_device_allocate(const ixa_context* context, int64_t bytes, void** data);

/** Frees memory from ixa_device_allocate, once the device has finished with it. */
IXA_API ixa_status ixa_device_free(const ixa_context* context, void* data);

/** Enqueues a copy between host or device addresses, which must last until it has run. */
IXA_API ixa_status ixa_device_copy(const ixa_context* context, void* to, const void* from,
                                   int64_t bytes, void* stream);

/** Creates a stream that does not synchronise with the default stream. */
IXA_API ixa_status ixa_stream_create(const ixa_context* context, void** stream);

/** Blocks until everything enqueued on `stream` has finished. */
IXA_API ixa_status ixa_stream_wait(const ixa_context* context, void* stream);

IXA_API ixa_status ixa_stream_destroy(const ixa_context* context, void* stream);

/* Quantisation */

/**
 * How a group's fp32 scale s follows from m = max(max|x|, 1e-4). A code is x * (1 / s) rounded to
 * the nearest even fp8, saturating. A group that holds NaN or inf gets a NaN scale.
 */
typedef int32_t ixa_scale_format;
enum {
  IXA_SCALE_FORMAT_LINEAR = 0, /**< s = m / 448. */
  IXA_SCALE_FORMAT_POW2 = 1    /**< The same, rounded up to a power of two. */
};

#ifdef __cplusplus
}
#endif

#endif
