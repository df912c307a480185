"""Every private name of transformers' that this package leans on, each with its reason."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, modeling_utils
from transformers.dynamic_module_utils import get_class_from_dynamic_module, resolve_trust_remote_code
from transformers.models.auto import auto_factory
from transformers.utils import output_capturing
from transformers.utils.hub import cached_file


def builder_of(model_class: type[PreTrainedModel]) -> Callable[..., Any]:
    """What an auto class's `from_config` calls. The constructor alone takes no dtype."""
    return model_class._from_config


def repository_class(
    auto_class: Any, config: PreTrainedConfig, is_trusted: bool | None, hub_options: dict[str, Any]
) -> type[PreTrainedModel] | None:
    """The model's class, if it comes from a repository's own code. `from_config` would run that of `main`."""
    reference, known = getattr(config, "auto_map", {}).get(auto_class.__name__), auto_class._model_mapping
    if reference is None:
        return None
    is_known, name = type(config) in known, str(config.name_or_path)
    if is_known and not auto_factory._get_model_class(config, known).__module__.startswith("transformers."):
        return None  # the user has registered a class
    upstream = reference.rpartition("--")[0] or None
    if not resolve_trust_remote_code(is_trusted, name, is_known, True, upstream_repo=upstream):
        return None
    found: Any = get_class_from_dynamic_module(reference, name, **hub_options)
    found.register_for_auto_class(auto_class)  # so that saving writes the code too
    return auto_factory.add_generation_mixin_to_remote_model(found)  # type: ignore[no-any-return]


def block_class_names(model: PreTrainedModel) -> set[str]:
    """The classes that a model says must each stay on one device."""
    return set(model._no_split_modules or ())


def dtype_plan(model: PreTrainedModel, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """The patterns of the weights that have another dtype when the rest have `dtype`."""
    return model._get_dtype_plan(dtype)


def automatic_dtype(config: PreTrainedConfig, metadata: Any, first_shard: dict[str, torch.Tensor]) -> Any:
    """What `dtype="auto"` stands for. `metadata` is the index's."""
    return modeling_utils._get_dtype("auto", None, config, metadata, first_shard, True)[1]


def with_variant(file: str, variant: str | None) -> str:
    """A file's name in a variant of the checkpoint, such as "fp16"."""
    return modeling_utils._add_variant(file, variant)


def file_if_any(name: str, file: str, hub_options: dict[str, Any]) -> str | None:
    """The path of a model's file. It is None if the file is absent, or the Hub cannot be reached."""
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub_options)


def patterns_that_may_be_missing(model: PreTrainedModel) -> list[str]:
    return list(model._keys_to_ignore_on_load_missing or ())


def names_not_saved(model: PreTrainedModel) -> set[str]:
    return set(model._keys_to_ignore_on_save or ())


def has_adapters(model: PreTrainedModel) -> bool:
    """After `add_adapter`, when `save_pretrained` writes only the adapter."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def conversions_of(model: PreTrainedModel) -> list[Any]:
    """How the checkpoint's weights were renamed and fused, which saving undoes."""
    return list(getattr(model, "_weight_conversions", None) or ())


def set_conversions(model: PreTrainedModel, conversions: list[Any]) -> None:
    vars(model)["_weight_conversions"] = conversions


def is_recorder(hook: Callable[..., Any]) -> bool:
    """Whether this is a hook for `output_attentions` and its kin, which stays once it has been used."""
    return getattr(hook, "__module__", None) == output_capturing.__name__


def only_adds_keywords(hook: Callable[..., Any]) -> bool:
    """Whether this is PEFT's hook for `adapter_names` or `alora_offsets`, which any process can run."""
    function = hook.func if type(hook) is functools.partial else None
    return getattr(function, "__module__", "").startswith("peft.") and getattr(function, "__name__", "") in (
        "_adapter_names_pre_forward_hook",
        "_alora_offsets_pre_forward_hook",
    )


def is_recording() -> bool:
    """Whether the running forward has asked for something that recorders collect."""
    return bool(output_capturing._active_collector.get())
