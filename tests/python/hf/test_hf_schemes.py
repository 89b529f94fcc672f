"""Which scheme `gemmsmith.hf.load_model` gives each layer, against the libraries that define the configs."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support.checkpoints import FORMATS, edit_fields, edit_tensors, from_pretrained, tiny_model, write  # noqa: E402
from support.models import TOKENS, assert_same, error_of, results_of  # noqa: E402

from gemmsmith import hf  # noqa: E402

DOWN = "model.layers.0.mlp.down_proj"
ROUNDS = FORMATS["w8a8-fp8"][0]["config_groups"]["group_0"]
KEEPS = {**ROUNDS, "input_activations": None}
# The groups in their order, what is ignored, and whether DOWN then rounds its input.
PRECEDENCE = {
    "a name before a pattern": ([(ROUNDS, "re:.*proj$"), (KEEPS, DOWN)], [], False),
    "a name before a class": ([(KEEPS, "Linear"), (ROUNDS, DOWN)], [], True),
    "a pattern before a class": ([(ROUNDS, "Linear"), (KEEPS, "re:.*down")], [], False),
    "patterns by the alphabet": ([(KEEPS, "re:.*proj"), (ROUNDS, "re:.*down")], [], True),
    "patterns by the alphabet, in the other order": ([(ROUNDS, "re:.*down"), (KEEPS, "re:.*proj")], [], True),
    "classes by the alphabet": ([(KEEPS, "Module"), (ROUNDS, "Linear")], [], True),
    "a base class": ([(KEEPS, "re:.*q_proj"), (ROUNDS, "Module")], [], True),
    "the later of two groups": ([(ROUNDS, "Linear"), (KEEPS, "Linear")], [], False),
    "a pattern starts at the start": ([(ROUNDS, "Linear"), (KEEPS, "re:mlp")], [], True),
    "a name is whole": ([(ROUNDS, "Linear"), (KEEPS, "down_proj")], [], True),
    "no target": ([(ROUNDS, "re:.*q_proj")], [], False),
    "ignored by name": ([(ROUNDS, DOWN)], [DOWN], False),
    "ignored by pattern": ([(ROUNDS, DOWN)], ["re:.*mlp"], False),
    "ignored by class": ([(ROUNDS, DOWN)], ["Linear"], False),
    "a parent's name ignores nothing": ([(ROUNDS, "Linear")], ["model.layers.0.mlp"], True),
}


def fields_of(groups, ignore):
    groups = {f"group_{i}": {**group, "targets": [target]} for i, (group, target) in enumerate(groups)}
    return {**FORMATS["w8a8-fp8"][0], "config_groups": groups, "ignore": ignore}


def rounds_input(folder, plain, name=DOWN):
    ours, theirs = hf.load_model(folder).get_submodule(name), from_pretrained(plain).get_submodule(name)
    x = torch.randn(8, theirs.in_features)
    with torch.no_grad():
        error = error_of(ours(x), theirs(x))
    assert error < 1e-5 or 0.01 < error < 0.05
    return error > 0.01


@pytest.mark.parametrize("case", PRECEDENCE)
def test_the_precedence_of_targets(case, tmp_path):
    groups, ignore, rounds = PRECEDENCE[case]
    folder, plain = write(tiny_model("llama", num_hidden_layers=1), "w8a8-fp8", tmp_path)
    edit_fields(folder, lambda x: x.update(fields_of(groups, ignore)))
    assert rounds_input(folder, plain) == rounds


def test_compressed_tensors_has_that_precedence():
    library = pytest.importorskip("compressed_tensors.quantization")
    for case, (groups, ignore, rounds) in PRECEDENCE.items():
        model = torch.nn.Module()
        for end in range(1, 5):
            model.set_submodule(".".join(DOWN.split(".")[:end]), torch.nn.Module())
        model.set_submodule(DOWN, layer := torch.nn.Linear(8, 8))
        library.apply_quantization_config(model, library.QuantizationConfig(**fields_of(groups, ignore)))
        assert (
            hasattr(layer, "quantization_scheme") and bool(layer.quantization_scheme.input_activations)
        ) == rounds, case


@pytest.mark.parametrize("target", ["re:.*block_sparse_moe.experts.1.w2", "re:.*mlp.experts.1.w2"])
def test_experts_of_which_one_keeps_its_input_all_do(target, tmp_path):
    """A target may have the checkpoint's name for a layer, or the model's."""
    folder, plain = write(tiny_model("mixtral", num_hidden_layers=1), "w8a8-fp8", tmp_path, pattern=r".*w\d\.weight")
    edit_fields(folder, lambda x: x.update(fields_of([(ROUNDS, "Linear"), (KEEPS, target)], [])))
    assert_same(results_of(hf.load_model(folder)), results_of(from_pretrained(plain)))


@pytest.mark.parametrize("format", ["w8a8-int8-static", "w8a8-fp8", "w8a8-fp8-block"])
def test_compressed_tensors_rounds_frozen_weights_as_we_do(format, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = tiny_model("llama", num_hidden_layers=1, intermediate_size=256)
    folder, _ = write(model, format, tmp_path)
    edit_fields(folder, lambda x: x.update(quantization_status="frozen", format="dense"))
    edit_fields(folder, lambda x: x["config_groups"]["group_0"].update(input_activations=None))

    def unround(tensors):
        """Some weights pass the range of their scales."""
        tensors.update({key: 1.2 * x for key, x in model.state_dict().items()})
        for key in [key for key in tensors if ".input_" in key and "norm" not in key]:
            del tensors[key]
        scales = {key: x for key, x in tensors.items() if key.endswith("_scale")}
        tensors.update({key.replace("_scale", "_zero_point"): torch.zeros(x.shape) for key, x in scales.items()})

    edit_tensors(folder, unround)
    with torch.no_grad():
        assert error_of(hf.load_model(folder)(TOKENS).logits, from_pretrained(folder)(TOKENS).logits) < 1e-4


def test_the_size_of_a_group_implies_the_strategy(tmp_path):
    folder, _ = write(tiny_model("llama", num_hidden_layers=1), "w8a8-fp8-block", tmp_path)
    expected = results_of(hf.load_model(folder))
    edit_fields(folder, lambda x: x["config_groups"]["group_0"]["input_activations"].pop("strategy"))
    assert_same(results_of(hf.load_model(folder)), expected, 0)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("fields", [{}, {"activation_scheme": "Dynamic"}, {"weight_block_size": None}])
def test_fp8_with_no_block_size_has_blocks_of_128(architecture, fields, tmp_path):
    """With none at all, its last block may be short. With null, transformers divides the weight by its scales."""
    width = 256 if "weight_block_size" in fields else 192
    model = tiny_model(architecture, num_hidden_layers=1, intermediate_size=width, moe_intermediate_size=width)
    folder, _ = write(model, "fp8", tmp_path)
    expected = results_of(hf.load_model(folder))
    edit_fields(folder, lambda x: (x.pop("weight_block_size"), x.update(fields)))
    assert_same(results_of(hf.load_model(folder)), expected)


def test_fp8_with_null_does_not_guess_a_short_last_block(tmp_path):
    folder, _ = write(tiny_model("llama", num_hidden_layers=1), "fp8", tmp_path)
    edit_fields(folder, lambda x: x.update(weight_block_size=None))
    with pytest.raises(ValueError, match="weight_scale_inv' does not fit"):
        hf.load_model(folder)


@pytest.mark.parametrize("fields", [{}, {"weight_block_size": None}])
def test_fp8_with_one_scale(fields, tmp_path):
    folder, _ = write(tiny_model("llama", num_hidden_layers=1), "w8a8-fp8-static", tmp_path)
    expected = results_of(hf.load_model(folder))
    edit_fields(folder, lambda x: (x.clear(), x.update(fields, quant_method="fp8", activation_scheme="static")))
    assert_same(results_of(hf.load_model(folder)), expected, 0)


@pytest.mark.parametrize(
    ("fields", "rounds"),
    [
        ({"modules_to_not_convert": ["down_proj"]}, False),
        ({"modules_to_not_convert": ["model.layers.*.mlp"]}, False),
        ({"modules_to_not_convert": ["mlp", "model.layers.0.mlp.down", "*.gate"]}, True),
        ({"ignored_layers": [DOWN]}, False),
        ({"dequantize": True}, False),
    ],
)
def test_fp8_layers_that_are_not_to_be_converted_still_get_their_scales(fields, rounds, tmp_path):
    folder, plain = write(tiny_model("llama", num_hidden_layers=1), "fp8", tmp_path)
    edit_fields(folder, lambda x: x.update(fields))
    edit_tensors(folder, lambda x: x.update({f"{DOWN}.scale": x.pop(f"{DOWN}.weight_scale_inv")}))
    assert rounds_input(folder, plain) == rounds
