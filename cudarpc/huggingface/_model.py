"""`from_pretrained`, and what it adds to the model's class."""

import contextlib
import functools
import numbers
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from cudarpc._base.sizes import parse_size
from cudarpc._checkpoint import replace_files
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import budget_of, parse_device, split_device, to_device
from cudarpc._training.placement import Placement
from cudarpc._training.remote_tensor import RemoteTensor
from cudarpc.futures import wait_all
from cudarpc.huggingface import _transformers
from cudarpc.huggingface._batching import new_manager, require_success
from cudarpc.huggingface._layout import ModelBlock, find_blocks, require_separate, share_out
from cudarpc.huggingface._ledger import WeightLedger
from cudarpc.huggingface._loading import Loader
from cudarpc.huggingface._packed import Packed
from cudarpc.huggingface._quantization import without_quantizer
from cudarpc.huggingface._recovery import Recovery
from cudarpc.huggingface._remote_stage import RemoteStage
from cudarpc.huggingface._saving import write_model
from cudarpc.huggingface._source import Source, load_latest
from cudarpc.huggingface._split import ModelSplit, start_loading
from cudarpc.huggingface._twin import SplitState
from cudarpc.optim._claims import between_steps


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    devices: str | torch.device | Sequence[str],
    *,
    offload: bool = False,
    auto_class: Any = None,
    local_device: str | torch.device | None = None,
    micro_batches: int = 1,
    recover: bool = False,
    **kwargs: Any,
) -> Any:
    """Load a transformers model, by default a causal language model, that no process need hold whole.

    `devices` is one local device, such as "cuda+remat", or a list of remote ones, such as "w1/cuda:0+remat",
    which share the blocks out by their budgets. The rest then stays on `local_device`: by default the CPU,
    under remat if it has a budget. `offload` lets weights leave the memory of each remat device.
    `micro_batches` cuts a training batch, so that the workers overlap. With `recover`, a worker that has been
    restarted loads its blocks again. Other keywords, such as `dtype` and `revision`, are transformers'.
    """
    remote_devices, local = _parse_devices(devices, local_device, offload)
    if auto_class is not None and not isinstance(auto_class, type):
        raise TypeError(f"auto_class must be a class, such as transformers.AutoModel, not {auto_class!r}")
    if isinstance(micro_batches, bool) or not isinstance(micro_batches, numbers.Integral):
        raise TypeError(f"micro_batches must be a whole number, not {micro_batches!r}")
    if micro_batches < 1:
        raise ValueError(f"micro_batches must be 1 or more, not {micro_batches}")
    if not isinstance(recover, bool):
        raise TypeError(f"recover must be True or False, not {recover!r}")
    if (micro_batches > 1 or recover) and not remote_devices:
        name = "recover" if recover else "micro_batches"
        raise ValueError(f"{name} is for a split model, and this one is all on {local.name!r}")

    def load() -> tuple[Any, str | None]:
        source = Source(name_or_folder, auto_class or AutoModelForCausalLM, kwargs)
        return _load(source, remote_devices, local, offload, int(micro_batches), recover)

    model, warning = load_latest(name_or_folder, kwargs, load)
    if warning:
        warnings.warn(warning, stacklevel=2)
    return model


def _load(
    source: Source,
    remote_devices: list[str],
    local: Placement,
    offload: bool,
    micro_batches: int,
    recover: bool,
) -> tuple[Any, str | None]:
    """The model, and a warning for its user."""
    with torch.inference_mode(False), torch.no_grad():
        model = source.skeleton()
        source.load_generation_settings(model)
        loader = Loader(source, model)
        loader.fit_model_to_files()
        blocks = find_blocks(model) if remote_devices else []
        warning = _check_missing(model, loader, source)
        stages = [RemoteStage(device, offload, local.device) for device in remote_devices]
        runs = share_out(blocks, [stage.budget for stage in stages]) if stages else []
        require_separate(model, runs)
        loader.require_equal_ties()
        loading = [start_loading(stage, run, source, loader) for stage, run in zip(stages, runs, strict=True)]
        try:
            _initialize_the_rest(model, loader)
            with _without(blocks):
                _load_here(model, loader, local, offload and local.is_remat)
        except BaseException:
            for each in loading:
                each.cancel()
            raise
        for stage, run, stand_ins in zip(stages, runs, wait_all(loading), strict=True):
            if recover:
                names = {id(each): loader.stored_name(each) for block in run for each in block.weights()}
                stage.ledger = WeightLedger(
                    stage.worker, {str(names[key]): stand_ins[key] for key in stand_ins}
                )
            _replace(model, stand_ins)
    _transformers.set_conversions(model, loader.conversions)
    model.__class__ = _extended(type(model))  # type: ignore[arg-type]
    model.eval()
    if stages:
        vars(model)["_split"] = split = ModelSplit(stages, runs, micro_batches)
        vars(model)["_split_offloads"] = offload
        if recover:
            split.recovery = Recovery(stages, source, source.for_saves(model))
        split.update()
    source.load_adapter(model)
    return model, warning


class _Methods:
    """What is mixed into the model's class."""

    def remote_parameters(self: Any) -> list[RRef[torch.nn.Parameter]]:
        """References to all parameters, in the order of `parameters()`, for a `DistributedOptimizer`."""
        if split := vars(self).get("_split"):
            split.update()
        return [p.remote.reference if isinstance(p, RemoteTensor) else RRef(p) for p in self.parameters()]  # type: ignore[misc]

    def __getstate__(self: Any) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[assignment]
        if split := state.pop("_split", None):
            return {"_split": SplitState(self, split, state["_split_offloads"]), **state}
        return state

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        if split := state.get("_split"):
            vars(self)["_split"] = split.split_for(self)

    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        """As torch's. This is all that a model that is to recover sees of a `PeftModel`'s save."""
        if (split := vars(self).get("_split")) and split.recovery and not kwargs.get("keep_vars"):
            split.recovery.note_adapters(self)
        return super().state_dict(*args, **kwargs)  # type: ignore[misc]

    def init_continuous_batching(
        self: Any,
        generation_config: Any = None,
        continuous_batching_config: Any = None,
        workload_hints: Any = None,
    ) -> Any:
        """As transformers'. A split model's pages are on its workers, and each has a batch in flight."""
        make = super().init_continuous_batching  # type: ignore[misc]
        arguments = generation_config, continuous_batching_config, workload_hints
        return new_manager(self, make, *arguments) if "_split" in vars(self) else make(*arguments)

    def generate_batch(self: Any, *args: Any, **kwargs: Any) -> Any:
        """As transformers', but a split model raises the error of a request that fails."""
        return require_success(super().generate_batch(*args, **kwargs))  # type: ignore[misc]

    def save_pretrained(
        self: Any,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: Mapping[str, torch.Tensor] | None = None,
        *,
        max_shard_size: int | str = "5GB",
        save_original_format: bool = True,
        **kwargs: Any,
    ) -> None:
        """As transformers', within every process's budget. The folder always holds one whole save."""
        save = super(_Methods, without_quantizer(self)).save_pretrained  # type: ignore[misc]
        if _transformers.has_adapters(self) and kwargs.get("push_to_hub"):
            save(save_directory, is_main_process, state_dict, **kwargs)
            return
        for name in ("push_to_hub", "variant", "distributed_checkpoint"):
            if kwargs.get(name):
                raise ValueError(f"This model's save_pretrained does not take {name}. It has a push_to_hub()")
        if not is_main_process:
            return
        if split := vars(self).get("_split"):
            split.restore()
        with between_steps(self.parameters()):
            if _transformers.has_adapters(self):
                write = functools.partial(save, state_dict=state_dict, **kwargs)
                replace_files(Path(save_directory).expanduser(), write)
                if split and split.recovery:
                    split.recovery.note_adapters(self)
                return
            state = self.state_dict(keep_vars=True) if state_dict is None else state_dict
            write_settings = functools.partial(save, state_dict={}, **kwargs)
            limit = parse_size(max_shard_size, "max_shard_size")
            write_model(self, state, save_directory, write_settings, limit, save_original_format)
            self._note_stored_in(save_directory)

    def _note_stored_in(self: Any, folder: str | os.PathLike[str]) -> None:
        """`nn.save` and `nn.load` call this too."""
        if (split := vars(self).get("_split")) and split.recovery:
            split.recovery.note_saved(self, folder)


@functools.cache
def _extended(cls: type) -> Any:
    """Transformers looks a model up by the name and module of its class, so those stay."""
    return type(
        cls.__name__, (_Methods, cls), {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    )


def _parse_devices(devices: Any, local_device: Any, offload: bool) -> tuple[list[str], Placement]:
    remote: Any
    if isinstance(devices, torch.device) or (isinstance(devices, str) and "/" not in devices):
        if local_device is not None:
            raise ValueError(f"local_device is for a split model, and this one is all on {str(devices)!r}")
        remote, local_device = [], devices
    else:
        remote = [devices] if isinstance(devices, str) else devices
        if (
            not isinstance(remote, Sequence)
            or not remote
            or not all(isinstance(each, str) for each in remote)
        ):
            raise TypeError(
                "devices must be a local device, such as 'cuda+remat', or a list of remote ones, such as "
                f"['worker1/cuda:0', 'worker2/cuda:0'], not {devices!r}"
            )
    if local_device is None:
        local_device = "cpu" if budget_of("cpu") is None else "cpu+remat"
    device, is_remat = parse_device(local_device)
    local = Placement(f"{device}+remat" if is_remat else str(device))
    if offload and not any(split_device(each.strip())[1] for each in (*remote, local.name)):
        raise ValueError(f"offload=True needs a remat device, such as '{[*remote, local.name][0]}+remat'")
    return list(remote), local


def _check_missing(model: PreTrainedModel, loader: Loader, source: Source) -> str | None:
    """Refuse a checkpoint that lacks most weights. For a few, such as a new head, return a warning."""
    weights = {id(each): each for each in model.state_dict(keep_vars=True).values()}
    optional = _transformers.patterns_that_may_be_missing(model)
    missing = {
        loader.names[key][0]: each.nbytes
        for key, each in weights.items()
        if loader.stored_name(each) is None and not any(re.search(p, loader.names[key][0]) for p in optional)
    }
    problem = f"{source.name} lacks {len(missing)} weights of {type(model).__name__}, as {list(missing)[:4]}"
    absent = [size for name, size in missing.items() if name not in loader.mismatched]
    if 2 * sum(absent) > sum(each.nbytes for each in weights.values()):
        raise ValueError(f"{problem}. It has names such as {list(source.files.file_of)[:3]}")
    return f"{problem}. They are newly initialized, and need training" if missing else None


def _initialize_the_rest(model: PreTrainedModel, loader: Loader) -> None:
    """Give values to what no file has, such as rotary frequencies. On the meta device this costs nothing."""
    tensors = [*model.parameters(), *model.buffers()]
    unstored = [each for each in tensors if each.is_meta and loader.stored_name(each) is None]
    made = {id(each): _like(each, torch.zeros_like(each, device="cpu")) for each in unstored}
    # A tied weight is initialized once, as its source. Under its other names it stays on the meta device.
    tied = {name: model.get_parameter_or_buffer(name) for name in model.all_tied_weights_keys}
    _replace(model, made)
    for name, each in tied.items():
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, each)
    model.initialize_weights()
    _replace(model, made)


def _load_here(model: PreTrainedModel, loader: Loader, local: Placement, offload: bool) -> None:
    weights = {loader.stored_name(each): each for each in model.state_dict(keep_vars=True).values()}
    stored = {name: each for name, each in weights.items() if name is not None}
    values = loader.read(stored, local.name, offload)
    _replace(model, {id(each): _like(each, values[name]) for name, each in stored.items()})
    to_device(model, local.name, offload)


def _like(old: torch.Tensor, value: torch.Tensor | Packed) -> torch.Tensor | Packed:
    if isinstance(old, torch.nn.Parameter) and not isinstance(value, Packed):
        return torch.nn.Parameter(value, old.requires_grad)
    return value


def _replace(model: torch.nn.Module, new: Mapping[int, torch.Tensor | Packed]) -> None:
    """`new` is by the id of the tensor that each replaces, under all its names."""
    for module in model.modules():
        options = {"recurse": False, "remove_duplicate": False}
        for name, old in [*module.named_parameters("", **options), *module.named_buffers("", **options)]:
            if isinstance(value := new.get(id(old)), Packed):
                value.put_in(module)
            elif value is not None:
                setattr(module, name, value)


@contextlib.contextmanager
def _without(blocks: Sequence[ModelBlock]) -> Iterator[None]:
    for block in blocks:
        setattr(block.siblings, block.name.rpartition(".")[2], None)
    try:
        yield
    finally:
        for block in blocks:
            setattr(block.siblings, block.name.rpartition(".")[2], block.module)
