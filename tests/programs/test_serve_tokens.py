import runpy

import torch

import cudarpc
from tests import puppets
from tests.programs.conftest import ROOT
from tests.puppets import TOKEN
from tests.serving.client import Client

WORDS = [*"abcdefghijklmno", "<end>"]


def save_a_tiny_model(folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    torch.manual_seed(1)
    sizes = {"n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2, "initializer_range": 1.0}
    config = transformers.GPT2Config(vocab_size=len(WORDS), bos_token_id=15, eos_token_id=15, **sizes)
    model = transformers.GPT2LMHeadModel(config).eval()
    for part in (tokenizer, model):
        part.save_pretrained(folder)
    return tokenizer, model


def serve_a_tiny_model(folder):
    """Returns the example's pieces of text, transformers' own text, the port, and some logits."""
    tokenizer, model = save_a_tiny_model(folder)
    example = runpy.run_path(ROOT / "examples/serve_tokens.py")
    puppets.state["serving"] = serving = example["exposed_model"](folder, "cpu", [], 64)
    serving.__enter__()
    cudarpc.expose(lambda tokens: model(torch.tensor([tokens])), name="forward")
    cudarpc.init_rpc("server", rpc_backend_options=cudarpc.RpcOptions(exposed_only=True, token=TOKEN))
    address, prompt = cudarpc.stats().address, torch.tensor([[0, 1, 2]])
    reply = model.generate(prompt, max_new_tokens=8, do_sample=False)[0, 3:]
    return (
        list(example["ask"](address, TOKEN, "a b c", 8)),
        tokenizer.decode(reply, skip_special_tokens=True),
        int(address.rpartition(":")[2]),
        model(prompt).logits.detach().numpy().tobytes(),
    )


def test_a_models_tokens_and_its_output_reach_a_plain_client(stage, tmp_path):
    pieces, expected, port, logits = stage.puppet().run(serve_a_tiny_model, str(tmp_path))
    assert ("".join(pieces), len(pieces)) == (expected, 8)
    client = Client(port, TOKEN)
    with client.channel:
        output = client.call("forward", [0, 1, 2])
    assert (output["logits"].shape, output["logits"].data) == ((1, 3, len(WORDS)), logits)
    assert [layer[0].shape for layer in output["cache"]] == [(1, 2, 3, 4)] * 2
