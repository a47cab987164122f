// A context with its memory, and calls staged there through the library's device helpers.
#pragma once

#include <map>

#include "support/call.h"

namespace ixa_test {

// Throws the library's message unless the status is IXA_OK.
void require_ok(ixa_status status);
// Throws unless the status is `expected` and the library's message starts with `words`.
void require_error(ixa_status status, ixa_status expected, const std::string& words);

class Device {
 public:
  // Null if this machine lacks the tier.
  static std::unique_ptr<Device> open(ixa_tier tier, int32_t threads = 0);
  // The same, opened once for the whole process.
  static Device* shared(ixa_tier tier);

  Device(ixa_context* context, ixa_tier tier);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  const ixa_context* context() const { return context_; }
  ixa_tier tier() const { return tier_; }
  bool is_cuda() const { return tier_ >= IXA_TIER_SM_80; }
  DLDevice dl_device() const { return {is_cuda() ? kDLCUDA : kDLCPU, 0}; }
  void* stream() const { return stream_; }

  // Chooses among sizes: for IXA_TEST_SMALL, for a CPU, and for a GPU.
  int64_t sized(int64_t small, int64_t cpu, int64_t gpu) const;

  // Released blocks are reused, since allocating on a GPU takes longer than most tests.
  uint8_t* acquire(int64_t bytes);
  void release(uint8_t* block, int64_t bytes);
  void copy(void* to, const void* from, int64_t bytes) const;
  void wait() const;

 private:
  ixa_context* context_;
  ixa_tier tier_;
  void* stream_ = nullptr;
  std::multimap<int64_t, uint8_t*> spare_;
};

// A stream beside the device's own.
class Stream {
 public:
  explicit Stream(const Device& device) : context_(device.context()) {
    require_ok(ixa_stream_create(context_, &handle_));
  }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() {
    ixa_stream_wait(context_, handle_);
    ixa_stream_destroy(context_, handle_);
  }

  void* handle() const { return handle_; }
  void wait() const { require_ok(ixa_stream_wait(context_, handle_)); }

 private:
  const ixa_context* context_;
  void* handle_ = nullptr;
};

// A fault record, built by the rule in core.h.
struct Faults {
  int64_t words[2] = {0, 0};

  void add(ixa_operator op, ixa_fault_kind kind, int64_t row);
  void add(const Faults& other);
  bool any() const { return words[0] != 0; }
  std::string description() const;
  bool operator==(const Faults& other) const = default;
};

struct Options {
  enum Workspace { kPreferred, kMinimum, kNone, kExactly };
  Workspace workspace = kPreferred;
  int64_t workspace_bytes = 0;  // For kExactly.
  int64_t workspace_misalignment = 0;
  uint8_t workspace_poison = 0xFF;
  bool record_faults = true;
  // The kernel that a CUDA call must get, as in "topk/clusters". Null allows any.
  const char* kernel = nullptr;
};

// Device copies of the tensors of some calls, which share a workspace and a fault record.
class Stage {
 public:
  explicit Stage(Device& device, const Options& options = {});
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;
  ~Stage();

  // Copies the call's tensors over, points it at them, and grows the workspace to serve it.
  void place(Call& call);
  // The kernel that a placed call gets with its preferred workspace, as in "topk/clusters".
  std::string kernel(const Call& call) const;
  ixa_status enqueue(const Call& call, void* stream);
  ixa_launch launch(void* stream);

  // Where element 0 of a tensor lies on the device.
  uint8_t* address(const Tensor& tensor);
  void upload(const Tensor& tensor);
  // The tensor as the device now holds it, in storage of its own.
  Tensor download(const Tensor& tensor);
  Faults faults();
  // Throws if a byte beside the workspace has changed.
  void require_workspace_fences();

 private:
  struct Block {
    std::shared_ptr<Bytes> host;
    uint8_t* data;
  };

  void grow_workspace(int64_t bytes);

  Device& device_;
  Options options_;
  std::map<const Bytes*, Block> blocks_;
  Tensor record_ = ints({2}, {0}, kI64);
  int64_t record_words_ = 2;
  DLTensor record_description_ = {};
  uint8_t* workspace_block_ = nullptr;
  int64_t workspace_block_bytes_ = 0;
  int64_t workspace_bytes_ = 0;
  DLTensor workspace_description_ = {};
};

}  // namespace ixa_test
