"""The training workloads of the remat benchmark, with random weights and data."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    ResNetConfig,
    ResNetForImageClassification,
)

from cudarpc import remat

_COSTLY = [getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "bmm", "convolution")]


@dataclass
class Workload:
    model: torch.nn.Module
    batch: dict[str, torch.Tensor]
    blocks: list[torch.nn.Module]

    def step(self) -> torch.Tensor:
        """Forward and backward. Gradients stay allocated, so all that comes and goes is activations."""
        self.model.zero_grad(set_to_none=False)
        loss = self.model(**self.batch).loss
        loss.backward()
        return loss.detach()

    def static_bytes(self) -> int:
        """Parameters, their gradients, buffers and the batch."""
        parameters = list(self.model.parameters())
        tensors = [*parameters, *parameters, *self.model.buffers(), *self.batch.values()]
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

    def move_to_remat(self) -> None:
        remat.to(self.model, "cpu+remat")
        self.batch = {name: remat.to(tensor, "cpu+remat") for name, tensor in self.batch.items()}

    def move_to_wrappers(self) -> None:
        for parameter in self.model.parameters():
            torch.utils.swap_tensors(parameter, wrap(parameter.detach().clone()).requires_grad_())
        for module in self.model.modules():
            module._buffers.update({name: wrap(buffer) for name, buffer in module._buffers.items()})
        self.batch = {name: wrap(tensor) for name, tensor in self.batch.items()}

    def checkpoint_blocks(self, selective: bool) -> None:
        """`selective` keeps the results of the costly operators, as torch's documentation suggests."""
        contexts = functools.partial(create_selective_checkpoint_contexts, _COSTLY)
        options = {"context_fn": contexts} if selective else {}
        for block in self.blocks:
            block.forward = _checkpointed(block.forward, options)

    def compile_blocks(self, activation_memory_budget: float) -> None:
        """With Inductor. At 1 torch recomputes only what is free, and at 0 it keeps only a block's input."""
        torch._functorch.config.activation_memory_budget = activation_memory_budget
        torch._dynamo.config.recompile_limit = len(self.blocks)
        torch._inductor.config.compile_threads = 1
        for block in self.blocks:
            block.compile(dynamic=False, fullgraph=True)


class Wrapper(torch.Tensor):
    """The floor: a subclass that only unwraps each operator's inputs and wraps its outputs."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func._op(
            *[each.inner if type(each) is cls else _unwrap(each) for each in args], **kwargs or {}
        )
        return args[0] if func._schema.is_mutable else wrap(result)


def _unwrap(item: Any) -> Any:
    return [getattr(each, "inner", each) for each in item] if type(item) is list else item


def wrap(item: Any) -> Any:
    if type(item) is not torch.Tensor:
        return type(item)(map(wrap, item)) if type(item) in (list, tuple) else item
    wrapper = torch.Tensor._make_wrapper_subclass(
        Wrapper, item.shape, item.stride(), item.storage_offset(), None, item.dtype
    )
    wrapper.inner = item
    return wrapper


def _checkpointed(forward: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)


def resnet50(tiny: bool = False) -> Workload:
    """`tiny` keeps every operator but leaves them next to nothing to compute."""
    widths = {"embedding_size": 4, "hidden_sizes": [8] * 4} if tiny else {}
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000, **widths))
    images = torch.randn((2, 3, 8, 8) if tiny else (8, 3, 128, 128))
    batch = {"pixel_values": images, "labels": torch.randint(1000, (len(images),))}
    blocks = [block for stage in model.resnet.encoder.stages for block in stage.layers]
    return Workload(model.train(), batch, blocks)


def gpt2(tiny: bool = False) -> Workload:
    config = GPT2Config(
        n_layer=8,
        n_embd=12 if tiny else 192,
        n_head=6,
        n_positions=256,
        vocab_size=1024,
        bos_token_id=0,
        eos_token_id=0,
    )
    config.use_cache = False
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    tokens = torch.randint(1024, (1, 4) if tiny else (4, 256))
    return Workload(model.train(), {"input_ids": tokens, "labels": tokens.clone()}, list(model.transformer.h))


def llama(tiny: bool = False) -> Workload:
    layers, width, shape = (12, 16, (1, 8)) if tiny else (10, 128, (4, 256))
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_attention_heads=4,
        vocab_size=width * 4,
        use_cache=False,
    )
    model, tokens = LlamaForCausalLM(config), torch.randint(config.vocab_size, shape)
    return Workload(model.train(), {"input_ids": tokens, "labels": tokens.clone()}, list(model.model.layers))


WORKLOADS = {"resnet50": resnet50, "gpt2": gpt2}
MODELS = {**WORKLOADS, "llama": llama, "tiny llama": functools.partial(llama, tiny=True)}
