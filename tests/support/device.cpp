#include "support/device.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "support/mismatch.h"
#include "support/settings.h"

namespace ixa_test {
namespace {

int64_t size_class(int64_t bytes) {
  return static_cast<int64_t>(std::bit_ceil(std::max<uint64_t>(bytes, 1 << 16)));
}

std::unique_ptr<Device> open_capped(DLDeviceType type, ixa_tier cap, int32_t threads) {
  const ixa_context_options options = {
      .struct_size = sizeof options, .device_type = type, .max_tier = cap, .num_threads = threads};
  ixa_context* context = nullptr;
  const ixa_status status = ixa_context_create(&options, &context);
  if (status == IXA_DEVICE_UNAVAILABLE) return nullptr;
  require_ok(status);
  ixa_context_info info = {.struct_size = sizeof info};
  require_ok(ixa_context_describe(context, &info));
  // The loader only warns of a library that it cannot preload, and the real GPU would then pass.
  const char* imitated = std::getenv("IXA_TEST_GPU");
  if (type == kDLCUDA && imitated != nullptr && info.name != text("imitated ", imitated)) {
    fail("IXA_TEST_GPU is ", imitated, ", but the library sees ", info.name);
  }
  return std::make_unique<Device>(context, info.tier);
}

// Tests name the kernels that an H100 or H200 gets at each tier. Another GPU may choose otherwise.
bool chooses_as_an_h100() {
  const Device* hopper = Device::shared(IXA_TIER_SM_90A);
  if (hopper == nullptr) return false;
  ixa_context_info info = {.struct_size = sizeof info};
  require_ok(ixa_context_describe(hopper->context(), &info));
  return info.processors == 132;
}

}  // namespace

void require_ok(ixa_status status) {
  if (status != IXA_OK) fail("status ", status, ": ", ixa_last_error());
}

void require_error(ixa_status status, ixa_status expected, const std::string& words) {
  const std::string message = status == IXA_OK ? "" : ixa_last_error();
  if (status == expected && message.starts_with(words)) return;
  fail("status ", status, " with \"", message, "\", expected ", expected, " with \"", words,
       "...\"");
}

std::unique_ptr<Device> Device::open(ixa_tier tier, int32_t threads) {
  // A cap of sm_80 takes away what Ada and Blackwell add to that tier, so they are tested with
  // none.
  if (tier == IXA_TIER_SM_80) {
    auto uncapped = open_capped(kDLCUDA, IXA_TIER_BEST, threads);
    if (uncapped == nullptr || uncapped->tier() == tier) return uncapped;
  }
  auto device = open_capped(tier >= IXA_TIER_SM_80 ? kDLCUDA : kDLCPU, tier, threads);
  if (device == nullptr || tier == IXA_TIER_BEST || device->tier() == tier) return device;
  return nullptr;
}

Device* Device::shared(ixa_tier tier) {
  // Never destroyed: the CUDA runtime may be gone by the time that statics are.
  static auto* devices = new std::map<ixa_tier, std::unique_ptr<Device>>;
  if (!devices->contains(tier)) (*devices)[tier] = open(tier);
  return (*devices)[tier].get();
}

Device::Device(ixa_context* context, ixa_tier tier) : context_(context), tier_(tier) {
  require_ok(ixa_stream_create(context_, &stream_));
}

Device::~Device() {
  for (const auto& [bytes, block] : spare_) ixa_device_free(context_, block);
  ixa_stream_destroy(context_, stream_);
  ixa_context_destroy(context_);
}

int64_t Device::sized(int64_t small, int64_t cpu, int64_t gpu) const {
  if (settings().small) return small;
  return is_cuda() ? gpu : cpu;
}

uint8_t* Device::acquire(int64_t bytes) {
  void* block = nullptr;
  if (settings().unfenced) {
    require_ok(ixa_device_allocate(context_, bytes, &block));
  } else if (const auto found = spare_.find(size_class(bytes)); found != spare_.end()) {
    block = spare_.extract(found).mapped();
  } else {
    require_ok(ixa_device_allocate(context_, size_class(bytes), &block));
  }
  return static_cast<uint8_t*>(block);
}

void Device::release(uint8_t* block, int64_t bytes) {
  if (settings().unfenced) {
    ixa_device_free(context_, block);
  } else {
    spare_.emplace(size_class(bytes), block);
  }
}

void Device::copy(void* to, const void* from, int64_t bytes) const {
  if (bytes > 0) require_ok(ixa_device_copy(context_, to, from, bytes, stream_));
}

void Device::wait() const { require_ok(ixa_stream_wait(context_, stream_)); }

void Faults::add(ixa_operator op, ixa_fault_kind kind, int64_t row) {
  add({{int64_t{1} << kind, int64_t{op} << 56 | int64_t{kind} << 48 | row}});
}

void Faults::add(const Faults& other) {
  words[0] |= other.words[0];
  words[1] = std::max(words[1], other.words[1]);
}

std::string Faults::description() const {
  std::string kinds;
  for (int kind = 0; kind < 64; ++kind) {
    if ((words[0] >> kind & 1) != 0) kinds += text(" ", kind);
  }
  return text("{kinds", kinds, "; largest: operator ", words[1] >> 56, " kind ",
              words[1] >> 48 & 0xFF, " row ", words[1] & ((int64_t{1} << 48) - 1), "}");
}

Stage::Stage(Device& device, const Options& options) : device_(device), options_(options) {
  record_description_ = {.data = address(record_),
                         .device = device.dl_device(),
                         .ndim = 1,
                         .dtype = dl_type(kI64),
                         .shape = &record_words_};
}

Stage::~Stage() {
  ixa_stream_wait(device_.context(), device_.stream());
  for (const auto& [key, block] : blocks_) device_.release(block.data, length(*block.host));
  if (workspace_block_ != nullptr) device_.release(workspace_block_, workspace_block_bytes_);
}

uint8_t* Stage::address(const Tensor& tensor) {
  const Bytes* key = tensor.storage.get();
  if (!blocks_.contains(key)) {
    uint8_t* data = device_.acquire(length(*key));
    blocks_[key] = {tensor.storage, data};
    device_.copy(data, key->data(), length(*key));
  }
  return blocks_[key].data + tensor.origin;
}

void Stage::upload(const Tensor& tensor) {
  device_.copy(address(tensor) - tensor.origin, tensor.storage->data(), length(*tensor.storage));
}

Tensor Stage::download(const Tensor& tensor) {
  Tensor copy = tensor;
  copy.storage = std::make_shared<Bytes>(tensor.storage->size());
  device_.copy(copy.storage->data(), address(tensor) - tensor.origin, length(*copy.storage));
  device_.wait();
  return copy;
}

void Stage::place(Call& call) {
  for (Argument& argument : call.arguments) {
    // A view's distance from the start of its data travels as byte_offset.
    const int64_t byte_offset = std::max<int64_t>(argument.tensor.origin - fence_bytes(), 0);
    argument.description.data = address(argument.tensor) - byte_offset;
    argument.description.byte_offset = byte_offset;
    argument.description.device = device_.dl_device();
  }
  int64_t minimum = 0;
  int64_t preferred = 0;
  // A call that is refused here gets no workspace, and is refused again when it runs.
  if (call.workspace(device_.context(), call.args.data(), &minimum, &preferred) != IXA_OK) return;
  if (minimum < 0 || preferred < minimum) fail("workspace sizes ", minimum, ", ", preferred);
  if (options_.workspace == Options::kPreferred) grow_workspace(preferred);
  if (options_.workspace == Options::kMinimum) grow_workspace(minimum);
  if (options_.workspace == Options::kExactly) grow_workspace(options_.workspace_bytes);
  const bool named = options_.kernel != nullptr && device_.is_cuda() && chooses_as_an_h100();
  if (named && kernel(call) != options_.kernel) {
    fail("the call gets the kernel ", kernel(call), ", expected ", options_.kernel);
  }
}

std::string Stage::kernel(const Call& call) const {
  const char* name = nullptr;
  require_ok(call.kernel(device_.context(), call.args.data(), &name));
  return call.name + "/" + name;
}

void Stage::grow_workspace(int64_t bytes) {
  if (bytes <= workspace_bytes_) return;
  if (workspace_block_ != nullptr) device_.release(workspace_block_, workspace_block_bytes_);
  const int64_t lead = fence_bytes() + options_.workspace_misalignment;
  workspace_bytes_ = bytes;
  workspace_block_bytes_ = lead + bytes + fence_bytes();
  workspace_block_ = device_.acquire(workspace_block_bytes_);
  workspace_description_ = {.data = workspace_block_ + lead,
                            .device = device_.dl_device(),
                            .ndim = 1,
                            .dtype = dl_type(kU8),
                            .shape = &workspace_bytes_};
  // Poison a little from the host, then double it on the device.
  const Bytes poison(std::min<int64_t>(workspace_block_bytes_, 1 << 16), options_.workspace_poison);
  device_.copy(workspace_block_, poison.data(), length(poison));
  for (int64_t done = length(poison); done < workspace_block_bytes_; done *= 2) {
    device_.copy(workspace_block_ + done, workspace_block_,
                 std::min(done, workspace_block_bytes_ - done));
  }
  device_.wait();
}

void Stage::require_workspace_fences() {
  if (workspace_block_ == nullptr) return;
  const int64_t lead = fence_bytes() + options_.workspace_misalignment;
  Bytes fences(lead + fence_bytes());
  device_.copy(fences.data(), workspace_block_, lead);
  device_.copy(fences.data() + lead, workspace_block_ + lead + workspace_bytes_, fence_bytes());
  device_.wait();
  for (int64_t i = 0; i < length(fences); ++i) {
    if (fences[i] == options_.workspace_poison) continue;
    fail("byte ", i - lead + (i < lead ? 0 : workspace_bytes_), " of a workspace of ",
         workspace_bytes_, " was written");
  }
}

ixa_launch Stage::launch(void* stream) {
  return {.struct_size = sizeof(ixa_launch),
          .stream = stream,
          .workspace = workspace_block_ != nullptr ? &workspace_description_ : nullptr,
          .faults = options_.record_faults ? &record_description_ : nullptr};
}

ixa_status Stage::enqueue(const Call& call, void* stream) {
  const ixa_launch where = launch(stream);
  return call.run(device_.context(), call.args.data(), &where);
}

Faults Stage::faults() {
  const Tensor record = download(record_);
  return {{record.integer(0), record.integer(1)}};
}

}  // namespace ixa_test
