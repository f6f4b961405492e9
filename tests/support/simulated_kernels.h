// The simulated device's operators. Part of simulated_device.cpp, which includes it after the allocators.

Range extent(const Tensor& tensor) {
  if (!tensor.numel()) return {};
  char* base = static_cast<char*>(const_cast<void*>(tensor.storage().data()));
  size_t end = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                                tensor.storage_offset());
  TORCH_CHECK(base && end <= tensor.storage().nbytes(), "sim: use of a tensor whose storage was freed");
  return {base + tensor.storage_offset() * tensor.itemsize(), base + end};
}

// A tensor shaped as `like` over `storage`, on the storage's device.
Tensor over(c10::Storage storage, const Tensor& like) {
  c10::DispatchKeySet keys(storage.device() == DEVICE ? DispatchKey::PrivateUse1 : DispatchKey::CPU);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// One launch. It lends device tensors to a CPU kernel and brings the results back.
class Kernel {
 public:
  Kernel(const char* name, int64_t stream) {
    Lock lock(machine.mutex);
    launch = machine.launch(stream, name);
  }

  // A racing read sees poison only while it runs; a racing write leaves poison behind.
  ~Kernel() {
    for (auto hidden = hidden_.rbegin(); hidden != hidden_.rend(); ++hidden) {
      std::memcpy(hidden->first.begin, hidden->second.data(), hidden->second.size());
    }
    for (auto& range : spoiled_) range.poison();
  }

  Tensor lend(const Tensor& tensor, bool writes) {
    Shared block = device_block(tensor);
    if (Range range = extent(tensor); range.size()) {
      TORCH_CHECK(block, "sim: the tensor's memory is not the device's");
      Lock lock(machine.mutex);
      for (auto& lost : machine.touch(*block, {launch, range, writes})) {
        if (writes) spoiled_.push_back(lost);
        if (!writes) hidden_.emplace_back(lost, std::vector<char>(lost.begin, lost.end));
        lost.poison();
      }
    }
    auto drop = [](void* context) { delete static_cast<Shared*>(context); };
    c10::DataPtr data(tensor.storage().mutable_data(), new Shared(block), drop, c10::kCPU);
    c10::Storage storage({}, tensor.storage().nbytes(), std::move(data), c10::GetCPUAllocator(), true);
    return lent.emplace_back(Loan{tensor, over(storage, tensor), block, writes}).view;
  }

  // Kernels resize their `out=` arguments.
  void follow_resizes() {
    for (auto& [tensor, view, block, writes] : lent) {
      if (!writes) continue;
      if (view.storage().data() != tensor.storage().data()) {
        resize(tensor.storage(), view.storage().nbytes());
        fill(tensor.storage(), view);
      }
      if (view.sizes() != tensor.sizes() || view.strides() != tensor.strides()) {
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides(), view.storage_offset());
      }
    }
  }

  Tensor bring_back(const Tensor& result) {
    for (auto& loan : lent) {
      if (loan.view.is_same(result)) return loan.tensor;
    }
    c10::Storage storage({}, result.storage().nbytes(), &device_allocator, true);
    fill(storage, result);
    return over(storage, result);
  }

  struct Loan {
    Tensor tensor, view;
    Shared block;
    bool writes;
  };
  Launch launch;
  std::vector<Loan> lent;

 private:
  void fill(const c10::Storage& storage, const Tensor& from) {
    if (!storage.nbytes() || !from.storage().data()) return;
    Block& block = **storage.data_ptr().cast_context<Shared>(free_device);
    std::memcpy(block.data, from.storage().data(), block.size);
    Lock lock(machine.mutex);
    machine.touch(block, {launch, block.all(), true});
  }

  std::vector<std::pair<Range, std::vector<char>>> hidden_;
  std::vector<Range> spoiled_;
};

template <typename Function>
IValue map_tensors(const IValue& value, const Function& function) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, function));
  return mapped;
}

void run_on_cpu(Kernel& kernel, const c10::OperatorHandle& op, Stack* stack, bool writes_first) {
  const auto& arguments = op.schema().arguments();
  IValue* values = &stack->back() + 1 - arguments.size();
  for (size_t i = 0; i < arguments.size(); i++) {
    bool writes = (writes_first && !i) || (arguments[i].alias_info() && arguments[i].alias_info()->isWrite());
    if (values[i].isDevice()) values[i] = c10::Device(c10::kCPU);
    values[i] = map_tensors(values[i], [&](const Tensor& tensor) {
      if (tensor.device() == DEVICE) return kernel.lend(tensor, writes);
      TORCH_CHECK((!tensor.dim() && !writes) || (values[i].isList() && arguments[i].name() == "indices"),
                  "Expected all tensors to be on the same device, but found sim:0 and ", tensor.device(), " in ",
                  op.schema().name());
      return tensor;
    });
  }
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
  kernel.follow_resizes();
  for (auto result = stack->end() - op.schema().returns().size(); result != stack->end(); ++result) {
    *result = map_tensors(*result, [&](const Tensor& tensor) { return kernel.bring_back(tensor); });
  }
}

void compute(const c10::OperatorHandle& op, Stack* stack) {
  Kernel kernel(op.schema().name().c_str(), current);
  run_on_cpu(kernel, op, stack, false);
}

// For operators such as item() and nonzero(), whose result the host needs.
void compute_and_wait(const c10::OperatorHandle& op, Stack* stack) {
  compute(op, stack);
  Streams().synchronizeStream(Streams::named(current));
}

void metadata_only(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

// As NCCL's: it holds the tensors until wait(), which orders the current stream and tells the host nothing.
struct Collective : c10d::Work {
  bool isCompleted() override { return !gloo || gloo->isCompleted(); }
  bool wait(std::chrono::milliseconds timeout) override {
    if (gloo) std::exchange(gloo, {})->wait(timeout);
    Streams().block(&end, Streams::named(current));
    held.clear();
    return true;
  }
  c10::intrusive_ptr<c10d::Work> gloo;
  std::vector<Kernel::Loan> held;
  Clock end;
};

// Each process group has a stream of its own, which first waits for the current one.
void communicate(const c10::OperatorHandle& op, Stack* stack) {
  static std::map<void*, int64_t> streams;
  auto arguments = stack->end() - op.schema().arguments().size();
  auto group = std::find_if(arguments, stack->end(), std::mem_fn(&IValue::isObject));
  auto work = c10::make_intrusive<Collective>();
  std::unique_lock lock(machine.mutex);
  int64_t& stream = streams[group->toObjectRef().getSlot(0).toCapsule().get()];
  if (!stream) stream = ++machine.streams;
  machine.wait(stream, machine.clock(current));
  Kernel kernel(op.schema().name().c_str(), stream);
  work->end = machine.clock(stream);
  lock.unlock();
  run_on_cpu(kernel, op, stack, op.schema().name() != "c10d::send");
  work->gloo = stack->back().toCustomClass<c10d::Work>();
  work->held = kernel.lent;
  stack->back() = c10::intrusive_ptr<c10d::Work>(work);
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  bool upload = source.is_cpu(), download = target.is_cpu();
  const Tensor &host = upload ? source : target, &device = upload ? target : source;
  if (!target.numel()) return target;
  Lock lock(machine.mutex);
  Launch launch;
  {
    Kernel kernel(upload ? "an upload" : download ? "a download" : "a copy", current);
    launch = kernel.launch;
    if (upload || download) machine.touch_host(extent(host), launch, download);
    Tensor from = upload ? source : kernel.lend(source, false);
    (download ? target : kernel.lend(target, true)).copy_(from);
  }
  if (!upload && !download) return target;

  // CUDA converts types on the device in a non-blocking copy, and on the host otherwise.
  int64_t bytes = target.numel() * (non_blocking ? host : device).itemsize();
  (upload ? machine.counters.host_to_device : machine.counters.device_to_host) += bytes;
  Shared pinned = host.is_non_overlapping_and_dense() ? pinned_block(extent(host).begin) : nullptr;
  machine.counters.pageable_copies += !pinned;
  if (non_blocking && pinned) {
    machine.defer({launch, upload, pinned, device_block(device), extent(host), extent(device)});
  } else if (download || !non_blocking) {
    synchronize(machine.clock(current));
  }
  return target;
}

Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DispatchKeySet keys(DispatchKey::PrivateUse1);
  return at::detail::empty_generic(size, &device_allocator, keys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  c10::DispatchKeySet keys(DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, keys, c10::dtype_or_default(dtype));
}

Tensor& set_empty(Tensor& tensor) { return tensor.set_(c10::Storage({}, 0, &device_allocator, true), 0, {0}, {}); }

void record_stream(Tensor& tensor, c10::Stream stream) {
  Lock lock(machine.mutex);
  if (Shared block = device_block(tensor)) block->recorded.insert(stream.id());
}

// CUDA allows `parameter.data = cpu_tensor` and the reverse, which is how Module.to keeps Parameter objects.
bool may_swap_data(const Tensor& first, const Tensor& second) {
  auto dense = [](const Tensor& t) { return t.layout() == at::kStrided && (t.is_cpu() || t.device() == DEVICE); };
  return dense(first) && dense(second);
}

template <c10::KernelFunction::BoxedKernelFunction* function>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<function>();
}

torch::CppFunction kernel_for(const c10::OperatorHandle& op) {
  static const std::set<std::string> metadata{"aten::set_", "aten::resize_", "aten::is_set_to"};
  const auto& schema = op.schema();
  const auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  if (metadata.count(schema.name()) || (alias && !alias->isWrite())) return boxed<metadata_only>();
  bool waits = op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  return waits && schema.name() != "aten::index" ? boxed<compute_and_wait>() : boxed<compute>();
}

torch::Library& library(const char* space, DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

void register_kernels() {
  struct Quiet : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } quiet;
  c10::WarningUtils::WarningHandlerGuard about_replacing_kernels(&quiet);

  auto &aten = library("aten", DispatchKey::PrivateUse1), &c10d = library("c10d", DispatchKey::PrivateUse1);
  aten.impl("empty.memory_format", empty).impl("empty_strided", empty_strided).impl("set_", set_empty);
  aten.impl("_copy_from", copy_from).impl("record_stream", record_stream);
  aten.impl("convolution", boxed<compute>()).impl("convolution_backward", boxed<compute>());
  aten.impl("_has_compatible_shallow_copy_type", may_swap_data);
  library("aten", DispatchKey::AutogradPrivateUse1).impl("_has_compatible_shallow_copy_type", may_swap_data);

  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || !op->hasKernelForDispatchKey(DispatchKey::CPU)) continue;
    std::string full = c10::toString(name);
    if (full.starts_with("c10d::") && !op->schema().returns().empty()) {
      c10d.impl(full.c_str(), boxed<communicate>());
    } else if (full.starts_with("aten::") && !op->hasKernelForDispatchKey(DispatchKey::PrivateUse1)) {
      aten.impl(full.c_str(), kernel_for(*op));
    }
  }
}
