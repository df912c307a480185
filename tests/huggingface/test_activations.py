"""Hidden states, attention weights and the cache's tensors do what those of one process would, or raise."""

import copy
import functools
import io
import itertools
import operator
import warnings

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForSpeechSeq2Seq, DynamicCache, GenerationConfig, WhisperConfig

import cudarpc
from cudarpc.huggingface import from_pretrained
from tests.huggingface.models import IDS, PLAIN, calls_made, whole


@pytest.fixture(scope="module")
def twins(group, saved):
    options = {"attn_implementation": "eager"}
    return from_pretrained(saved("llama"), PLAIN, **options), whole(saved("llama"), **options)


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def member(name, arguments, tensor):
    found = getattr(tensor, name)
    return found(*arguments) if callable(found) else found


@functools.cache
def uses(shape):
    """Each public member of a tensor, with arguments that it takes, and the other ways to use one."""
    other = torch.linspace(0.1, 0.9, torch.Size(shape).numel()).view(shape)
    index = torch.zeros(shape, dtype=torch.long)
    candidates = [
        (),
        (other,),
        (0,),
        (-1,),
        (0.5,),
        (0, 1),
        (0, 0),
        (other, other),
        (0, 0, 1),
        (other > 0.5,),
    ]
    candidates += [(other > 0.5, 1.0), (0, index), (0, index, other), (torch.sign,), (other.mT,), (shape,)]
    special = [name for name in dir(torch.Tensor) if name.endswith("__") and name in vars(operator)]
    found = {}
    for name in [name for name in dir(torch.Tensor) if not name.startswith("_")] + special:
        for arguments in candidates:
            if not isinstance(
                outcome(use := functools.partial(member, name, arguments), other.clone()), Exception
            ):
                found[name] = use
                break
    for name in ("data_ptr", "const_data_ptr", "new", "resize_", "set_", *(n for n in found if "empty" in n)):
        found.pop(name, None)  # their results are addresses, or memory that nobody has written
    assert len(found) > 450
    return found | {
        "as_subclass": lambda tensor: tensor.as_subclass(torch.Tensor),
        "Parameter": lambda tensor: torch.nn.Parameter(tensor),
        "as_tensor": torch.as_tensor,
        "asarray": np.asarray,
        "from_dlpack": torch.from_dlpack,
        "cat": lambda tensor: torch.cat([other, tensor]),
        "added in place": lambda tensor: other.clone().add_(tensor),
        "data = ": lambda tensor: setattr(tensor, "data", other.clone()),
        "list": list,
        "copy": copy.copy,
        "deepcopy": copy.deepcopy,
        "save": saved_and_loaded,
        "sent": lambda tensor: cudarpc.rpc_sync("a", torch.neg, (tensor,)),
    }


def described(value):
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().resolve_conj()
        return value.requires_grad, value.dtype, value.shape, repr(dense.flatten()[:40].tolist())
    if isinstance(value, tuple | list):
        return [described(each) for each in value]
    return repr(value) if isinstance(value, int | float | np.ndarray | torch.dtype | torch.device) else None


def outcome(use, tensor):
    """The result, and the tensor after the result has been written, which shows a view."""
    torch.default_generator.manual_seed(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            result = use(tensor)
            first = described(result)
            if isinstance(result, torch.Tensor) and result.layout is torch.strided:
                result.detach().zero_()
            return first, described(tensor)
    except Exception as error:
        return error


@torch.no_grad()
def of_blocks(model, pending):
    """A hook on a block gets its result before the block has run."""

    def hook(module, args, output):
        if pending and module is not model.model.layers[0]:
            name, use = pending.popitem()
            found[name] = outcome(use, output)
        return torch.linspace(-1, 1, 64).view(1, 2, 32)

    found = {}
    model(IDS[:1, :2])
    handles = [layer.register_forward_hook(hook) for layer in model.model.layers]
    while pending:
        model.model(IDS[:1, :2], use_cache=False)
    for handle in handles:
        handle.remove()
    return found


def of_attentions(model, pending):
    found = {}
    while pending:
        for tensor in model.model(IDS[:1, :2], use_cache=False, output_attentions=True).attentions[
            : len(pending)
        ]:
            name, use = pending.popitem()
            found[name] = outcome(use, tensor)
    return found


@torch.no_grad()
def of_the_cache(model, pending):
    """What the cache holds is read again through a copy of it, which shows a write that did not arrive."""
    found = {}
    while pending:
        model.model(IDS[:1, :2], cache=(cache := DynamicCache()))
        places = list(itertools.product(range(4), ("keys", "values")))[: len(pending)]
        done = [(*pending.popitem(), *place) for place in places]
        results = [outcome(use, getattr(cache.layers[index], kind)) for _, use, index, kind in done]
        later = copy.deepcopy(cache)
        for (name, _, index, kind), result in zip(done, results, strict=True):
            kept = described(getattr(later.layers[index], kind))
            found[name] = result if isinstance(result, Exception) else (result, kept)
    return found


@pytest.mark.parametrize(
    ("subject", "shape", "most_refused"),
    [(of_blocks, (1, 2, 32), 0), (of_attentions, (1, 4, 2, 2), 1), (of_the_cache, (1, 2, 2, 8), 200)],
)
def test_every_use_of_a_tensor_is_right_or_raises(twins, subject, shape, most_refused):
    """The cache refuses the methods that work in place, and the write to each view."""
    ours, theirs = (subject(model, dict(uses(shape))) for model in twins)
    works = [name for name, each in theirs.items() if not isinstance(each, Exception)]
    refused = {name: ours[name] for name in works if isinstance(ours[name], Exception)}
    assert [name for name in works if name not in refused and ours[name] != theirs[name]] == []
    assert len(refused) <= most_refused, refused


def retained(loss, tensor):
    tensor.retain_grad()
    loss.backward(retain_graph=True)
    loss.backward()
    return tensor.grad


def hooked(loss, tensor):
    seen = []
    tensor.register_hook(seen.append)
    tensor.register_hook(torch.sign)
    tensor.register_hook(torch.zeros_like).remove()
    loss.backward()
    return seen


def by_inputs(loss, tensor):
    loss.backward(inputs=[tensor])
    return tensor.grad


def second_order(loss, tensor):
    (gradient,) = torch.autograd.grad(loss, tensor, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), tensor)


def by_its_node(loss, tensor):
    seen = []
    tensor.grad_fn.register_prehook(lambda gradients: seen.append(gradients[tensor.output_nr]))
    loss.backward()
    return seen


def by_many_hooks(loss, tensor):
    seen = []
    torch.autograd.graph.register_multi_grad_hook([tensor], seen.append)
    loss.backward()
    return seen


ALWAYS = [retained, hooked, lambda _, tensor: tensor.square().sum().backward()]
OF_THE_GRAPH = [
    torch.autograd.grad,
    lambda loss, tensor: torch.autograd.grad(loss, [tensor], allow_unused=True, materialize_grads=True),
    lambda loss, tensor: torch.autograd.grad(loss, torch.autograd.graph.get_gradient_edge(tensor)),
    lambda loss, tensor: torch.autograd.backward([loss], inputs=[tensor]) or tensor.grad,
    by_inputs,
    second_order,
    by_its_node,
    by_many_hooks,
]


@pytest.mark.parametrize("kind", ["hidden state", "output", "input", "attention", "keys"])
def test_every_way_to_a_gradient_is_right_or_raises(twins, kind):
    def attempt(model, way):
        model.zero_grad()
        seen = {}
        with model.model.layers[1].mlp.register_forward_hook(
            lambda _, args, output: seen.update(input=args[0], output=output)
        ):
            found = model(IDS, labels=IDS, output_hidden_states=True, output_attentions=True, use_cache=True)
        seen |= {"hidden state": found.hidden_states[1], "attention": found.attentions[2]}
        tensor = seen.get(kind, found.cache.layers[2].keys)
        return way(found.loss + tensor.mean(), tensor), model.model.embed_tokens.weight.grad

    must_work = {"input": ALWAYS, "attention": ALWAYS, "keys": ALWAYS[2:]}.get(kind, ALWAYS + OF_THE_GRAPH)
    for way in ALWAYS + OF_THE_GRAPH:
        try:
            ours = attempt(twins[0], way)
        except (RuntimeError, AssertionError):
            assert way not in must_work
        else:
            assert_close(ours, attempt(twins[1], way), rtol=1e-4, atol=1e-4, msg=f"{way}: {{}}".format)


@torch.no_grad()
def test_the_cache_gives_its_values_only_when_they_are_read(twins):
    caches = [DynamicCache() for _ in twins]
    for model, cache in zip(twins, caches, strict=True):
        model(IDS, cache=cache)
        cache.reorder_cache(torch.tensor([1, 1]))
        cache.crop(-2)
    keys = caches[0].layers[3].keys
    assert calls_made(lambda: (keys.shape, keys.dtype, keys.device, caches[0].get_seq_length())) == 0
    with pytest.raises(RuntimeError, match="on another worker"):
        torch.neg(keys[0], out=keys[1])
    assert_close(*([layer[:2] for layer in cache] for cache in caches))
    assert_close(*(model(IDS, cache=cache).logits for model, cache in zip(twins, caches, strict=True)))
    unread = caches[0].layers[0].keys
    twins[0](IDS, cache=caches[0])
    with pytest.raises(RuntimeError, match="out of date"):
        unread.sum()


def test_whisper_gives_the_times_of_its_tokens(group, tmp_path):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    special = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = WhisperConfig(
        **sizes, **special, d_model=16, vocab_size=64, num_mel_bins=4, max_source_positions=16, init_std=0.5
    )
    torch.manual_seed(0)
    local = AutoModelForSpeechSeq2Seq.from_config(config).eval()
    local.generation_config = GenerationConfig(**special, alignment_heads=[[1, 0]], no_timestamps_token_id=63)
    local.save_pretrained(tmp_path)
    audio, found = torch.randn(2, 4, 32), []
    for model in (from_pretrained(tmp_path, PLAIN, auto_class=AutoModelForSpeechSeq2Seq), local):
        made = model.generate(audio, max_new_tokens=4, return_token_timestamps=True)
        found.append([made["sequences"], made["token_timestamps"]])
    assert_close(*found)
    assert found[1][1].any()
