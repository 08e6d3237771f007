"""Tiny random models of every family, with byte-level tokenizers. They load in transformers and vLLM as they are."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VISION_FAMILIES = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "smolvlm", "idefics3"]
TEXT_FAMILIES = ["llama", "qwen2", "qwen3", "qwen3_moe"]

QWEN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
QWEN_TOKENS += ["<|image_pad|>", "<|video_pad|>"]
SMOL_TOKENS = [*QWEN_TOKENS[:3], "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
VOCABULARY = 320  # past the tokenizers' ends, as in real models
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True}
NORMALISATION = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def chat_template(image="", video=""):
    return (
        "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
        "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
        f"{{% if part['type'] == 'image' %}}{image}{{% elif part['type'] == 'video' %}}{video}"
        "{% else %}{{ part['text'] }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def byte_tokenizer(special_tokens, vocabulary=VOCABULARY):
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *special_tokens]
    if vocabulary > VOCABULARY:  # words that can be sampled, though no text is cut into them
        symbols += [f"w{index}" for index in range(len(symbols), vocabulary)]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special_tokens)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=chat_template()
    )


def text_fields(**changes):
    # A wide initialisation makes a wrong position or mask show in the log-probs.
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 8192}
    ids = {"pad_token_id": 256, "bos_token_id": 257, "eos_token_id": 258}
    return {**sizes, **heads, **ids, "initializer_range": 0.1, **changes}


def qwen(family, text_changes, vision_changes):
    third = family.startswith("qwen3")
    text = text_fields(**text_changes)
    tokenizer = byte_tokenizer(QWEN_TOKENS, text["vocab_size"])
    half = text["hidden_size"] // text["num_attention_heads"] // 2
    sections = [half * 3 // 8, half * 5 // 16, half * 5 // 16] if third else [half // 4, half * 3 // 8, half * 3 // 8]
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": sections}
    vision = {"depth": 2, "num_heads": 2, "patch_size": 16 if third else 14, "initializer_range": 0.1}
    if family == "qwen2_vl":
        vision |= {"embed_dim": 64, "hidden_size": text["hidden_size"], "mlp_ratio": 2}
    else:
        vision |= {"hidden_size": 64, "intermediate_size": 96, "out_hidden_size": text["hidden_size"]}
    if family == "qwen2_5_vl":
        vision |= {"window_size": 56, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    if third:
        text["head_dim"] = half * 2
        text["rope_parameters"]["mrope_interleaved"] = True
        vision |= {"num_position_embeddings": 64, "deepstack_visual_indexes": [0, 1]}
    if family == "qwen3_vl_moe":
        text |= EXPERTS
    ids = {"vision_start_token_id": 259, "vision_end_token_id": 260, "image_token_id": 261, "video_token_id": 262}
    config = hf.AutoConfig.for_model(
        family, text_config=text, vision_config=vision | vision_changes, tie_word_embeddings=False, **ids
    )
    geometry = {"patch_size": vision["patch_size"], "size": {"shortest_edge": 56 * 56, "longest_edge": 1024 * 1024}}
    processor_class = {"qwen2_vl": hf.Qwen2VLProcessor, "qwen2_5_vl": hf.Qwen2_5_VLProcessor}.get(family)
    video_class = hf.Qwen3VLVideoProcessor if third else hf.Qwen2VLVideoProcessor
    return config, (processor_class or hf.Qwen3VLProcessor)(
        image_processor=hf.Qwen2VLImageProcessor(**geometry, **NORMALISATION),
        video_processor=video_class(**geometry, **NORMALISATION),
        tokenizer=tokenizer,
        chat_template=chat_template(*(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))),
    )


def siglip_fields():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    return {**sizes, "image_size": 64, "patch_size": 16, "initializer_range": 0.1}


def smol(family, text_changes, vision_changes):
    text, vision = text_fields(**text_changes), siglip_fields() | vision_changes
    tile = vision["image_size"]
    scale = 4 if tile > 64 else 2
    config = hf.AutoConfig.for_model(
        family,
        text_config={"model_type": "llama", **text},
        vision_config=vision,
        scale_factor=scale,
        image_token_id=259,
        pad_token_id=256,
    )
    geometry = {"size": {"longest_edge": 2 * tile}, "max_image_size": {"longest_edge": tile}, **NORMALISATION}
    shared = {
        "tokenizer": byte_tokenizer(SMOL_TOKENS, text["vocab_size"]),
        "image_seq_len": (tile // 16 // scale) ** 2,
        "chat_template": chat_template("<image>"),
    }
    if family == "idefics3":
        return config, hf.Idefics3Processor(image_processor=hf.Idefics3ImageProcessor(**geometry), **shared)
    images, videos = hf.SmolVLMImageProcessor(**geometry), hf.SmolVLMVideoProcessor(**geometry)
    return config, hf.SmolVLMProcessor(image_processor=images, video_processor=videos, **shared)


def llava():
    config = hf.LlavaConfig(
        text_config={"model_type": "llama", **text_fields()},
        vision_config={"model_type": "clip_vision_model", **siglip_fields()},
        image_token_index=259,
        vision_feature_layer=-1,
    )
    return config, hf.LlavaProcessor(
        image_processor=hf.CLIPImageProcessor(size={"shortest_edge": 64}, crop_size={"height": 64, "width": 64}),
        tokenizer=byte_tokenizer(SMOL_TOKENS[:4]),
        patch_size=16,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=chat_template("<image>"),
    )


def build(family, folder, text=None, vision=None, device="cpu", dtype=torch.float32):
    """Save a model and its processor. `text` and `vision` change its sizes."""
    if family in VISION_FAMILIES[:4]:
        config, processor = qwen(family, text or {}, vision or {})
    elif family in VISION_FAMILIES:
        config, processor = smol(family, text or {}, vision or {})
    elif family == "llava":
        config, processor = llava()
    else:
        fields = {"head_dim": 32, "tie_word_embeddings": family in ("llama", "gemma2")} | (text or {})
        fields |= EXPERTS if family == "qwen3_moe" else {}
        config = hf.AutoConfig.for_model(family, **text_fields(**fields))
        processor = byte_tokenizer(QWEN_TOKENS[:3], config.vocab_size)
    sees = hasattr(config, "vision_config")
    with torch.random.fork_rng(devices=[]), torch.device(device):
        torch.manual_seed(0)
        model = (hf.AutoModelForImageTextToText if sees else hf.AutoModelForCausalLM).from_config(config, dtype=dtype)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):  # zeros would hide a bias that never arrives
                torch.nn.init.normal_(parameter, std=0.05)
    model.generation_config = hf.GenerationConfig(eos_token_id=258, pad_token_id=256)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
