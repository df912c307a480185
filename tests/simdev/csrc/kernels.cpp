// The operators. All but the few below run on the CPU at once, through torch's fallback, which copies their
// inputs out and their results back. Those copies are where reads and writes are noted.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <cstring>

#include "device_memory.h"
#include "generator.h"
#include "pinned_memory.h"
#include "streams.h"

namespace simdev {
namespace {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

constexpr c10::DispatchKeySet kSimKeys(c10::DispatchKey::PrivateUse1);

// Set while the fallback runs an operator, whose copies stand for a kernel's accesses, not for transfers.
thread_local const char* running_op = nullptr;

// ---- Allocation

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>,
             optional<at::Device> device, optional<bool> /*pin_memory*/, optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(device.value_or(at::Device(kSim)));
  return at::detail::empty_generic(sizes, device_allocator(), kSimKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<at::Device> device, optional<bool> /*pin_memory*/) {
  c10::DeviceGuard guard(device.value_or(at::Device(kSim)));
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(), kSimKeys,
                                           c10::dtype_or_default(dtype));
}

// From the tensor's first byte to its last. Views that interleave therefore count as overlapping.
Region region_of(const Tensor& tensor) {
  const size_t item = tensor.itemsize();
  const size_t offset = tensor.storage_offset();
  return {tensor.storage().data(), offset * item,
          at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), item, offset)};
}

void grow_storage_to_fit(const Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  const size_t old_size = storage.nbytes();
  const size_t new_size = region_of(tensor).end;
  if (new_size <= old_size) return;

  c10::DeviceGuard guard(tensor.device());
  c10::DataPtr memory = device_allocator()->allocate(new_size);
  if (old_size > 0) {
    const void* old_memory = storage.data();
    std::memcpy(memory.get(), old_memory, old_size);
    std::lock_guard lock(sim.mutex);
    const Work work = sim.timeline.enqueue(current_stream(this_thread.device));
    note_access({old_memory, 0, old_size}, Use::kRead, work, "aten::resize_");
    note_access({memory.get(), 0, old_size}, Use::kWrite, work, "aten::resize_");
  }
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(new_size);
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<at::MemoryFormat> format) {
  if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  grow_storage_to_fit(tensor);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef sizes,
                    IntArrayRef strides) {
  TORCH_CHECK(storage.device() == tensor.device(), "Attempted to set the storage of a tensor on device ",
              tensor.device(), " to a storage on different device ", storage.device());
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  if (strides.empty() && !sizes.empty()) {
    impl->set_sizes_contiguous(sizes);
    impl->set_storage_offset(offset);
  } else {
    impl->set_sizes_and_strides(sizes, strides, offset);
  }
  grow_storage_to_fit(tensor);
  return tensor;
}

void record_stream(Tensor& tensor, c10::Stream stream) {
  const c10::DataPtr& memory = tensor.storage().data_ptr();
  std::lock_guard lock(sim.mutex);
  note_record_stream(memory, key_of(stream));
}

// ---- Copies

Tensor cpu_alias(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  Tensor alias =
      at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), at::TensorOptions(tensor.dtype()));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

void copy_values(const Tensor& source, const Tensor& target) { cpu_alias(target).copy_(cpu_alias(source)); }

// As in torch's CUDA copy, this runs on the source's stream, with a barrier on each side for the target's.
void copy_between_devices(const Tensor& source, const Tensor& target) {
  copy_values(source, target);
  const Region read = region_of(source), written = region_of(target);
  const StreamKey from = current_stream(source.get_device()), to = current_stream(target.get_device());
  const std::string op = running_op ? running_op : "aten::copy_";

  std::lock_guard lock(sim.mutex);
  if (from != to) sim.timeline.order_after(from, sim.timeline.clock(to));
  const Work work = sim.timeline.enqueue(from);
  note_access(read, Use::kRead, work, op);
  note_access(written, Use::kWrite, work, op);
  if (from != to) sim.timeline.order_after(to, sim.timeline.clock(from));
}

void copy_with_host(const Tensor& source, const Tensor& target, bool non_blocking) {
  const bool to_host = target.is_cpu();
  const Tensor& on_host = to_host ? target : source;
  const Tensor& on_device = to_host ? source : target;
  const Region region = region_of(on_device);
  const StreamKey stream = current_stream(on_device.get_device());
  const bool dense = on_host.is_non_overlapping_and_dense();
  Transfer transfer{static_cast<char*>(on_host.data_ptr()),
                    on_host.nbytes(),
                    to_host ? Direction::kToHost : Direction::kToDevice,
                    {}};

  std::unique_lock lock(sim.mutex);
  transfer.work = sim.timeline.enqueue(stream);
  note_access(region, to_host ? Use::kRead : Use::kWrite, transfer.work,
              running_op ? running_op : "aten::copy_");
  const bool pinned = !running_op && dense && is_pinned(transfer.host_address);
  if (pinned) make_way_for(transfer);
  lock.unlock();

  copy_values(source, target);

  if (running_op) return;
  if (non_blocking && pinned) {
    lock.lock();
    keep_in_flight(transfer);
  } else if (non_blocking && !to_host) {
    stall_host(snapshot_of(stream));  // from pageable memory, CUDA may or may not wait for the stream
  } else {
    synchronize_host(snapshot_of(stream));
  }
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (target.numel() == 0) return target;
  if (source.is_cpu() || target.is_cpu()) {
    copy_with_host(source, target, non_blocking);
  } else {
    copy_between_devices(source, target);
  }
  return target;
}

Tensor copy_from_and_resize(const Tensor& source, const Tensor& target) {
  target.resize_(source.sizes());
  return copy_from(source, target, false);
}

at::Scalar item(const Tensor& tensor) { return tensor.cpu().item(); }

// ---- Everything else

// It takes no generator, so through the fallback it would draw from the CPU's.
std::tuple<Tensor, Tensor> dropout(const Tensor& input, double p, optional<bool> train) {
  const double keep = train.value_or(true) ? 1 - p : 1;
  Tensor mask = at::empty_like(input, input.options().dtype(at::kBool)).bernoulli_(keep);
  return {input.mul(mask).mul_(keep == 0 ? 0 : 1 / keep), mask};
}

int device_of(c10::ArrayRef<c10::IValue> arguments) {
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor() && argument.toTensor().is_privateuseone())
      return argument.toTensor().get_device();
  }
  return this_thread.device;
}

void substitute_generator(const c10::FunctionSchema& schema, torch::jit::Stack& stack, int device) {
  const optional<int> position = schema.argumentIndexWithName("generator");
  if (!position) return;
  c10::IValue& argument = torch::jit::peek(stack, *position, schema.arguments().size());
  const at::Generator generator = argument.isNone() ? default_generators[device] : argument.toGenerator();
  TORCH_CHECK(generator.device().type() == kSim, "Expected a 'sim' generator but found ", generator.device());
  argument = generator.get<SimGenerator>()->source();
}

// Whether the host must see the data to know the result or its shape, as for equal and nonzero.
bool needs_data_on_host(const c10::OperatorHandle& op) {
  if (op.schema().name() == "aten::index") return false;  // tagged for masks, which go through nonzero
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const int device = device_of(torch::jit::last(*stack, schema.arguments().size()));
  substitute_generator(schema, *stack, device);

  const char* outer_op = std::exchange(running_op, schema.name().c_str());
  const auto restore = c10::make_scope_exit([&] { running_op = outer_op; });
  at::native::cpu_fallback(op, stack);
  if (needs_data_on_host(op)) synchronize_host(snapshot_of(current_stream(device)));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("record_stream", record_stream);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("_local_scalar_dense", item);
  library.impl("native_dropout", dropout);

  // Views touch no data, so torch's own code serves. The fallback would turn them into copies.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
}

// copy_from resolves these bits itself. torch would resolve them by another copy, without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}
TORCH_LIBRARY_IMPL(aten, Negative, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

}  // namespace simdev
