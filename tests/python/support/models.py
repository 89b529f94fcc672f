"""Compares language models by their logits and gradients."""

import pydoc_data.topics

import pytest
import torch

SMALL_LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOKENS = torch.randint(3, 96, (2, 11), generator=torch.Generator().manual_seed(0), device="cpu")


def results_of(model):
    """The logits, and each parameter's gradient."""
    tokens = TOKENS.to(model.device)
    model.zero_grad()
    output = model(tokens, labels=tokens)
    output.loss.backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"logits": output.logits.detach(), **gradients}


def error_of(ours, theirs):
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm().clamp(min=1e-12))


def assert_same(ours, theirs, tolerance=1e-4):
    assert len(ours) > 3
    assert {name: error for name in ours if not (error := error_of(ours[name], theirs[name])) <= tolerance} == {}


def perplexity(model, tokenizer):
    """On the start of a section of Python's reference."""
    tokens = tokenizer(pydoc_data.topics.topics["objects"], return_tensors="pt").input_ids[:, :512].to(model.device)
    with torch.no_grad():
        return float(model(tokens, labels=tokens).loss.exp())


def pretrained(name, **options):
    """A model and its tokenizer."""
    import transformers

    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"needs {name} from the Hugging Face hub")
