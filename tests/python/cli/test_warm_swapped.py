"""`gemmsmith warm --model` covers what the model runs under gemmsmith.hf."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("transformers")

from support import checkpoints
from support.packed_checkpoints import PACKED

from gemmsmith._cli import main, problem_list, warm_swapped
from gemmsmith._cli.sweeps import Sweeps

long = pytest.mark.long


def python(folder, *arguments, **settings):
    own = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GEMMSMITH_CACHE_DIR": str(folder / "cache"),
        "GEMMSMITH_CHECK": "0",
    }
    line = [sys.executable, *arguments]
    done = subprocess.run(
        line, cwd=folder, env=os.environ | own | settings, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def save(folder, architecture, format=None, adapted=False, layers=3):
    """Gives the adapter's folder."""
    sizes = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2}  # More than one block of scales.
    model = checkpoints.tiny_model(architecture, num_hidden_layers=layers, **sizes)
    if format is None:
        model.save_pretrained(folder)
    else:
        for file in checkpoints.write(model, PACKED.get(format, format), folder / "both")[0].iterdir():
            file.rename(folder / file.name)
    if not adapted:
        return None
    peft = pytest.importorskip("peft")
    peft.LoraConfig(r=8, target_modules="all-linear", lora_dropout=0.1).save_pretrained(folder / "adapter")
    return folder / "adapter"


def record(folder, *shapes):
    python(folder, "-m", "support.swapped_model", ".", *shapes, GEMMSMITH_RECORD="list")
    return set(problem_list.read(folder / "list"))


@pytest.mark.parametrize(
    ("architecture", "format", "adapted"),
    [
        ("qwen3", None, False),
        *(pytest.param(x, None, False, marks=long) for x in ("llama", "gemma2", "phi3", "olmo2", "qwen3_moe", "gpt2")),
        pytest.param("gpt_oss", "mxfp4", False, marks=long),
        pytest.param("llama", "fp8", False, marks=long),
        pytest.param("llama", None, True, marks=long),
        pytest.param("qwen2", "gptq", True, marks=long),
    ],
)
def test_a_real_run_has_no_problem_that_the_rehearsal_lacks(architecture, format, adapted, tmp_path, request):
    """The sizes lie on both sides of the one from which the loss is fused."""
    adapter = save(tmp_path, architecture, format, adapted, layers=3 if request.config.option.long else 1)
    use = warm_swapped.Use("bfloat16", adapter, True, 70)
    rehearsed = {line for part in warm_swapped.problems_of(tmp_path / "config.json", use) for line in part}
    recorded = record(tmp_path, "1x7", "1x67", "3x22")
    assert len(recorded) > 30
    assert not recorded - rehearsed, "\n".join(sorted(recorded - rehearsed))


@long
@pytest.mark.usefixtures("nvrtc")
def test_a_warmed_model_needs_no_other_kernel_at_any_shape(tmp_path):
    save(tmp_path, "qwen3")
    warm = "-m", "gemmsmith", "warm", "--arch", "sm_90"
    assert "not covered" not in python(tmp_path, *warm, "--model", ".", "--dtype", "bfloat16", "--max-tokens", "300")
    record(tmp_path, "1x299", "2x147", "7x19", "41x2", "16x16", "150x2")
    python(tmp_path, *warm, "list", GEMMSMITH_NVRTC="/no/libnvrtc.so")


def test_a_sweep_follows_a_program_that_changes_with_its_size():
    runs = []

    def calls_at(size):
        runs.append(size)
        leaves = ("few" if size < 300 else "many", size), ("padded", -(-size // 256) * 256, 2 * size + 1), ("same",)
        return tuple(("matmul", "", own, None) for own in leaves)

    sweeps = Sweeps()
    sweeps.add(calls_at, range(1, 1001))
    assert len(runs) < 1000 / 8
    assert {call for part in sweeps.parts() for call in part} == {
        call for size in range(1, 1001) for call in calls_at(size)
    }


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        ({"model_type": "mamba"}, [], "has recurrent layers"),
        ({"model_type": "olmo2"}, [], "Add --dtype"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "fp8"}}, [], "no file named"),
        ({"model_type": "olmo2"}, ["--adapter", "nowhere"], "holds no adapter_config.json"),
    ],
)
def test_a_model_that_cannot_be_rehearsed_is_refused_with_the_cause(config, options, cause, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["warm", "--model", str(tmp_path), "--arch", "sm_90", *options]) == 1
    assert cause in capsys.readouterr().err


@long
@pytest.mark.usefixtures("nvrtc")
def test_without_transformers_the_layers_alone_are_warmed_with_a_note(tmp_path):
    save(tmp_path, "llama")
    program = "import sys; sys.modules['transformers'] = None; from gemmsmith._cli import main; sys.exit(main())"
    output = python(tmp_path, "-c", program, "warm", "--model", ".", "--arch", "sm_90", "--max-tokens", "1")
    assert "not covered under gemmsmith.hf (ModuleNotFoundError" in output and "the cache holds" in output
