"""Writes what a release stores into a new folder, which is named after the release's commit.

Run it once for each release, on that release's own `cudarpc`, `examples` and `tests`:

    PYTHONPATH=RELEASE python tests/release/write_files.py tests/release/COMMIT

Each run that is saved then goes on for a few steps, and its losses are stored in `later_losses.json`.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import cudarpc
from cudarpc import remat
from cudarpc.nn import DistributedDataParallel, Pipeline, RemoteModule
from cudarpc.optim import DistributedOptimizer

WORKERS = ["a", "b"]
IDS = [[5, 9, 11, 3, 5, 9]]


class Noted(nn.BatchNorm1d):
    """With buffers, and extra state that is no tensor."""

    def get_extra_state(self):
        return {"momentum": self.momentum}

    def set_extra_state(self, state):
        self.momentum = state["momentum"]


def layers(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), Noted(4, momentum=1 / (seed + 2)), nn.Tanh()).double()


def runs(seed):
    """A name, a model and its optimizer, for each kind of model."""
    stages = [RemoteModule("a", layers, (seed + 1,)), RemoteModule("b/cpu+remat", layers, (seed + 2,))]
    for name, model in {
        "module": RemoteModule("a/cpu+remat", layers, (seed,)),
        "pipeline": Pipeline(stages, tied=[("0.0.weight", "1.0.weight")]),
    }.items():
        first, *rest = model.remote_parameters()
        groups = [{"params": rest}, {"params": [first], "lr": 0.1}]
        yield name, model, DistributedOptimizer(torch.optim.AdamW, groups, lr=0.01 * (seed + 1))
    model = layers(seed)
    yield "local", model, torch.optim.SGD(model.parameters(), lr=0.01 * (seed + 1), momentum=0.9)


def train(model, optimizer):
    losses = []
    for data in torch.linspace(-3, 3, 96, dtype=torch.float64).sin().view(3, 8, 4):
        optimizer.zero_grad()
        (loss := (model(data) - data.flip(1)).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def tied_layers():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


def with_known_values(model):
    """The same values under every version of torch, unlike random ones."""
    for number, each in enumerate(model.state_dict().values()):
        each.copy_((torch.arange(each.numel()).view(each.shape) * 7 + number) % 16 / 16)
    return model


def mixtral():
    """Its experts are fused when they are loaded, and taken apart when they are saved."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_local_experts": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.for_model("mixtral", vocab_size=16, tie_word_embeddings=True, **sizes, **heads)
    return with_known_values(AutoModelForCausalLM.from_config(config))


def write_runs(folder):
    later = {}
    for name, model, optimizer in runs(0):
        train(model, optimizer)
        for _ in range(1 + (name == "pipeline")):  # a second save has other names for its files
            cudarpc.nn.save(model, folder / f"nn_{name}", optimizer)
        torch.save((model.state_dict(), optimizer.state_dict()), folder / f"nn_{name}.pt")
        later[name] = train(model, optimizer)
    (folder / "later_losses.json").write_text(json.dumps(later, indent=1) + "\n")


def write_modules(folder):
    remat.save(remat.to(with_known_values(tied_layers()), "cpu+remat", offload=True), folder / "remat_save")
    for name, device in {"replica.pt": "cpu", "remat_replica.pt": "cpu+remat"}.items():
        replica = DistributedDataParallel(remat.to(with_known_values(tied_layers()), device), ["main"])
        replica.eval()(remat.to(torch.ones(3, 4), device)).sum().backward()
        torch.save(replica, folder / name)


def write_split_model(folder, scratch):
    from cudarpc.huggingface import from_pretrained

    mixtral().save_pretrained(scratch)
    model = from_pretrained(scratch, ["a", "b/cpu+remat"])
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(folder / "save_pretrained", max_shard_size="3KB")
    optimizer = DistributedOptimizer(torch.optim.Adam, model.remote_parameters(), lr=0)
    model(torch.tensor(IDS), labels=torch.tensor(IDS)).loss.backward()
    optimizer.step()
    cudarpc.nn.save(model, folder / "nn_split_model", optimizer)
    stand_ins = {"state": model.state_dict(), "parameter": model.model.layers[1].input_layernorm.weight}
    torch.save(stand_ins | {"optimizer": optimizer.state_dict()}, folder / "split_model.pt")


def write_interface(folder):
    from google.protobuf import descriptor_pb2

    from tests import internals
    from tests.docs.surface import public_names
    from tests.release.interface import command_flags, option_defaults, service_fields

    internals.module("_proto.functions_pb2").DESCRIPTOR.CopyToProto(
        file := descriptor_pb2.FileDescriptorProto()
    )
    interface = {
        "names": sorted(name.spelling for name in public_names()),
        "options": option_defaults(),
        "flags": sorted(command_flags(internals.module("_cli.flags").new_parser())),
        "service": sorted(service_fields(file)),
    }
    (folder / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")


def main(folder):

    from examples.digits import task
    from tests.programs import test_parameter_server
    from tests.puppets import hosting
    from tests.release import write_remat_files

    folder.mkdir()
    write_interface(folder)
    settings = task.Settings(folder / "parameter_server.safetensors", trainers=3, steps=25)
    with hosting([*WORKERS, *settings.worker_names()]), tempfile.TemporaryDirectory() as scratch:
        write_runs(folder)
        write_modules(folder)
        write_split_model(folder, scratch)
        test_parameter_server.train(settings, task.load_digits()[0])
    write_remat_files.main(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
