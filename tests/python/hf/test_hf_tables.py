"""What `swap_layers` does outside the decoder layers: RoPE's tables, and the head when it does not train."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support.decoders import ARCHITECTURES, SIZES, pair  # noqa: E402
from support.models import DEVICES, TOKENS  # noqa: E402

from gemmsmith import _dispatch, hf  # noqa: E402

POSITIONS = torch.tensor([[0, 1, 2, 4095], [131071, 7, 2**24 + 1, 2**33]])


@pytest.fixture
def recipes(monkeypatch):
    """The kind of each call."""
    made, call = [], _dispatch.call
    monkeypatch.setattr(_dispatch, "call", lambda *x: made.append(x[0](*x[1]).split()[0]) or call(*x))
    return made


def assert_same_tables(plain, ours, *arguments, **keywords):
    for own, theirs in zip(ours(*arguments, **keywords), plain(*arguments, **keywords), strict=True):
        torch.testing.assert_close(own, theirs, rtol=torch.finfo(own.dtype).eps * 2, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in ARCHITECTURES]
    + [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("Llama", "GptOss")],
)
def test_the_tables_are_one_call(name, device, dtype, recipes):
    plain, ours = (model.model.rotary_emb for model in pair(name, device, dtype))
    x, others = torch.empty(1, dtype=dtype, device=device), ["sliding_attention"] * (name == "Gemma3Text")
    assert_same_tables(plain, ours, x, POSITIONS.to(device), *others)
    with torch.autocast(device, torch.float16):
        assert_same_tables(
            plain, ours, x, position_ids=POSITIONS.to(device).T, **dict(zip(["layer_type"], others, strict=False))
        )
    assert recipes == ["rope_tables"] * 2
    assert hf.explain_layers(ours)[""].fused == (("rope_tables",),)


def test_the_tables_follow_their_module(recipes):
    plain, ours = (model.model.rotary_emb for model in pair())
    for change in (lambda x: x.inv_freq.mul_(0.3), lambda x: setattr(x, "attention_scaling", 1.3)):
        change(plain), change(ours)
        assert_same_tables(plain, ours, torch.empty(1), POSITIONS)
    assert recipes == ["rope_tables"] * 2
    ours.inv_freq.requires_grad_(), plain.inv_freq.requires_grad_()
    assert_same_tables(plain, ours, torch.empty(1), POSITIONS)
    assert len(recipes) == 2


def test_frequencies_that_follow_the_length_are_left(recipes):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    plain = transformers.LlamaModel(transformers.LlamaConfig(**SIZES, rope_parameters=rope, max_position_embeddings=8))
    hf.swap_layers(ours := copy.deepcopy(plain))
    assert_same_tables(plain.rotary_emb, ours.rotary_emb, torch.empty(1), POSITIONS[:1])
    assert not recipes and "constant frequencies" in hf.explain_layers(ours)["rotary_emb"].unfused[""]


LOOKALIKES = {
    "swapped": lambda p, f: ((a := p[..., None].float() * f).sin(), a.cos()),
    "rounded angles": lambda p, f: ((a := (p[..., None].float() * f).to(torch.bfloat16)).cos(), a.sin()),
    "rounded frequencies": lambda p, f: ((a := p[..., None].float() * f.to(torch.bfloat16).float()).cos(), a.sin()),
    "one scale": lambda p, f: ((a := p[..., None].float() * f).cos() * 2, a.sin()),
    "two scales": lambda p, f: ((a := p[..., None].float() * f).cos() * 2 * 3, a.sin() * 2 * 3),
    "scaled angles": lambda p, f: ((a := p[..., None].float() * f * 2).cos(), a.sin()),
    "joined rows": lambda p, f: ((a := torch.cat([p[..., None].float() * f] * 2, 1)).cos(), a.sin()),
    "some positions": lambda p, f: ((a := p[:, :2, None].float() * f).cos(), a.sin()),
    "a product under autocast": lambda p, f: (
        (a := (f[None, :, None].expand(p.shape[0], -1, 1) @ p[:, None, :].float()).transpose(1, 2)).cos(),
        a.sin(),
    ),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_the_tables_runs_as_it_is(name, recipes):
    formula = LOOKALIKES[name]

    class Rotary(torch.nn.Module):
        def forward(self, x, position_ids):
            return formula(position_ids, self.inv_freq)

    (plain := Rotary()).register_buffer("inv_freq", torch.rand(8))
    hf.swap_layers(ours := copy.deepcopy(plain))
    with torch.autocast("cpu"):
        assert_same_tables(plain, ours, torch.empty(1), POSITIONS)
    assert not recipes


@pytest.mark.parametrize("device", DEVICES)
def test_the_head_is_ours_without_gradients(device, recipes):
    plain, ours = pair(device=device)
    with torch.no_grad():
        torch.testing.assert_close(
            ours(TOKENS.to(device)).logits, plain(TOKENS.to(device)).logits, rtol=1e-4, atol=1e-4
        )
    assert recipes[-1] == "linear"


def test_a_copy_of_the_head_has_its_own_weight():
    head = copy.copy(pair()[1].lm_head)
    head._parameters = {"weight": torch.nn.Parameter(torch.zeros(96, 64)), "bias": None}
    with torch.no_grad():
        assert not head(torch.ones(2, 64)).any()
