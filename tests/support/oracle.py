"""Plain transformers, one row at a time, with its own processor and positions. It uses nothing of easyr1."""

import numpy as np
import torch
import transformers as hf
from PIL import Image
from transformers.video_utils import VideoMetadata


def load(folder):
    config = hf.AutoConfig.from_pretrained(folder)
    auto = hf.AutoModelForImageTextToText if hasattr(config, "vision_config") else hf.AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.float32).eval(), hf.AutoProcessor.from_pretrained(folder)


def inputs_for(processor, prompt):
    if not hasattr(processor, "image_processor"):
        return dict(processor(prompt.text, return_tensors="pt", add_special_tokens=False))
    images = [Image.fromarray(m.pixels.get()[0]) for m in prompt.media if m.shape.kind == "image"]
    videos = [m for m in prompt.media if m.shape.kind == "video"]
    if videos and type(processor).__name__ in ("SmolVLMProcessor", "Idefics3Processor"):
        return frames_as_images(processor, prompt)
    media = {"images": [images]} if images else {}
    if videos:
        media |= {"videos": [m.pixels.get() for m in videos], "do_sample_frames": False, "do_resize": False}
        media["video_metadata"] = [metadata(m.shape) for m in videos]
    return dict(processor(text=[prompt.text], **media, return_tensors="pt", add_special_tokens=False))


def metadata(shape, fps=4):
    indices = [round(seconds * fps) for seconds in shape.timestamps]
    return VideoMetadata(round(shape.duration * fps), fps, duration=shape.duration, frames_indices=indices)


def frames_as_images(processor, prompt):
    """These processors cannot take images and video together. The clip has six frames, in under ten seconds."""
    [clip] = [m.shape for m in prompt.media if m.shape.kind == "video"]
    captions = "".join(f"\nFrame from 00:0{int(second)}:<image>" for second in clip.timestamps)
    intro = f"You are provided the following series of six frames from a 0:00:0{int(clip.duration)} [H:MM:SS] video."
    spelled = f"{intro}\n{captions}\n\n"
    images = [Image.fromarray(frame) for m in prompt.media for frame in m.pixels.get()]
    options = {"do_image_splitting": False, "do_resize": False, "return_tensors": "pt", "add_special_tokens": False}
    return dict(processor(text=[prompt.text.replace("<video>", spelled)], images=[images], **options))


def response_logits(model, processor, prompt, response, sampled=False):
    """With `sampled`, the prompt holds earlier responses, whose text may not give their ids again."""
    inputs = inputs_for(processor, prompt)
    assert sampled or inputs["input_ids"][0].tolist() == prompt.ids.tolist()
    if sampled and "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = torch.tensor(processor.create_mm_token_type_ids([prompt.ids.tolist()]))
    inputs.pop("attention_mask", None)
    inputs["input_ids"] = torch.tensor(np.r_[prompt.ids, response])[None]
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, len(response)))
    return model(**inputs, use_cache=False).logits[0, len(prompt.ids) - 1 : -1]


def response_distribution(model, processor, prompt, response, temperature=1.0, sampled=False):
    """Log-probs [response tokens, vocabulary], with placeholders and unused ids masked."""
    logits = response_logits(model, processor, prompt, response, sampled) / temperature
    banned = torch.arange(logits.shape[1]) >= len(getattr(processor, "tokenizer", processor))
    for name in ("image_token_id", "video_token_id"):
        if getattr(model.config, name, None):
            banned[getattr(model.config, name)] = True
    return logits.masked_fill(banned, -1e4).log_softmax(-1)


def response_log_probs(model, processor, prompt, response, temperature=1.0, sampled=False):
    distribution = response_distribution(model, processor, prompt, response, temperature, sampled)
    return distribution[range(len(response)), response]


def policy_gradient(folder, trunks, temperature=1.0):
    """On-policy, GRPO's gradient is that of -mean(advantage x log-prob)."""
    model, processor = load(folder)
    pairs = [(trunk.prompt, branch) for trunk in trunks for branch in trunk.branches]
    log_probs = torch.cat([response_log_probs(model, processor, p, branch.ids, temperature) for p, branch in pairs])
    (-torch.tensor(np.concatenate([branch.advantages for _, branch in pairs])) * log_probs).mean().backward()
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
    return log_probs.detach(), gradients
