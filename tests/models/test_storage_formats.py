"""Folders whose files are not plain weights: the model that loads is the one that they hold, or none."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import easyr1
from easyr1.cli.main import main
from easyr1.config.load import build_config
from easyr1.engines.registry import load_prompt_format
from easyr1.evaluation.models import find_model
from easyr1.messages import UserError
from easyr1.models.source import load_pretrained
from tests.support import oracle
from tests.support.prompts import config_for

IDS = torch.arange(20)[None]
VAL = ["data.val_files=val.jsonl"]


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def as_fp8(source, folder, block=64):
    """As Qwen publishes them: each linear layer's weight in blocks, with the scales in another shard."""
    shutil.copytree(source, folder)
    weights, scales = load_file(folder / "model.safetensors"), {}
    for name, weight in weights.items():
        if name.endswith("proj.weight"):
            blocks = weight.unflatten(1, (-1, block)).unflatten(0, (-1, block))
            scale = scales[f"{name}_scale_inv"] = blocks.abs().amax((1, 3)) / 448
            weights[name] = (blocks / scale[:, None, :, None]).view(weight.shape).to(torch.float8_e4m3fn)
    (folder / "model.safetensors").unlink()
    files = {"model-1.safetensors": weights, "model-2.safetensors": scales}
    for file, tensors in files.items():
        save_file(tensors, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: file for file, tensors in files.items() for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [block, block]})
    return folder


@pytest.mark.parametrize("lora", [[], ["worker.actor.model.lora.rank=4"]], ids=["full", "lora"])
def test_fp8_is_dequantised_and_exported_as_a_plain_model(project, tmp_path, lora):
    folder = project("qwen3")
    fp8 = as_fp8(folder.model, tmp_path / "fp8")
    settings = transformers.FineGrainedFP8Config(dequantize=True, weight_block_size=(64, 64))
    expected = transformers.AutoModelForCausalLM.from_pretrained(fp8, quantization_config=settings)(IDS).logits
    torch.testing.assert_close(load_pretrained(config_for(fp8).worker.actor.model)(IDS).logits, expected)

    run = folder.train(f"worker.actor.model.model_path={fp8}", "worker.actor.optim.lr=0", "trainer.max_steps=1", *lora)
    exported = run.folder / "global_step_1/actor/huggingface"
    assert "quantization_config" not in (exported / "config.json").read_text()
    assert not [name for name in load_file(exported / "model.safetensors") if "scale" in name]
    torch.testing.assert_close(oracle.load(exported)[0](IDS).logits, expected)


@pytest.mark.parametrize("method", ["awq", "bitsandbytes", "compressed-tensors", "gptq", None])
def test_any_other_quantisation_is_refused_by_the_check_too(project, tmp_path, capsys, method):
    folder = project()
    model = shutil.copytree(folder.model, tmp_path / "quantised")
    if method:
        edit_json(model / "config.json", quantization_config={"quant_method": method})
    else:  # as where the settings are in a file of the format's own
        weights = load_file(model / "model.safetensors")
        save_file({name: each.to(torch.int8) for name, each in weights.items()}, model / "model.safetensors")
    assert main(["check", f"config={folder.config}", f"worker.actor.model.model_path={model}"]) == 1
    assert "Name the model that it was made from" in capsys.readouterr().err
    with pytest.raises(UserError, match=method or "as I8"):
        easyr1.evaluate(folder.config, model, VAL, output=tmp_path / "out")


def save_adapter(base, folder, safe=True, **settings):
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, target_modules=["q_proj"], **{"init_lora_weights": False} | settings)
    model = peft.get_peft_model(oracle.load(base)[0], settings)
    model.save_pretrained(folder, safe_serialization=safe)
    return model


@pytest.mark.parametrize(
    "settings",
    [{"init_lora_weights": "pissa"}, {"use_dora": True}, {"layer_replication": [[0, 1]]}, {"some_future_field": 3}],
)
def test_an_adapter_with_a_field_that_we_do_not_apply_is_refused(tiny_model, tmp_path, settings):
    save_adapter(tiny_model("llama"), tmp_path)
    edit_json(tmp_path / "adapter_config.json", **settings)
    with pytest.raises(UserError, match=f"sets {next(iter(settings))} to"):
        find_model(str(tmp_path))


@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "bin"])
def test_an_adapter_as_the_model_path_says_how_to_go_on_from_it(project, tmp_path, safe):
    folder, adapter = project(), tmp_path / "adapter"
    expected = save_adapter(folder.model, adapter, safe)(IDS).logits
    with pytest.raises(UserError, match=f"easyr1 merge --local_dir {adapter} --target_dir NEW"):
        folder.train(f"worker.actor.model.model_path={adapter}")
    assert main(["merge", "--local_dir", str(adapter), "--target_dir", str(tmp_path / "new")]) == 0
    torch.testing.assert_close(oracle.load(tmp_path / "new")[0](IDS).logits, expected, atol=1e-4, rtol=0)
    assert find_model(str(adapter)).kind == "adapter"


def test_an_adapters_own_template_and_tokens_are_used(project, tmp_path):
    folder, adapter = project("qwen2_5_vl"), tmp_path / "adapter"
    save_adapter(folder.model, adapter)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder.model)
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template = "<new>" + tokenizer.chat_template
    tokenizer.save_pretrained(adapter)  # and no processor, which stays the base model's
    config, _ = find_model(str(adapter)).loadable(build_config(folder.config), tmp_path / "scratch")
    prompt_format = load_prompt_format(config)
    text = prompt_format.render([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}])
    assert prompt_format.tokenize(text)[0] == 263 and "image" in prompt_format.placeholders


@pytest.mark.parametrize("lora", [[], ["worker.actor.model.lora.rank=4"]], ids=["fp32 engine", "lora"])
def test_the_announced_model_keeps_a_small_change_to_a_bf16_base(project, tmp_path, lora):
    folder = project()
    base = shutil.copytree(folder.model, tmp_path / "base")
    oracle.load(base)[0].bfloat16().save_pretrained(base)
    run = folder.train(f"worker.actor.model.model_path={base}", "worker.actor.optim.lr=1e-5", *lora)
    name, stored = "model.layers.0.mlp.up_proj", run.tensors()
    before = load_file(base / "model.safetensors")[f"{name}.weight"].float()
    if lora:
        change = 64 / 4 * stored[f"model.{name}.lora_B.weight"] @ stored[f"model.{name}.lora_A.weight"]
    else:
        change = stored[f"model.{name}.weight"] - before
    exported = transformers.AutoModelForCausalLM.from_pretrained(run.folder / "global_step_2/actor/huggingface")
    assert (exported.get_parameter(f"{name}.weight") - before - change).norm() < 0.01 * change.norm()
