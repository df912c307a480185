import re

import torch

from tests.programs.conftest import ROOT

WORDS = [
    "cat",
    "dog",
    "sun",
    "owl",
    "map",
    "sky",
    "hen",
    "eel",
    "bee",
    "elk",
    "ewe",
    "deer",
    "tree",
    "seed",
    "?",
]


def save_a_tiny_model(folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    torch.manual_seed(0)
    sizes = {"n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
    config = transformers.GPT2Config(vocab_size=len(WORDS), bos_token_id=14, eos_token_id=14, **sizes)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def test_the_reward_rises_and_a_killed_generator_comes_back_with_the_current_weights(python, stage, tmp_path):
    stage.puppet().run(save_a_tiny_model, str(tmp_path))
    options = [
        "--model",
        tmp_path,
        "--generators",
        1,
        "--steps",
        18,
        "--tokens",
        4,
        "--samples",
        32,
        "--rate",
        0.02,
    ]
    printed = "\n".join(python.run(ROOT / "examples/post_training.py", *options))
    killed_at, welcomed_at = re.search(
        r"version +(\d+) .*\nKilling(?s:.*)0 starts with version (\d+)", printed
    ).groups()
    assert int(welcomed_at) > int(killed_at), printed
    assert re.search(r"version  1[4-7] (?s:.*)Pushes took", printed), printed
    first, last = map(float, re.search(r"went from (\S+) to (\S+)", printed).groups())
    assert last > first + 0.3
