"""Models, checkpoints and logits for the checkpoint tests."""

import json
import shutil

import peft
import torch
import transformers as hf
from PIL import Image

from easyr1.checkpoint.description import write_description
from easyr1.checkpoint.run_folder import RunFolder
from easyr1.checkpoint.state import TrainerState
from easyr1.checkpoint.tensors import finish_save, start_save
from easyr1.config.schema import LoraConfig, ModelConfig

# Rank 2 on 3 ranks leaves one with nothing. `qkv` is in the vision tower.
LORA = {"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj", "qkv"]}


def load(folder, dtype=torch.float32):
    """With plain transformers, which must find every weight and no other."""
    sees = "vision_config" in json.loads((folder / "config.json").read_text())
    auto = hf.AutoModelForImageTextToText if sees else hf.AutoModelForCausalLM
    model, report = auto.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    return model


def with_adapter(model, **changes):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(**LORA | changes, init_lora_weights=False))


def trained(model):
    torch.manual_seed(1)
    for parameter in model.parameters():
        parameter.data = parameter.data + 0.02 * torch.randn_like(parameter)
    return model


@torch.no_grad()
def logits(model, processor_folder):
    """On a prompt with an image, if the model sees."""
    processor = hf.AutoProcessor.from_pretrained(processor_folder)
    content = [{"type": "text", "text": "What is this?"}]
    if hasattr(processor, "image_processor"):
        content.append({"type": "image", "image": Image.radial_gradient("L").resize((64, 64)).convert("RGB")})
    messages = [{"role": "user", "content": content}]
    inputs = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
    return model.eval()(**inputs).logits


def commit(run, step, state=None):
    staged = run.stage(step)
    finish_save(start_save({"model.w": torch.full((300,), float(step))}, staged / "actor", None))
    return run.commit(step, state or TrainerState())


def save_ours(model, base, run_path, step=1, chat_template=None, **settings):
    """What the trainer does. Returns the `actor/` folder."""
    if isinstance(model, peft.PeftModel):
        weights = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        weights = {name.removeprefix("base_model.model."): weight for name, weight in weights.items()}
        settings["lora"] = LoraConfig(LORA["r"], LORA["lora_alpha"])
    else:
        weights = dict(model.named_parameters())
        weights |= {name: buffer for name, buffer in model.named_buffers() if name in model.state_dict()}
    state = {f"model.{name}": weight for name, weight in weights.items()} | {"optimizer.step": torch.tensor(1.0)}
    with RunFolder(run_path) as run:
        actor = run.stage(step) / "actor"
        start_save(state, actor, None).result()
        write_description(actor, base, base, ModelConfig(str(base), **settings), chat_template)
        return run.commit(step, TrainerState()) / "actor"


def in_run_folder(shards, base, run_path, layout="easyr1", step=5):
    """Put shards in a run folder as that trainer does. Returns the `actor/` folder."""
    actor = run_path / f"global_step_{step}" / "actor"
    shutil.copytree(shards, actor)
    place = actor if layout == "old_verl" else actor / "huggingface"
    shutil.copytree(base, place, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    if layout == "new_verl":
        world_size = len(list(shards.glob("*.pt")))
        (actor / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 1, "world_size": world_size}))
    if "lora" in shards.name:
        peft.LoraConfig(**LORA).save_pretrained(actor / "lora_adapter")
    return actor


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Trap:
    """Unpickled without restriction, it creates a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        import os

        return os.mkdir, (str(self.path),)
