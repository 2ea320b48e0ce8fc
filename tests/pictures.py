"""Tiny random models that read images, pictures for them, and what transformers answers."""

import base64
import io
import json

import numpy as np
import PIL.Image
import torch
import transformers
from tiny import DELTA_NET, MIXED, SIZES, STOP, VOCABULARY, make_tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{% if m.content is string %} {{ m.content }}{% else %}"
    "{{ '' if m.content[0].type == 'image' else ' ' }}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'PLACEHOLDER' }}{% endfor %}{% endif %}</s>\n"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
TEXT = SIZES | {"vocab_size": VOCABULARY + 8, "num_hidden_layers": 4, "tie_word_embeddings": False}
SIGLIP = {
    "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 24,
    "patch_size": 4, "initializer_range": 0.2,
}  # fmt: skip
QWEN_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4, "hidden_size": 16, "initializer_range": 0.2}
QWEN_3_TOWER = QWEN_TOWER | {"intermediate_size": 16, "out_hidden_size": 32, "num_position_embeddings": 16}
M_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
QWEN_TEXT = {"rope_parameters": M_ROPE, "num_attention_heads": 1}
SMOLVLM = {
    "tokens": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"},
    "written": "<image>",
    "config": {"scale_factor": 2},
    "text": {"model_type": "llama"},
    "vision": SIGLIP,
    "images": {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}},
    "processor": {"image_seq_len": 9},
}
QWEN = {
    "tokens": {"image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>"},
    "written": "<|vision_start|><|image_pad|>;",
    "config": {"vision_start_token_id": VOCABULARY + 1, "video_token_id": VOCABULARY + 7},
    "text": QWEN_TEXT,
    "images": {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}},
    "processor": {},
}
DEEPSTACK = QWEN_3_TOWER | {"deepstack_visual_indexes": [0, 1]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
HYBRID = DELTA_NET | {
    "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    "rope_parameters": M_ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}  # fmt: skip
#: With the names of their processor and of its part for images.
FAMILIES = {
    "idefics3": ("Idefics3", "Idefics3", SMOLVLM),
    "smolvlm": ("SmolVLM", "SmolVLM", SMOLVLM),
    "gemma3": ("Gemma3", "Gemma3", {
        "tokens": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "written": "<start_of_image>",
        "config": {"mm_tokens_per_image": 36},
        "text": MIXED,
        "vision": SIGLIP | {"vision_use_head": False},
        "images": {"size": {"height": 24, "width": 24}},
        "processor": {"image_seq_length": 36},
    }),
    "qwen2_vl": ("Qwen2VL", "Qwen2VL", QWEN | {"vision": QWEN_TOWER | {"embed_dim": 16, "hidden_size": 32}}),
    "qwen2_5_vl": ("Qwen2_5_VL", "Qwen2VL", QWEN | {
        "vision": QWEN_TOWER | {"intermediate_size": 16, "out_hidden_size": 32, "window_size": 16},
    }),
    "qwen3_vl": ("Qwen3VL", "Qwen2VL", QWEN | {"vision": DEEPSTACK}),
    "qwen3_vl_moe": ("Qwen3VL", "Qwen2VL", QWEN | {"vision": DEEPSTACK, "text": QWEN_TEXT | EXPERTS}),
    "qwen3_5": ("Qwen3VL", "Qwen2VL", QWEN | {"vision": QWEN_3_TOWER, "text": HYBRID}),
    "qwen3_5_moe": ("Qwen3VL", "Qwen2VL", QWEN | {
        "vision": QWEN_3_TOWER, "text": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 16},
    }),
}  # fmt: skip


class VisionModel:
    """Saved in `folder`, and at hand as transformers' `model` and `processor`."""

    def __init__(self, folder, kind):
        processor_name, images_name, family = FAMILIES[kind]
        self.folder = folder
        torch.manual_seed(0)
        parts = {"text_config": TEXT | family["text"], "vision_config": family["vision"], **family["config"]}
        config = AutoConfig.for_model(kind, image_token_id=VOCABULARY, tie_word_embeddings=False, **parts)
        self.model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
        if kind == "gemma3":
            self.model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()  # It starts as zeros.
        self.model.lm_head.weight.data[STOP] = 0  # so that no answer ends early
        self.model.save_pretrained(folder)

        template = TEMPLATE.replace("PLACEHOLDER", family["written"])
        tokenizer = make_tokenizer(template)
        tokenizer.add_special_tokens({"extra_special_tokens": list(family["tokens"].values())})
        tokenizer.save_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=family["tokens"])
        tokenizer.save_pretrained(folder)
        images = getattr(transformers, f"{images_name}ImageProcessorPil")(**family["images"])
        images.save_pretrained(folder)
        (folder / "processor_config.json").write_text(json.dumps(family["processor"]))

        # Its part for video would need torchvision.
        whole = getattr(transformers, f"{processor_name}Processor")
        unchecked = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
        video = {"video_processor": None} if "video_processor" in whole.get_attributes() else {}
        self.processor = unchecked(images, tokenizer, chat_template=template, **video, **family["processor"])

    def inputs(self, messages):
        text = self.processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
        images = [part["image"] for part in parts if part["type"] == "image"]
        return self.processor(text=[text], images=[images] if images else None, return_tensors="pt")

    def answer(self, messages, count=12):
        inputs = self.inputs(messages)
        self.model.base_model.rope_deltas = None  # Qwen keeps those of its last prompt.
        output = self.model.generate(**inputs, max_new_tokens=count, do_sample=False)
        return output[0, inputs["input_ids"].shape[1] :].tolist()


def picture(seed=0, size=(40, 24)):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(256, size=(3, 5, 3), dtype=np.uint8)).resize(size)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data if isinstance(data, bytes) else encoded(data)).decode()


def asking(*parts):
    """One turn of the user's, of texts and pictures."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part} for part in parts
    ]
    return [{"role": "user", "content": content}]
