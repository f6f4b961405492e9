// Plugs the simulated device into torch: allocators, streams, and CPU kernels run on CPU views of its memory.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "simulated_order.h"

namespace sim {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using Stack = torch::jit::Stack;
using Shared = std::shared_ptr<Block>;

const c10::Device DEVICE(c10::DeviceType::PrivateUse1, 0);
Machine& machine = *new Machine;  // Never destroyed, because tensors may outlive static objects.
thread_local int64_t current = 0;

void synchronize(const Clock& event) {
  Lock lock(machine.mutex);
  machine.counters.synchronizations++;
  machine.host_learns(event);
}

// Work stays unfinished for as long as it can. Only a loop that polls and launches nothing sees it end.
bool poll(const Clock& event) {
  static int64_t launches = 0, polls = 0;
  polls = std::exchange(launches, machine.launches) == machine.launches ? polls + 1 : 0;
  if (polls > 1000) {
    polls = 0;
    machine.host_learns(event);
  }
  return machine.host_knows(event);
}

void free_device(void* context) {
  Lock lock(machine.mutex);
  std::unique_ptr<Shared> block(static_cast<Shared*>(context));
  machine.counters.allocated -= (*block)->size;
  machine.on_device.erase((*block)->data);
  machine.release(**block);
}

void free_pinned(void* context) {
  Lock lock(machine.mutex);
  std::unique_ptr<Shared> block(static_cast<Shared*>(context));
  machine.counters.pinned -= (*block)->size;
  machine.pinned.erase((*block)->data);
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, DEVICE};
    Lock lock(machine.mutex);
    auto& counters = machine.counters;
    TORCH_CHECK_WITH(OutOfMemoryError, counters.allocated + int64_t(bytes) <= counters.limit,
                     "sim out of memory. Tried to allocate ", bytes, " bytes, with ", counters.allocated, " of ",
                     counters.limit, " in use.");
    auto block = std::make_shared<Block>(bytes);
    machine.on_device[block->data] = block;
    machine.adopt(*block, current);
    counters.allocations++;
    counters.peak = std::max(counters.peak, counters.allocated += bytes);
    return {block->data, new Shared(block), free_device, DEVICE};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
} device_allocator;

c10::DataPtr pin(const Shared& block) {
  Lock lock(machine.mutex);
  machine.pinned[block->data] = block;
  machine.counters.pinned += block->size;
  machine.counters.pinned_allocations++;
  return {block->data, new Shared(block), free_pinned, c10::kCPU};
}

struct PinnedAllocator : DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override { return pin(std::make_shared<Block>(bytes)); }
} pinned_allocator;

auto& registered = *new std::map<void*, c10::DataPtr>;  // host memory that was pinned where it lies

Shared block_at(const std::map<const char*, std::weak_ptr<Block>>& blocks, const void* address) {
  Lock lock(machine.mutex);
  auto after = blocks.upper_bound(static_cast<const char*>(address));
  Shared block = after == blocks.begin() ? nullptr : std::prev(after)->second.lock();
  return block && (address == block->data || address < block->data + block->size) ? block : nullptr;
}

Shared pinned_block(const void* address) { return block_at(machine.pinned, address); }

// By address, because a storage may be a slice of another.
Shared device_block(const Tensor& tensor) { return block_at(machine.on_device, tensor.storage().data()); }

void resize(const c10::Storage& storage, size_t bytes) {
  auto data = device_allocator.allocate(bytes);
  if (size_t kept = std::min(bytes, storage.nbytes())) std::memcpy(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* address) const override { return bool(pinned_block(address)); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override { resize(storage, bytes); }
};

// torch.Stream, torch.Event and the autograd engine all come here. An event is a copy of a stream's clock.
struct Streams : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::PrivateUse1> {
  using Stream = c10::Stream;
  static Stream named(int64_t id) { return Stream(Stream::UNSAFE, DEVICE, id); }
  static Clock& clock(void* event) { return *static_cast<Clock*>(event); }

  c10::Device getDevice() const override { return DEVICE; }
  c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
  Stream getStream(c10::Device) const noexcept override { return named(current); }
  Stream getDefaultStream(c10::Device) const override { return named(0); }
  Stream exchangeStream(Stream stream) const noexcept override { return named(std::exchange(current, stream.id())); }
  void destroyEvent(void* event, const c10::DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }
  Stream getNewStream(c10::Device, int) const override {
    Lock lock(machine.mutex);
    return named(++machine.streams);
  }
  void record(void** event, const Stream& stream, const c10::DeviceIndex, const c10::EventFlag) const override {
    Lock lock(machine.mutex);
    if (!*event) *event = new Clock;
    clock(*event) = machine.clock(stream.id());
  }
  void block(void* event, const Stream& stream) const override {
    Lock lock(machine.mutex);
    if (event) machine.wait(stream.id(), clock(event));
  }
  bool queryEvent(void* event) const override {
    Lock lock(machine.mutex);
    return !event || poll(clock(event));
  }
  bool queryStream(const Stream& stream) const override {
    Lock lock(machine.mutex);
    return poll(machine.clock(stream.id()));
  }
  void synchronizeEvent(void* event) const override {
    if (event) synchronize(clock(event));
  }
  void synchronizeStream(const Stream& stream) const override {
    Lock lock(machine.mutex);
    synchronize(machine.clock(stream.id()));
  }
  void synchronizeDevice(const c10::DeviceIndex) const override {
    Lock lock(machine.mutex);
    synchronize(machine.everything());
  }
};

#include "simulated_kernels.h"

}  // namespace
}  // namespace sim

extern "C" {

void sim_install() {
  c10::SetAllocator(c10::DeviceType::PrivateUse1, &sim::device_allocator);
  c10::impl::registerDeviceGuard(c10::DeviceType::PrivateUse1, new sim::Streams);
  at::RegisterPrivateUse1HooksInterface(new sim::Hooks);
  sim::register_kernels();
}

// As cudaHostRegister and cudaHostUnregister, these return 0 or an error. The second waits for the device.
int sim_host_register(char* address, size_t bytes) {
  sim::Lock lock(sim::machine.mutex);
  if (sim::pinned_block(address)) return 712;
  sim::registered[address] = sim::pin(std::make_shared<sim::Block>(address, bytes));
  return 0;
}

int sim_host_unregister(char* address) {
  sim::Lock lock(sim::machine.mutex);
  sim::synchronize(sim::machine.everything());
  return sim::registered.erase(address) ? 0 : 713;
}

sim::Counters* sim_counters() { return &sim::machine.counters; }

const char* sim_take_races() {
  static std::string taken;
  sim::Lock lock(sim::machine.mutex);
  sim::machine.host_learns(sim::machine.everything());
  taken = std::exchange(sim::machine.races, "");
  return taken.c_str();
}
}
