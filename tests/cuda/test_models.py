"""Split models, pipelines and their checkpoints on CUDA, beside the same in one process on the CPU."""

import torch
from torch.nn.functional import mse_loss
from torch.testing import assert_close

import cudarpc
from cudarpc.optim import DistributedOptimizer
from tests.training.models import batch, pipeline_on, sequential

ON_EACH = {"devices": ["cuda:0"]}
PAIRED = {"cuda:0": "cuda:0"}
# One hop of a chain stays on the devices, and the other goes by the CPU.
OPTIONS = {"caller": ON_EACH | {"device_maps": {"callee": PAIRED}}, "callee": ON_EACH, "third": ON_EACH}
PLACES = ["callee/cuda:0", "third/cuda:0+remat"]


def use_a_split_model(folder):
    import transformers

    from cudarpc.huggingface import from_pretrained
    from tests.huggingface.models import BATCH, IDS, build, optimizers, tokens, whole

    build("llama").save_pretrained(folder)
    split, local = from_pretrained(folder, PLACES, offload=True, local_device="cuda"), whole(folder)
    given = {name: each.cuda() for name, each in BATCH.items()}
    assert tokens(split, 3, **given, num_beams=2) == tokens(local, 3, num_beams=2)
    settings = transformers.GenerationConfig(max_new_tokens=2, eos_token_id=-1)
    options = transformers.ContinuousBatchingConfig(page_size=4, num_blocks=6)
    batched = split.generate_batch(IDS.tolist(), settings, options).values()
    whole_rows = tokens(local, 2, attention_mask=torch.ones_like(IDS))
    assert [each.prompt_ids + each.generated_tokens for each in batched] == whole_rows
    split(**given, labels=IDS.cuda()).loss.backward()
    local(**BATCH, labels=IDS).loss.backward()
    for optimizer in optimizers(split, local):
        optimizer.step()
    for model in (split, local):
        for options in ({}, {"foreach": True}):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, **options)
            for _ in range(2):
                optimizer.step()
    split.save_pretrained(folder)
    assert_close(whole(folder).state_dict(), local.state_dict())


def steer_and_draw_from_the_cpu(folder):
    from cudarpc.huggingface import from_pretrained
    from tests.huggingface.models import IDS, whole

    def note_the_dtype(_module, _args, output):
        found.append(output.dtype)

    found = []
    split = from_pretrained(folder, PLACES, offload=True, attn_implementation="eager")
    for model in (split, whole(folder)):
        mlps = [layer.mlp for layer in model.model.layers[::3]]
        with mlps[0].register_forward_hook(lambda *given: given[2] * 2):
            output = model(IDS, labels=IDS)
        output.loss.backward()
        with (
            mlps[1].register_forward_hook(note_the_dtype),
            torch.autocast("cpu"),
        ):
            model(IDS)
        found += [output.cache.layers[3].keys.clone(), model.lm_head.weight.grad]
    assert found[0] == found[3] == torch.bfloat16
    assert_close(found[1:3], found[4:], rtol=1e-4, atol=1e-4)
    logits = []
    for layer in split.train().model.layers:
        layer.self_attn.attention_dropout = 0.5
    for _ in range(2):
        torch.manual_seed(0)
        logits.append([split(IDS).logits.tolist() for _ in range(2)])
    assert logits[0] == logits[1] and logits[0][0] != logits[0][1]


def step_and_resume(folder):
    def start(places):
        pipeline = pipeline_on(places, 3, tied=[("0.0.weight", "1.0.weight")])
        return pipeline, DistributedOptimizer(torch.optim.Adam, pipeline.remote_parameters())

    local = sequential(2)
    local[1][0].weight = local[0][0].weight
    local_optimizer = torch.optim.Adam(local.parameters())
    for places in (PLACES, PLACES[::-1]):
        pipeline, optimizer = start(places)
        if places is not PLACES:
            cudarpc.nn.load(pipeline, folder, optimizer)
        loss = pipeline.step(batch(0).cuda(), target=batch(1).cuda(), loss_fn=mse_loss)
        local_optimizer.zero_grad()
        (expected := mse_loss(local(batch(0)), batch(1))).backward()
        assert_close(loss.cpu(), expected)
        assert_close(optimizer.clip_grad_norm_(0.1), torch.nn.utils.clip_grad_norm_(local.parameters(), 0.1))
        optimizer.step()
        local_optimizer.step()
        cudarpc.nn.save(pipeline, folder, optimizer)
    assert_close(pipeline.state_dict(), local.state_dict())


def test_models_over_workers_give_what_one_process_does(emulated_group, tmp_path):
    options = OPTIONS | {"third": ON_EACH | {"remat_budget": "128KiB"}}
    caller, *_ = emulated_group(list(options), options)
    caller.run(step_and_resume, tmp_path / "pipeline")
    caller.run(use_a_split_model, tmp_path / "llama")
    caller.run(steer_and_draw_from_the_cpu, tmp_path / "llama")
