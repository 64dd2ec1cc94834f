"""Passes without gradients, one after another, keep what the budget allows."""

import pytest
import torch
from torch import nn

import farstep
import pretrained
from streamed import size_of

BLOCKS, NEW_TOKENS = 12, 12


def pulled_by(optimizer, work):
    job = optimizer._open_session().handle.job
    before = job.traffic().pulled
    result = work()
    return result, job.traffic().pulled - before


def llama(tied):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128}
    sizes |= {"num_hidden_layers": BLOCKS, "tie_word_embeddings": tied}
    config = AutoConfig.for_model("llama", **pretrained.SIZES | sizes, eos_token_id=None)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, attn_implementation="eager"
    )
    with torch.no_grad():
        for param in model.parameters():
            param.normal_(std=0.3)
    return model.eval()


@pytest.mark.gpu_cases(share=[0.6])
@pytest.mark.parametrize(("share", "tied"), [(0.2, False), (0.6, False), (0.9, True), (1.1, False)])
def test_generate_pulls_only_what_the_budget_cannot_keep(share, tied, device):
    whole, model = llama(tied).to(device), llama(tied)
    budget, block = int(share * size_of(model)), size_of(model.model.layers[0])
    prompt = pretrained.TOKENS[:1].to(device)
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    expected = whole.generate(prompt, **options)
    assert len(expected[0, -NEW_TOKENS:].unique()) > 3
    with farstep.AdamW(model.named_parameters(), delta=False) as optimizer:
        farstep.stream_weights(model, optimizer, budget, device=device)
        model.generate(prompt, **options | {"max_new_tokens": 1})
        tokens, pulled = pulled_by(optimizer, lambda: model.generate(prompt, **options))
    assert torch.equal(tokens, expected)
    missing = size_of(model) - budget
    # One block computes and the next is on its way, and the layers do not fill the budget exactly.
    assert missing <= pulled / NEW_TOKENS <= (missing + 2 * block if missing > 0 else 0)


@pytest.mark.parametrize("kept", [1, 2, 3, 8, 15])
def test_equal_layers_lose_two_places_to_the_transfers(kept):
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(16))).eval()
    layer, inputs = size_of(model[0]), torch.ones(1, 16)
    with farstep.AdamW(model.named_parameters(), delta=False) as optimizer:
        farstep.stream_weights(model, optimizer, kept * layer)
        with torch.no_grad():
            model(inputs)
            _, pulled = pulled_by(optimizer, lambda: [model(inputs) for _ in range(30)])
        assert 16 - kept <= pulled / 30 / layer <= 16 - kept + 2
