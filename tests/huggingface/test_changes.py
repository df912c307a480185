"""What users and libraries do to a model after loading it reaches its remote blocks, or is refused."""

import copy
import signal
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM, LlamaModel

import cudarpc
from cudarpc import remat
from cudarpc.huggingface import from_pretrained
from tests import handlers
from tests.huggingface.models import (
    BATCH,
    CONFIGS,
    IDS,
    PLAIN,
    REMAT,
    assert_train_alike,
    tokens,
    train,
    whole,
)
from tests.puppets import eventually


@pytest.fixture
def twins(group, saved):
    return [
        load(saved("llama"), attn_implementation="eager")
        for load in (lambda *a, **k: from_pretrained(*a, PLAIN, **k), whole)
    ]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Ones(Doubled):
    """Never looks at its input."""

    @staticmethod
    def forward(ctx, x):
        return torch.ones(*IDS.shape, 32)


def assert_same_logits(split, local):
    torch.testing.assert_close(split(**BATCH).logits, local(**BATCH).logits)


@pytest.mark.parametrize("devices", [PLAIN, REMAT])
def test_lora_trains_saves_and_merges(group, saved, devices, tmp_path):
    def with_lora(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))

    split, local = with_lora(from_pretrained(saved("llama"), devices)), with_lora(whole(saved("llama")))
    assert_train_alike(split, local)
    trained = zip(split.parameters(), split.remote_parameters(), strict=True)
    assert {each.owner_name() for parameter, each in trained if parameter.requires_grad} == {"a", "b"}
    with split.disable_adapter():
        assert_same_logits(split, whole(saved("llama")))
    split.save_pretrained(tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(whole(saved("llama")), tmp_path), local)
    assert_same_logits(
        peft.PeftModel.from_pretrained(from_pretrained(saved("llama"), PLAIN), tmp_path), local
    )
    assert_same_logits(split.merge_and_unload(), local.merge_and_unload())


def test_freezing_checkpointing_and_dropout(twins):
    for model in twins:
        model.model.layers[1].requires_grad_(False)
        model.activation_checkpointing_enable()
        model.train()
    assert_train_alike(*twins, use_cache=False)
    split, local = twins
    torch.testing.assert_close(copy.deepcopy(split.state_dict()), local.state_dict())
    split.model.layers[3].self_attn.attention_dropout = 0.5
    assert not torch.equal(split(IDS).logits, split(IDS).logits)
    assert_same_logits(split.eval(), local.eval())


def test_code_for_one_process_gets_the_right_values(twins):
    """A local optimizer, a penalty on the weights, clipping, and writes through views."""
    for model in twins:
        layer = model.model.layers[2].mlp.up_proj
        with torch.no_grad():
            layer.weight[3:].t()[0].mul_(2)
        layer.weight.data.view(-1)[0] = 5
        (model(**BATCH, labels=IDS).loss + layer.weight.square().sum()).backward()
        torch.nn.utils.clip_grad_norm_(layer.parameters(), 0.5)
        optimizer = torch.optim.Adam(layer.parameters())
        optimizer.step()
        model.zero_grad()
        train(model, optimizer, 1)
    assert_same_logits(*twins)
    split, local = twins
    split.load_state_dict({name: each.flip(0) for name, each in local.state_dict().items()})
    assert torch.equal(
        split.model.layers[0].mlp.up_proj.weight, local.model.layers[0].mlp.up_proj.weight.flip(0)
    )


def test_hidden_states_attentions_and_hooks(twins):
    outputs = []
    for model in twins:
        layers, seen = model.model.layers, []
        layers[1].register_forward_hook(lambda module, args, output: output * 2)
        layers[2].mlp.register_forward_hook(
            lambda module, args, output, seen=seen: seen.append((args, output))
        )
        found = model(**BATCH, output_hidden_states=True, output_attentions=True)
        (found.hidden_states[3].sum() + found.attentions[0].square().sum() + seen[0][1].sum()).backward()
        outputs.append([found.hidden_states, found.attentions, seen, model.model.embed_tokens.weight.grad])
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda m: copy.deepcopy(m.model), "cannot be copied"),
        (cloudpickle.dumps, "cannot be pickled"),
    ],
)
def test_what_cannot_reach_a_worker_is_refused(group, saved, change, problem):
    split = from_pretrained(saved("llama"), PLAIN)
    with pytest.raises((RuntimeError, ValueError, TypeError), match=problem):
        change(split)
        tokens(split)


@pytest.mark.parametrize("function", [Doubled, Ones])
def test_an_autograd_function_never_cuts_the_graph(group, saved, function):
    split, local = from_pretrained(saved("llama"), PLAIN), whole(saved("llama"))
    hook = split.model.layers[1].register_forward_hook(lambda *given: function.apply(given[2]))
    with pytest.raises(RuntimeError, match=r"given to an autograd\.Function"):
        for _ in range(4):  # the first results are not pending
            split(IDS, labels=IDS).loss.backward()
    hook.remove()
    for model in (split, local):
        model.model.layers[1].register_forward_hook(lambda *given: function.apply(given[2].clone()))
        for _ in range(4):
            model.zero_grad()
            model(IDS, labels=IDS).loss.backward()
    torch.testing.assert_close(split.model.embed_tokens.weight.grad, local.model.embed_tokens.weight.grad)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.half(),
        lambda m: m.to(torch.float64),
        lambda m: m.to("meta"),
        lambda m: m.model.half(),
        lambda m: m.model.type(torch.float64),
        lambda m: torch.nn.Sequential(m.lm_head, m.model.layers[1]).bfloat16(),
    ],
)
def test_a_refused_conversion_changes_nothing(group, saved, change):
    split = from_pretrained(saved("llama"), PLAIN)
    before = copy.deepcopy(split.state_dict())
    with pytest.raises(ValueError, match="Give the dtype"):
        change(split)
    after = copy.deepcopy(split.to("cpu").float().state_dict())
    torch.testing.assert_close(after, before, rtol=0, atol=0)


class Odd(torch.nn.Module):
    """A block that does what its configuration's `oddity` says."""

    def __init__(self, oddity):
        super().__init__()
        self.oddity, self.linear = oddity, torch.nn.Linear(32, 32)
        self.register_buffer("gain", torch.ones(1), persistent=False)

    def forward(self, x, notes=None, scale=1):
        if notes is not None:
            notes.append(x.mean())
            x = x + sum(notes)
        if self.oddity == "state":
            self.last = x
        if self.oddity == "writing":
            scale.add_(1)
        if self.oddity == "writing data":
            scale.data.add_(1)
        if self.oddity == "stalling":
            handlers.pass_gate("block")
        if self.oddity == "counting":
            self.gain.add_(1)
        if self.oddity in ("in place", "read after") or (self.oddity == "read later" and x.isinf().any()):
            x.mul_(2)
        return self.linear(x.clone()).tanh() * scale * self.gain


class OddLoop(LlamaModel):
    def __init__(self, config):
        super().__init__(config)
        self.layers = torch.nn.ModuleList(Odd(config.oddity) for _ in range(4))
        if config.oddity == "shared":
            self.layers[3].linear = self.layers[0].linear

    def forward(self, ids, scale=None):
        x, notes, scale = self.embed_tokens(ids), [], torch.ones(1) if scale is None else scale
        for index, layer in enumerate(self.layers):
            match self.config.oddity:
                case "between" | "in place":
                    x = layer(x) + (x if index % 2 else 0)
                case "notes":
                    x = layer(x, notes)
                    notes[0] = notes[-1] * 2
                case "written":
                    x = layer(x, scale=scale.add_(1))
                case "written data":
                    scale.data.add_(1)
                    x = layer(x, scale=scale)
                case "read after" | "read later":
                    output = layer(x)
                    x = x.clone() + output
                case "labelled":
                    x = layer(x)
                    x.label = index
                    x = x + 0 * x.sum() + x.label
                case _:
                    x = layer(x, scale=scale)
        return x


class OddModel(LlamaForCausalLM):
    _no_split_modules = ("Odd",)

    def __init__(self, config):
        super().__init__(config)
        self.model = OddLoop(config)


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    model = OddModel(
        AutoConfig.for_model("llama", **CONFIGS["llama"] | {"tie_word_embeddings": False}, oddity=None)
    )
    model.model.layers[3].load_state_dict(model.model.layers[0].state_dict())  # so that they can be tied
    model.save_pretrained(folder := tmp_path_factory.mktemp("odd"))
    return folder


@pytest.mark.parametrize("oddity", ["between", "notes", "in place", "read after", "labelled"])
def test_a_loop_that_computes_between_its_blocks(group, odd, oddity):
    split = from_pretrained(odd, PLAIN, auto_class=OddModel, oddity=oddity)
    outcomes = []
    for model in (split, OddModel.from_pretrained(odd, oddity=oddity)):
        for layer in model.model.layers:
            layer.gain.fill_(1)
        outputs = [model.model(IDS) for _ in range(2)]  # only the first waits for every block
        sum(outputs).sum().backward()
        outcomes.append((outputs, model.model.embed_tokens.weight.grad))
    torch.testing.assert_close(*outcomes)


def test_a_block_that_starts_to_write_its_input_is_refused_once(group, odd):
    split = from_pretrained(odd, PLAIN, auto_class=OddModel, oddity="read later")
    split.model(IDS)
    split.model.embed_tokens.weight.data.fill_(torch.inf)
    with pytest.raises(RuntimeError, match="wrote to its input"):
        split.model(IDS)
    split.model(IDS)


@pytest.mark.parametrize("oddity", ["writing data", "written data"])
def test_a_write_through_data_to_a_shared_remat_tensor_is_refused(group, odd, oddity):
    split = from_pretrained(odd, REMAT, auto_class=OddModel, oddity=oddity)
    with pytest.raises(RuntimeError, match=r"cannot be split.*writes"), remat.allow_mixing():
        for _ in range(2):
            split.model(IDS, remat.to(torch.ones(1), "cpu+remat"))


def test_after_ctrl_c_a_weight_is_read_only_once_its_forward_has_ended(group, odd):
    def interrupt():
        handlers.await_event("b", "at block")
        signal.raise_signal(signal.SIGINT)

    split = from_pretrained(odd, PLAIN, auto_class=OddModel, oddity="stalling")
    cudarpc.rpc_sync("a", handlers.open_gate, ("block",))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            split.model(IDS)
        reading = pool.submit(split.model.layers[3].linear.weight.tolist)
        eventually(lambda: reading.done() or cudarpc.stats("b").handlers_running >= 2)
        was_early = reading.done()
        cudarpc.rpc_sync("b", handlers.open_gate, ("block",))
    assert not was_early and len(reading.result()) == 32


def test_a_write_through_data_reaches_a_buffer_that_is_not_saved(group, odd):
    outputs = []
    for model in (from_pretrained(odd, PLAIN, auto_class=OddModel), OddModel.from_pretrained(odd)):
        for gain in (1, 3):
            for layer in model.model.layers:
                layer.gain.data.fill_(gain)
            outputs.append(model.model(IDS))
    torch.testing.assert_close(outputs[:2], outputs[2:])


@pytest.mark.parametrize(
    ("oddity", "why"),
    [
        ("state", "sets its own 'last'"),
        ("shared", "one weight"),
        ("written", "its loop writes"),
        ("writing", "Odd writes"),
        ("written data", "its loop writes"),
        ("writing data", "Odd writes"),
        ("counting", "sets its own '_buffers'"),
    ],
)
def test_a_model_that_cannot_be_split_says_why(group, odd, oddity, why):
    with pytest.raises((RuntimeError, ValueError), match=f"cannot be split.*{why}"):
        split = from_pretrained(odd, PLAIN, auto_class=OddModel, oddity=oddity)
        for _ in range(2):  # the first forward waits for every block, so the loop's writes do arrive
            split.model(IDS)


@pytest.mark.parametrize(
    ("devices", "options", "problem"),
    [
        ([], {}, "devices must be"),
        (["a"] * 5, {}, "has 4 blocks"),
        (["nobody/cpu"], {}, "nobody"),
        (PLAIN, {"offload": True}, "needs a remat device"),
        (PLAIN, {"device_map": "auto"}, "does not take device_map"),
        (PLAIN, {"dtype": "half a float"}, "dtype must be"),
        (PLAIN, {"intermediate_size": 8}, r"of shape \(128, 32\)"),
        (PLAIN, {"num_hidden_layers": 20}, "lacks 144 weights"),
        (PLAIN, {"variant": "fp16"}, "Only safetensors"),
        (["a/cpu+remat"], {"dtype": torch.float64}, "budget"),
    ],
)
def test_bad_arguments(group, saved, devices, options, problem):
    with pytest.raises(Exception, match=problem):
        from_pretrained(saved("llama"), devices, auto_class=AutoModelForCausalLM, **options)
