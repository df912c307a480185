"""Every private name of torch's that cudarpc leans on, each with the feature that needs it and the reason.

No other module names one. If some torch lacks a name, importing this still works, and using the name raises
an error that says which feature is lost.
"""

import functools
import operator
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch


class _Missing:
    """Stands in for a name that this torch lacks."""

    def __init__(self, path: str, feature: str) -> None:
        self._path, self._feature = path, feature

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            f"{self._feature} cannot be used with torch {torch.__version__}, which has no {self._path}. "
            "Install a torch that this cudarpc supports, or a newer cudarpc"
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self()


def _name(path: str, feature: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return _Missing(path, feature)


def _attribute(name: str, feature: str) -> Callable[[Any], Any]:
    """A getter of a private attribute of torch's objects."""

    def get(owner: Any) -> Any:
        try:
            return getattr(owner, name)
        except AttributeError:
            return _Missing(f"{type(owner).__name__}.{name}", feature)

    return get


_FUTURES = "A future"
# The C++ base of every torch future.
Future = _name("torch._C.Future", _FUTURES)


def wrap_future_waits(collect_all: Callable[..., Any], wait: Callable[..., Any]) -> None:
    """Wrap the functions behind `torch.futures.collect_all` and `torch.jit.wait`. Each gets the original."""
    for name, wrapper in (("_collect_all", collect_all), ("wait", wait)):
        if original := getattr(torch._C, name, None):
            setattr(torch._C, name, functools.wraps(original)(functools.partial(wrapper, original)))


_CALLS = "A call"
# A thread's stacks of modes, which torch offers no public way to see or to move to another thread.
function_mode_count = _name("torch._C._len_torch_function_stack", _CALLS)
push_function_mode = _name("torch._C._push_on_torch_function_stack", _CALLS)
pop_function_mode = _name("torch._C._pop_torch_function_stack", _CALLS)
dispatch_mode_count = _name("torch._C._len_torch_dispatch_stack", _CALLS)
push_dispatch_mode = _name("torch._C._push_on_torch_dispatch_stack", _CALLS)
pop_dispatch_mode = _name("torch._C._pop_torch_dispatch_stack", _CALLS)
top_saved_tensors_hooks = _name("torch._C._autograd._top_saved_tensors_default_hooks", _CALLS)
push_saved_tensors_hooks = _name("torch._C._autograd._push_saved_tensors_default_hooks", _CALLS)
pop_saved_tensors_hooks = _name("torch._C._autograd._pop_saved_tensors_default_hooks", _CALLS)
# Negative unless forward-mode derivatives are being taken. Asking each tensor for its tangent is far slower.
dual_level: Any = functools.partial(vars(torch.autograd.forward_ad).get, "_current_level", 0)
# Where `set_default_device` remembers, by thread, the mode that it pushed.
default_device_holder = _name("torch._GLOBAL_DEVICE_CONTEXT", _CALLS)
# The guard inside `torch.inference_mode`, at a third of the cost. It restores all of autograd's switches.
InferenceMode = _name("torch._C._InferenceMode", _CALLS)

_TENSORS = "Sending a tensor"
# One call tells an ordinary CPU tensor from a conjugate, sparse, nested or wrapped one.
dispatch_keys = _name("torch._C._dispatch_keys", _TENSORS)
# The address of its C++ object, in which the core finds those keys.
tensor_address = _attribute("_cdata", _TENSORS)
# Several times quicker than `torch.empty_strided`, and it keeps the GIL.
empty_strided_cpu = _name("torch._C._dynamo.guards._empty_strided_cpu", _TENSORS)
# A subclass is taken apart and put together again without running its own `__torch_function__` or `__new__`.
DisableTorchFunctionSubclass = _name("torch._C.DisableTorchFunctionSubclass", "A tensor subclass")
make_subclass = _name("torch.Tensor._make_subclass", "A tensor subclass")

# A sparse tensor's parts, which the public methods give only if it is coalesced.
coo_indices = _name("torch.Tensor._indices", "A sparse tensor")
coo_values = _name("torch.Tensor._values", "A sparse tensor")
# What torch pickles a subclass as. Its arguments name the device, which a device map may change.
rebuild_subclass = _name("torch._tensor._rebuild_from_type_v2", "A tensor subclass")
# Torch's own pickling uses typed storages, whose public ways in and out warn that they are deprecated.
untyped_storage_of = _attribute("_untyped_storage", _TENSORS)


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> object:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


# Torch 2.16 still has scripted functions, but no `torch.jit.load`.
load_script = _name("torch.jit._serialization.load", "Calling a TorchScript function")

_BACKWARD = "Backward across workers"
# The one function through which every backward enters the engine. Torch has no hook there.
run_backward = _name("torch.autograd.graph._engine_run_backward", _BACKWARD)
# The types of a leaf's node and of a custom function's node, by which a walk of the graph knows its ends.
AccumulateGrad = _name("torch._C._functions.AccumulateGrad", _BACKWARD)
node_type_of = _attribute("_backward_cls", _BACKWARD)
# The engine runs ready nodes by sequence number, and nodes that wait for another worker must come last.
sequence_number_getter = _attribute("_sequence_nr", _BACKWARD)
sequence_number_setter = _attribute("_set_sequence_nr", _BACKWARD)


def wrap_backward_entry(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replace the function that `torch.autograd.backward` and `grad` call to enter the engine."""
    entry = _attribute("_engine_run_backward", _BACKWARD)(torch.autograd)
    if isinstance(entry, _Missing):
        entry()
    vars(torch.autograd)["_engine_run_backward"] = wrap(entry)


# The communication hook of torch's DistributedDataParallel, which the switch runs on a context's gradients.
communication_hooks_of = _attribute("_comm_hooks", "replace_torch_rpc")

_DATA_PARALLEL = "DistributedDataParallel"
# Whether a backward is running, whether it computes every gradient, and a way to run code at its end.
current_backward_id = _name("torch._C._current_graph_task_id", "Telling forward from backward")
backward_is_complete = _name("torch.autograd._is_checkpoint_valid", _DATA_PARALLEL)
call_after_backward = _name("torch.autograd.Variable._execution_engine.queue_callback", _DATA_PARALLEL)

# Groups use Gloo and NCCL without registering them with torch, and only these set them up.
_COLLECTIVES = "A collective"
GlooOptions = _name("torch.distributed.ProcessGroupGloo._Options", _COLLECTIVES)
# The tensor of which one is a view, whose graph a write to the view changes.
base_of = _attribute("_base", _COLLECTIVES)
default_timeout_setter = _attribute("_set_default_timeout", _COLLECTIVES)


def with_settings(options: Any, **settings: object) -> Any:
    """A c10d backend's `options`, whose fields are all private, with these set."""
    for name, value in settings.items():
        setattr(options, f"_{name}", value)
    return options


# Copies many tensors with a few kernels.
foreach_copy = _name("torch._foreach_copy_", "Copying many tensors")

_STREAMS = "A device stream"
# Returns to a device without making a context on it, as `set_device_index` would.
maybe_exchange_device = _name("torch._C._accelerator_maybeExchangeDevice", _STREAMS)
# They free a storage's CUDA memory outside its destructor, in which an error would abort the process.
storage_address = _name("torch._C.StorageBase._cdata.__get__", _STREAMS)
owns_cuda_memory = _name("torch._C._has_Standard_Deleter", _STREAMS)
free_cuda_memory = _name("torch._C._free_And_Remove_DeleterFn", _STREAMS)
# The C type whose setters and methods replace a tensor's memory, and a guard that hides operators from modes.
TensorBase = _name("torch._C.TensorBase", _STREAMS)
DisableTorchDispatch = _name("torch._C._DisableTorchDispatch", _STREAMS)
# Wraps memory that torch did not allocate, without asking CUDA whose it is.
storage_at = _name("torch._C._construct_storage_from_data_pointer", "CUDA IPC")

# Torch's own walk through nested containers, which knows the types that libraries register with it.
pytree = _name("torch.utils._pytree", "Tensors inside containers")
# One call in place of one for each type of device.
any_autocast_enabled = _name("torch._C._is_any_autocast_enabled", "Autocast across workers")

_MODELS = "A model over several workers"
# The one operator to which `GradScaler` gives an optimizer's gradients. It has no hook for the optimizer.
unscale_gradients = _name("torch._amp_foreach_non_finite_check_and_unscale_", "GradScaler")
# Counts the writes to a tensor, so that a change is seen without reading it.
version_of = _attribute("_version", _MODELS)
# What `tensor.data = other` asks before it takes the memory of `other`, and a key that only subclasses have.
can_take_data = _name("torch.ops.aten._has_compatible_shallow_copy_type.default", _MODELS)
SUBCLASS_KEY = "PythonTLSSnapshot"
# `swap_tensors` refuses a tensor that has another holder.
use_count_of = _attribute("_use_count", _MODELS)
# A tensor with no memory of its own that sees only operators, and which arguments each of them writes.
make_wrapper_subclass = _name("torch.Tensor._make_wrapper_subclass", _MODELS)
no_torch_function_override = _name("torch._C._disabled_torch_function_impl", _MODELS)
schema_of = _attribute("_schema", _MODELS)

# The tables of the hooks that a call of a module runs, and of the options with which those were registered.
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
HOOK_OPTIONS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
# What expects to see every module or operator of a forward, and so would miss those on other workers.
has_global_module_hooks = _name("torch.nn.modules.module._has_any_global_hook", _MODELS)
dispatch_mode_at = _name("torch._C._get_dispatch_stack_at", _MODELS)
function_mode_at = _name("torch._C._get_function_stack_at", _MODELS)
DEFAULT_DEVICE_MODE = "torch.utils._device", "DeviceContext"
is_tracing = _name("torch._C._is_tracing", _MODELS)


def process_settings() -> dict[str, tuple[Callable[[], Any], Callable[[Any], object]]]:
    """The getter and setter of each switch that all threads share and that chooses among kernels.

    Several have no public form. A setter may also change the settings that come after it.
    """
    attention = ("flash", "fa3", "mem_efficient", "math", "cudnn", "overrideable")
    names = {f"{each}_sdp_enabled": f"sdp_use_{each}" for each in attention}
    same = """sdp_priority_order math_sdp_allow_fp16_bf16_reduction float32_matmul_precision cudnn_allow_tf32
        cudnn_enabled cudnn_benchmark cudnn_deterministic mkldnn_enabled mkldnn_deterministic nnpack_enabled
        cublas_allow_fp16_accumulation deterministic_fill_uninitialized_memory"""
    names |= {each: each for each in same.split()}
    c = vars(torch._C)
    found = {get: (c[f"_get_{get}"], c[f"_set_{put}"]) for get, put in names.items() if f"_get_{get}" in c}
    for kind in ("fp16", "bf16"):
        name = f"cublas_allow_{kind}_reduced_precision_reduction"
        found[name] = c[f"_get_{name}"], functools.partial(_with_each, c[f"_set_{name}"])
    layers = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")]
    for where in [("generic", "all"), *layers]:
        found[".".join(where)] = (
            functools.partial(c["_get_fp32_precision_getter"], *where),
            functools.partial(c["_set_fp32_precision_setter"], *where),
        )
    found["deterministic_algorithms"] = (
        lambda: (c["_get_deterministic_algorithms"](), c["_get_deterministic_algorithms_warn_only"]()),
        lambda value: c["_set_deterministic_algorithms"](value[0], warn_only=value[1]),
    )
    return found


def _with_each(function: Callable[..., object], values: tuple[Any, ...]) -> None:
    function(*values)


# The wrapper that `torch.compile` makes of a module, its name for that module, and the key of extra state.
COMPILED_MODULE = "torch._dynamo.eval_frame", "OptimizedModule"
COMPILED_CHILD = "_orig_mod"
EXTRA_STATE = "_extra_state"

_REMAT = "cudarpc.remat"
# Remat works below autograd, where torch has no public interface. An operator, and a mode that sees each one.
if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    OpOverload = _name("torch._ops.OpOverload", _REMAT)
    TorchDispatchMode = _name("torch.utils._python_dispatch.TorchDispatchMode", _REMAT)
# An operator's C++ function, which saves a Python frame; its kernel for one key; and which kernels it has.
function_of = _attribute("_op", _REMAT)
function_by_key_of = _attribute("_op_dk", _REMAT)
has_kernel = _name("torch._C._dispatch_has_kernel_for_dispatch_key", _REMAT)
dispatch_key_for_device = _name("torch._C._dispatch_key_for_device", _REMAT)
# A replay must run under the same state of the dispatcher as the first run, wherever it happens.
DispatchKey = _name("torch._C.DispatchKey", _REMAT)
DispatchKeySet = _name("torch._C.DispatchKeySet", _REMAT)
ForceDispatchKeyGuard = _name("torch._C._ForceDispatchKeyGuard", _REMAT)
DisableTorchFunction = _name("torch._C.DisableTorchFunction", _REMAT)
DisableAutocast = _name("torch._C._DisableAutocast", _REMAT)
# Makes C++ raise, and not crash, when it asks for the memory of a tensor that has none.
forbid_raw_access = _name("torch._C._set_throw_on_mutable_data_ptr", _REMAT)
# The parts of a tensor that its storage, shape and strides do not give.
set_conjugate = _name("torch._C._set_conj", _REMAT)
set_negative = _name("torch._C._set_neg", _REMAT)
is_zero_tensor = _name("torch.Tensor._is_zerotensor", _REMAT)
# Whether a backward pass leaves the saved tensors alive.
backward_keeps_graph = _name("torch._C._autograd._get_current_graph_task_keep_graph", _REMAT)
# As `version_of`, with no Python frame.
tensor_version = operator.attrgetter("_version")
# What `no_grad` calls, which a function mode sees.
set_grad_mode = _name("torch._C._set_grad_enabled", _REMAT)
# The number that autograd will give its next node.
next_sequence_number = _name("torch._C._autograd._get_sequence_nr", _REMAT)
# Shows whether a collective or a custom operator still has a storage.
storage_use_count = _name("torch._C._storage_Use_Count", _REMAT)
# The tensor types for which optimizers and clipping choose their `foreach` kernels.
optimizer_foreach_types = _name("torch.optim.optimizer._foreach_supported_types", _REMAT)
clipping_foreach_types = _name("torch.utils._foreach_utils._foreach_supported_types", _REMAT)
# What `Module.to` calls, which modules override.
apply_of = _attribute("_apply", _REMAT)
# The last step of `swap_tensors`, which refuses a tensor that a graph or a view refers to.
swap_tensor_contents = _name("torch._C._swap_tensor_impl", _REMAT)
# A swap loses a parameter's hooks, so they are set again.
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
# A module's call with its hooks, and the attribute that takes its place if set, and is not pickled.
call_of = _attribute("_call_impl", _REMAT)
COMPILED_CALL = "_compiled_call_impl"
# `Module.__call__` as torch defines it, whatever a subclass or a patch has put in its place.
plain_call = _name("torch.nn.Module._wrapped_call_impl", _MODELS)
# How a plain module saves and loads its own weights, for a layer whose base class does otherwise.
save_to_state_dict = _name("torch.nn.Module._save_to_state_dict", _MODELS)
load_from_state_dict = _name("torch.nn.Module._load_from_state_dict", _MODELS)
# Where a module keeps the hooks of `state_dict`.
STATE_DICT_HOOKS = "_state_dict_hooks"
# Its forward pre-hooks, which tell the attributes that weight norm and pruning compute before each call.
FORWARD_PRE_HOOKS = "_forward_pre_hooks"
# How torch marks a parameter that is a subclass.
IS_PARAMETER = "_is_param"
# Behind `pad_packed_sequence`. One of its results must stay a plain tensor.
pad_packed_sequence = _name("torch._pad_packed_sequence", _REMAT)
# Their results must stay plain too.
shape_as_tensor = _name("torch._shape_as_tensor", _REMAT)
flatten_dense_tensors = _name("torch._C._nn.flatten_dense_tensors", _REMAT)
# Inside `torch.func`'s transforms a tensor of the plain type may wrap a remat tensor, and has no storage.
is_transformed = _name("torch._C._functorch.is_functorch_wrapped_tensor", _REMAT)
transforms_are_active = _name("torch._C._are_functorch_transforms_active", _REMAT)
# `make_fx` passes over a subclass's operators, and would take their results for constants.
dispatch_mode_of_kind = _name("torch._C._get_dispatch_mode", _REMAT)
TRACING_MODE = _name("torch._C._TorchDispatchModeKey.PROXY", _REMAT)
# Behind `flatten_parameters`: lays an RNN's weights out in one buffer, as cuDNN wants them.
flatten_rnn_weights = _name("torch._cudnn_rnn_flatten_weight", "An RNN under remat")
can_flatten_rnn_weights = _name("torch._use_cudnn_rnn_flatten_weight", "An RNN under remat")
# The settings under which a kernel runs. Their public getters take up to 50 times as long.
float32_precision = _name("torch._C._get_fp32_precision_getter", _REMAT)
deterministic_algorithms = _name("torch._C._get_deterministic_algorithms", _REMAT)
mkldnn_enabled = _name("torch._C._get_mkldnn_enabled", _REMAT)
nnpack_enabled = _name("torch._C._get_nnpack_enabled", _REMAT)
cudnn_enabled = _name("torch._C._get_cudnn_enabled", _REMAT)
cudnn_benchmark = _name("torch._C._get_cudnn_benchmark", _REMAT)
cudnn_deterministic = _name("torch._C._get_cudnn_deterministic", _REMAT)
float16_reduction = _name("torch._C._get_cublas_allow_fp16_reduced_precision_reduction", _REMAT)
bfloat16_reduction = _name("torch._C._get_cublas_allow_bf16_reduced_precision_reduction", _REMAT)
float16_accumulation = _name("torch._C._get_cublas_allow_fp16_accumulation", _REMAT)
blas_library = _name("torch._C._get_blas_preferred_backend", _REMAT)
linalg_library = _name("torch._C._get_linalg_preferred_backend", _REMAT)
# The library through which torch's own OpenMP and MKL are reached.
extension_path = _name("torch._C:__file__", _REMAT)

_COMPILING = "torch.compile under remat"
# Whether this thread is compiling. `torch.compiler.is_compiling` answers for the whole process.
current_compilation = _name("torch._guards.CompileContext.try_get", _COMPILING)
_frames = _name("torch._C._dynamo.eval_frame", _COMPILING)


def skip_frames(function: Callable[..., Any], recursive: bool) -> None:
    """Keep Dynamo from compiling the frames of `function`, and with `recursive` those that it calls.

    Unlike `torch.compiler.disable`, this and the next add nothing to a call, and do not import the compiler.
    """
    if not isinstance(_frames, _Missing):
        skip, default = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
        strategy = _frames._FrameExecStrategy(skip, skip if recursive else default)
        _frames.set_code_exec_strategy(function.__code__, strategy)


def never_inline(function: Callable[..., Any]) -> None:
    """Make Dynamo break its graph at a call of `function`."""
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)


def import_compiler() -> None:
    """Do now what the first call of a meta kernel would."""
    _name("torch._dynamo", _COMPILING)


def hook_compiler(
    tensor_types: tuple[type, ...], compile_graph: Callable[..., Any], call_compiled: Callable[..., Any]
) -> None:
    """Have Dynamo trace `tensor_types` as plain tensors, and put the two functions around its later stages.

    Torch's public protocol is for subclasses that wrap real tensors, and has no say in how a graph is run.
    This imports the compiler. If it raises for a missing name, it has changed nothing.
    """
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.variables import builder
    from torch._inductor.output_code import CompiledFxGraph

    wrapper: Any = builder.VariableBuilder
    tables = [wrapper._type_dispatch_impl(trace_numpy) for trace_numpy in (False, True)]
    subclass_of, backend, run = (
        builder.infer_subclass_type,
        OutputGraph.call_user_compiler,
        CompiledFxGraph.__call__,
    )
    for table in tables:
        table.update(dict.fromkeys(tensor_types, table[torch.Tensor]))
    vars(builder)["infer_subclass_type"] = lambda value: (
        None if type(value) in tensor_types else subclass_of(value)
    )
    OutputGraph.call_user_compiler = lambda self, graph, examples: compile_graph(  # type: ignore[method-assign, assignment]
        functools.partial(backend, self, graph, examples), graph, examples
    )
    CompiledFxGraph.__call__ = lambda self, inputs: call_compiled(self, functools.partial(run, self), inputs)  # type: ignore[method-assign]


_global_step_pre_hooks = _name("torch.optim.optimizer._global_optimizer_pre_hooks", _REMAT)


def step_pre_hooks(optimizer: torch.optim.Optimizer) -> list[Callable[..., Any]]:
    """In the order in which they run. A later one could change what an earlier one has seen."""
    return [*_global_step_pre_hooks.values(), *optimizer_hooks(optimizer, "step_pre")]


def optimizer_hooks(optimizer: torch.optim.Optimizer, event: str) -> list[Callable[..., Any]]:
    """What `register_<event>_hook` has registered. An override of `state_dict` must call them itself."""
    return list(getattr(optimizer, f"_optimizer_{event}_hooks").values())
