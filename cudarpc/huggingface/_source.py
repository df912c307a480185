"""A pretrained model's configuration and files, which each process finds for itself."""

import copy
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, initialization
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import build_glob_alternation
from transformers.integrations.peft import maybe_load_adapters
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, LoadStateDictConfig
from transformers.utils.hub import resolve_revision

from cudarpc._checkpoint import digest_of, finish_save, read_latest
from cudarpc.huggingface import _quantization, _transformers
from cudarpc.huggingface._weight_files import WeightFiles

T = TypeVar("T")

_HUB_OPTIONS = {
    "cache_dir": None,
    "force_download": False,
    "local_files_only": False,
    "proxies": None,
    "revision": None,
    "subfolder": "",
    "token": None,
}
_NO_EFFECT = ("low_cpu_mem_usage", "use_safetensors", "weights_only")
_PLACING = ("device_map", "max_memory", "offload_folder", "offload_buffers", "tp_plan", "distributed_config")
_UNSUPPORTED = (
    "gguf_file", "state_dict", "output_loading_info", "use_kernels", "kernel_config", "fusion_config",
)  # fmt: skip

_building = threading.Lock()  # transformers sets the process's default dtype while it builds


def load_latest(name_or_folder: str | os.PathLike[str], options: dict[str, Any], load: Callable[[], T]) -> T:
    """What `load` returns. It is called again if a save replaces the model before all have opened it."""
    folder = Path(name_or_folder, options.get("subfolder") or "").expanduser()
    return read_latest(folder, load) if os.path.isdir(folder) else load()


class Source:
    """The arguments of `from_pretrained`, and the files that they lead to. It can be sent."""

    def __init__(
        self, name_or_folder: str | os.PathLike[str], auto_class: Any, options: dict[str, Any]
    ) -> None:
        options = dict(options)
        for name in (*_PLACING, *_UNSUPPORTED, *_NO_EFFECT):
            if options.pop(name, None) and name not in _NO_EFFECT:
                advice = ": `devices` and `offload` say where the model goes" if name in _PLACING else ""
                raise ValueError(f"cudarpc's from_pretrained does not take {name}{advice}")
        self.key_mapping = options.pop("key_mapping", None)
        self.ignores_mismatched_sizes = bool(options.pop("ignore_mismatched_sizes", False))
        self._auto_class = auto_class
        hub = {name: options.pop(name, default) for name, default in _HUB_OPTIONS.items()}
        self._locate(name_or_folder, hub)
        self._adapter_name = options.pop("adapter_name", "default")
        self._adapter, base, self._adapter_options = maybe_load_adapters(
            self.name, self._hub, **options.pop("adapter_kwargs", None) or {}
        )
        self._adapter_hub = self._hub
        if base != self.name:
            self._locate(base, hub)
        self._generation_config = options.pop("generation_config", None)
        torch_dtype = options.pop("torch_dtype", None)
        self._dtype: Any = options.pop("dtype", None) or torch_dtype or "auto"
        variant = options.pop("variant", None)
        self._quantization_config = options.pop("quantization_config", None)
        self._options = options
        config, _ = self._read_config()  # its errors say best what is wrong with a name
        _quantization.require_known(config, self._quantization_config, self.name)
        self.files = WeightFiles(self.name, self._hub, config, variant)

    def __getstate__(self) -> dict[str, Any]:
        """A worker's skeleton never runs, so it does without an attention that is registered only here."""
        name = self._options.get("attn_implementation")
        function = ALL_ATTENTION_FUNCTIONS.get(name) if isinstance(name, str) else None
        if function is None or getattr(function, "__module__", "").startswith("transformers."):
            return vars(self)
        return vars(self) | {"_options": self._options | {"attn_implementation": "eager"}}

    def skeleton(self) -> PreTrainedModel:
        """The model on the meta device."""
        config, options = self._read_config()
        quantizer = _quantization.quantizer_for(config, self._quantization_config)
        if self._dtype == "auto":
            stored = {} if config.dtype else self.files.first()
            described = {key: torch.empty(0, dtype=each.dtype, device="meta") for key, each in stored.items()}
            self._dtype = _transformers.automatic_dtype(config, self.files.metadata, described)
        dtype = getattr(torch, self._dtype, None) if isinstance(self._dtype, str) else self._dtype
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"dtype must be 'auto', a torch.dtype or its name, not {self._dtype!r}")
        self._dtype = dtype
        build = self._builder(config, options.pop("trust_remote_code", None))
        options.pop("code_revision", None)
        with _building, torch.device("meta"), initialization.meta_device_safe_creation_ops():
            model: PreTrainedModel = build(config, dtype=dtype, **options)
            if quantizer is not None:
                _quantization.prepare(model, quantizer, dtype)
        if plan := _transformers.dtype_plan(model, dtype):
            pattern, globs, _ = build_glob_alternation(list(plan))
            for name, tensor in model.state_dict(keep_vars=True).items():
                if (match := pattern.search(name)) and match.lastgroup:
                    tensor.data = tensor.data.to(plan[globs[match.lastgroup]])
        return model

    def load_generation_settings(self, model: Any) -> None:
        if model.can_generate() and hasattr(model, "adjust_generation_fn"):
            # Under an auto class, transformers passes on only the options that the configuration has left.
            is_auto = not issubclass(self._auto_class, PreTrainedModel)
            options = {"trust_remote_code": None} | (self._read_config()[1] if is_auto else self._options)
            options.pop("config", None)
            options.pop("code_revision", None)
            model.adjust_generation_fn(
                self._generation_config, is_auto, None, self.name, **self._hub, **options
            )

    def for_saves(self, model: PreTrainedModel) -> Callable[[Path], "Source"]:
        """What opens a folder that `model`, which was loaded from here, has been saved in."""
        options = {name: self._options[name] for name in self._options.keys() & {"trust_remote_code"}}
        options |= {"config": copy.deepcopy(model.config), "dtype": self._dtype}
        return functools.partial(Source, auto_class=self._auto_class, options=options)

    def open(self) -> None:
        """Open the files, after all else has been read. Raises unless they are those first found."""
        self.files.open_all_here()
        if self._folder is not None and digest_of(self._folder) != self._digest:
            raise OSError(
                f"{self.name} is not what it was when the load began. Either a save has replaced it, or a "
                "worker's machine has another version of it"
            )

    def load_adapter(self, model: PreTrainedModel) -> None:
        """Add the adapter that the folder or the repository has, if any, to the loaded model."""
        if self._adapter is None:
            return
        config = LoadStateDictConfig(
            download_kwargs=dict(self._adapter_hub),  # type: ignore[arg-type]
            dtype=self._dtype,
            dtype_plan=_transformers.dtype_plan(model, self._dtype),
            weight_mapping=get_model_conversion_mapping(model, self.key_mapping),  # type: ignore[arg-type]
        )
        model.load_adapter(
            self._adapter, self._adapter_name, load_config=config, adapter_kwargs=self._adapter_options
        )

    def _builder(self, config: PreTrainedConfig, is_trusted: bool | None) -> Callable[..., Any]:
        if issubclass(self._auto_class, PreTrainedModel):
            return _transformers.builder_of(self._auto_class)
        hub = self._hub | {"code_revision": self._options.get("code_revision")}
        if own := _transformers.repository_class(self._auto_class, config, is_trusted, hub):
            return _transformers.builder_of(own)
        return functools.partial(self._auto_class.from_config, trust_remote_code=False)

    def _locate(self, name_or_folder: str | os.PathLike[str], hub: dict[str, Any]) -> None:
        """Settle on one version of the files for all workers, though a branch or a folder moves on."""
        path = Path(name_or_folder).expanduser()
        self.name = str(path.resolve() if path.is_dir() else name_or_folder)
        self._folder = Path(self.name, hub["subfolder"] or "") if path.is_dir() else None
        if self._folder is not None and self._folder.is_dir():
            self._digest = digest_of(self._folder)
            finish_save(self._folder)
        asking = {name: hub[name] for name in ("token", "local_files_only", "cache_dir")}
        self._hub: Any = hub | {"revision": resolve_revision(self.name, hub["revision"] or "main", **asking)}

    def _read_config(self) -> tuple[PreTrainedConfig, dict[str, Any]]:
        """The configuration with the caller's changes, and the options that are left for the constructor."""
        if self._folder is not None and not self._folder.is_dir():
            raise FileNotFoundError(
                f"Each worker reads its own blocks, and this one has no folder {self._folder}. "
                "Copy it to the same path on its machine, or give the model's name on the Hub"
            )
        options = dict(self._options)
        given = options.pop("config", None)
        if isinstance(given, PreTrainedConfig):
            config = copy.deepcopy(given)
        else:
            config_class = getattr(self._auto_class, "config_class", None) or AutoConfig
            config, options = config_class.from_pretrained(
                given or self.name, return_unused_kwargs=True, **self._hub, **options
            )
            options = {name: value for name, value in options.items() if name in self._options}
        for name in self._options.keys() & {
            "trust_remote_code",
            "attn_implementation",
            "experts_implementation",
        }:
            options[name] = self._options[name]
        if getattr(config, "fusion_config", None):
            raise ValueError(f"{self.name} has a fusion_config, and its fused modules cannot be built here")
        config.name_or_path = self.name
        return config, options
