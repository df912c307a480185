// Gives torch's CUDA operators their values.
//
// Torch's own CUDA code runs first, with all its checks and allocations, and launches kernels that do
// nothing. If it launched any, the operator's CPU kernel is queued on the stream. Like a GPU's kernel, it
// holds bare addresses, and keeps no tensor alive.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAStream.h>

#include "driver/kernels.h"

namespace {

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using c10::Stack;

// Inside an operator whose CPU kernel will do the work of those that it calls.
thread_local bool nested = false;

struct Nesting {
  bool outer = nested;
  explicit Nesting(bool value) { nested = value; }
  ~Nesting() { nested = outer; }
};

// Hides the thread's autograd, autocast, modes and profiler, which belong to some other piece of work.
struct PlainCpu {
  c10::impl::ForceDispatchKeyGuard keys{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  at::DisableRecordFunctionGuard profiler;
};

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (const IValue &value : values) {
    if (value.isTensor()) found.push_back(value.toTensor());
    if (value.isList())
      for (Tensor &tensor : tensors_in(value.toListRef())) found.push_back(tensor);
  }
  return found;
}

bool on_gpu(const Tensor &tensor) { return tensor.defined() && tensor.is_cuda() && tensor.layout() == at::kStrided; }

emulator::StreamHandle current_stream(c10::Device device) {
  return {c10::cuda::getCurrentCUDAStream(device.index()).stream(), device.index()};
}

// A CPU tensor on the same bytes. Of a quantized tensor, it has the integers.
Tensor host_view(const Tensor &tensor) {
  Tensor view = at::from_blob(emulator::host_address(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
                              at::TensorOptions(c10::toUnderlying(tensor.scalar_type())));
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

// The CPU kernel's version of an argument. A launch takes host memory by value.
IValue for_cpu(const IValue &value, bool written) {
  if (value.isDevice()) return c10::Device(at::kCPU);
  if (value.isList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) list.set(i, for_cpu(list.get(i), written));
    return list;
  }
  if (!value.isTensor() || !value.toTensor().defined()) return value;
  const Tensor &tensor = value.toTensor();
  if (on_gpu(tensor) || written) return host_view(tensor);
  Tensor copy = tensor.clone();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  return copy;
}

// One call of an operator, as the CPU will run it.
struct Kernel {
  OperatorHandle op;
  Stack stack;                  // the arguments, and after `run` the results
  std::vector<Stack> targets;   // for each result, views of where its tensors belong
  std::vector<emulator::Span> spans;
  std::optional<at::Generator> generator;
  std::exception_ptr error;

  Kernel(const OperatorHandle &op, const Stack &arguments, std::optional<uint64_t> seed) : op(op) {
    PlainCpu plain;
    if (seed) generator = at::detail::createCPUGenerator(*seed);
    for (size_t i = 0; i < arguments.size(); i++) {
      const c10::Argument &formal = op.schema().arguments()[i];
      bool written = formal.alias_info() && formal.alias_info()->isWrite();
      add_spans(arguments[i], written);
      stack.push_back(formal.name() == "generator" ? IValue(generator) : for_cpu(arguments[i], written));
    }
  }

  // A span goes from a view's first byte to its last.
  void add_spans(const IValue &value, bool written) {
    for (const Tensor &tensor : tensors_in(value)) {
      if (!on_gpu(tensor) || !tensor.numel()) continue;
      size_t last = 0;
      for (int64_t i = 0; i < tensor.dim(); i++) last += (tensor.size(i) - 1) * tensor.stride(i);
      spans.push_back({tensor.const_data_ptr(), (last + 1) * tensor.itemsize(), written});
    }
  }

  void write_results_to(c10::ArrayRef<IValue> results) {
    PlainCpu plain;
    targets.resize(results.size());
    for (size_t i = 0; i < results.size(); i++)
      for (const Tensor &tensor : tensors_in(results[i])) {
        // A result that is one of the arguments has been written in place, if at all.
        auto is_it = [&](const emulator::Span &span) { return span.address == tensor.const_data_ptr(); };
        bool is_new = on_gpu(tensor) && std::ranges::none_of(spans, is_it);
        if (is_new) add_spans(tensor, true);
        targets[i].push_back(is_new ? host_view(tensor) : Tensor());
      }
  }

  void run() {
    PlainCpu plain;
    std::vector<Tensor> inputs = tensors_in(stack);
    try {
      compute();
      store();
    } catch (const c10::Error &failure) {
      error = std::current_exception();
      // A bad index or a false condition, which a GPU can only find in the kernel.
      if (dynamic_cast<const c10::IndexError *>(&failure) || op.schema().name() == "aten::_assert_async")
        return emulator::fail_device_assertion();
      emulator::note_stand_in(op.schema().name(), failure.what_without_backtrace());
      store_stand_ins(inputs);
    }
  }

  void compute() {
    bool fused = op.schema().name() == "aten::_fused_dropout";  // which the CPU lacks
    if (!fused && (op.schema().name() != "aten::native_dropout" || stack[2].toOptional<bool>() == false))
      return op.callBoxed(stack);
    // The other takes no generator, and the CPU's default one belongs to the program.
    Tensor input = stack[0].toTensor();
    double kept = fused ? stack[1].toDouble() : 1 - stack[1].toDouble();
    Tensor mask = at::empty(input.sizes(), at::kBool).bernoulli_(kept, generator);
    stack = {input.mul(mask).mul_(kept ? 1 / kept : 0), mask};
  }

  void store() {
    for (size_t i = 0; i < targets.size(); i++) {
      std::vector<Tensor> values = tensors_in(stack[i]);
      for (size_t k = 0; k < std::min(values.size(), targets[i].size()); k++) {
        const Tensor &target = targets[i][k].toTensor(), &value = values[k];
        // Results that only the backward kernel reads may differ in shape between the devices.
        if (target.defined() && value.defined() && target.sizes() == value.sizes())
          target.copy_(value.is_quantized() ? value.int_repr() : value);
      }
    }
  }

  // They depend on every input and on the seed, so two runs still agree only if their inputs do.
  void store_stand_ins(const std::vector<Tensor> &inputs) {
    double digest = generator ? generator->current_seed() % 97 / 970.0 : 0;
    for (const Tensor &input : inputs)
      if (input.defined() && input.is_floating_point() && input.numel())
        digest = std::sin(digest + input.to(at::kDouble).mean().item<double>());
    for (const Stack &result : targets)
      for (const Tensor &target : tensors_in(result))
        if (target.defined() && target.is_floating_point()) target.fill_(digest);
  }
};

// A copy runs, since a graph may replay it.
void queue(const std::shared_ptr<Kernel> &kernel, c10::Device device) {
  emulator::queue_kernel(current_stream(device), kernel->op.schema().name(), kernel->spans,
                         [kernel] { Kernel(*kernel).run(); });
}

void queue_and_wait(const std::shared_ptr<Kernel> &kernel, c10::Device device) {
  emulator::queue_kernel(current_stream(device), kernel->op.schema().name(), kernel->spans,
                         [kernel] { kernel->run(); });
  c10::cuda::getCurrentCUDAStream(device.index()).synchronize();
  if (kernel->error) std::rethrow_exception(kernel->error);
}

// It follows from the state of the GPU's generator, so saving and restoring that state works.
std::optional<uint64_t> seed_of(const OperatorHandle &op, const Stack &arguments, c10::Device device) {
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) return std::nullopt;
  at::Generator generator = at::globalContext().defaultGenerator(device);
  for (const IValue &argument : arguments)
    if (argument.isGenerator()) generator = argument.toGenerator();
  return generator.current_seed() * 1000003 + generator.get_offset();
}

// For `nonzero` and its like, whose CUDA code would read the result's size from a kernel that did nothing.
void run_with_dynamic_shape(const OperatorHandle &op, const Stack &arguments, c10::Device device, Stack *stack) {
  auto kernel = std::make_shared<Kernel>(op, arguments, std::nullopt);
  queue_and_wait(kernel, device);
  stack->resize(stack->size() - arguments.size());
  // Torch's sparse code counts on the GPU's `nonzero` being in column-major order.
  bool by_column = op.schema().name() == "aten::nonzero";
  for (const Tensor &result : tensors_in(kernel->stack))
    stack->push_back(by_column ? result.t().contiguous().to(device).t() : result.contiguous().to(device));
}

// Whether the operators that it calls can do its work, each with values of its own.
bool is_composite(const std::string &name, const std::vector<Tensor> &tensors) {
  if (name == "aten::copy_") return tensors[0].device() != tensors[1].device();
  return name.starts_with("aten::_to_sparse") || name == "aten::_cudnn_rnn_flatten_weight";
}

void intercept(const OperatorHandle &op, c10::DispatchKeySet keys, Stack *stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  if (keys.highestPriorityTypeId() != c10::DispatchKey::CUDA) return op.redispatchBoxed(keys, stack);
  const std::string &name = op.schema().name();
  bool dynamic = op.hasTag(at::Tag::dynamic_output_shape) && name != "aten::index";  // which calls nonzero
  if (nested && !dynamic) return op.redispatchBoxed(keys, stack);

  Stack arguments(stack->end() - op.schema().arguments().size(), stack->end());
  std::vector<Tensor> tensors = tensors_in(arguments);
  auto first = std::ranges::find_if(tensors, on_gpu);
  if (first == tensors.end()) return op.redispatchBoxed(keys, stack);
  // A copy between two GPUs runs on the source's stream, and the target's waits for it.
  c10::Device home = first->device();
  c10::Device device = name == "aten::copy_" && on_gpu(tensors[1]) ? tensors[1].device() : home;
  if (dynamic) return run_with_dynamic_shape(op, arguments, device, stack);

  std::optional<uint64_t> seed = seed_of(op, arguments, device);
  long launches = emulator::pending_launches();
  {
    Nesting nesting(!is_composite(name, tensors));
    op.redispatchBoxed(keys, stack);
  }
  if (std::exchange(emulator::pending_launches(), launches) == launches) return;

  auto kernel = std::make_shared<Kernel>(op, arguments, seed);
  size_t count = op.schema().returns().size();
  IValue *results = stack->data() + stack->size() - count;
  kernel->write_results_to(c10::ArrayRef<IValue>(results, count));
  if (count == 1 && results->isScalar()) {  // as of `equal`
    queue_and_wait(kernel, device);
    *results = kernel->stack[0];
    return;
  }
  queue(kernel, device);
  if (home != device) emulator::order_streams(current_stream(home), current_stream(device));
}

bool needs_values(const OperatorHandle &op) {
  const std::string &name = op.operator_name().name;
  static const std::set<std::string> only_metadata{"aten::as_strided", "aten::record_stream", "aten::set_",
                                                   "aten::view"};
  return name.starts_with("aten::") && op.hasSchema() && !only_metadata.contains(name) &&
         (op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) || name == "aten::copy_") &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::BackendSelect);
}

}  // namespace

// BackendSelect is the last key before the device's own, and only factory functions use it.
extern "C" void emulator_intercept_operators() {
  auto &dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName &name : dispatcher.getAllOpNames())
    if (auto op = dispatcher.findOp(name); op && needs_values(*op))
      new c10::RegistrationHandleRAII(dispatcher.registerImpl(
          name, c10::DispatchKey::BackendSelect, c10::KernelFunction::makeFromBoxedFunction<&intercept>(),
          std::nullopt, nullptr, "the emulator"));
}
