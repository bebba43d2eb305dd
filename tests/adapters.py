"""Random LoRA adapters saved by peft, and what peft computes with them."""

import warnings

import peft
import torch
import transformers


def _base(model_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        model_folder, dtype=torch.float32, attn_implementation="eager"
    )


def save_adapter(model_folder, folder, seed=0, **lora_options):
    """By default it changes every linear layer but the output, by enough to change a greedy answer."""
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | lora_options
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(_base(model_folder), peft.LoraConfig(**options))
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.data.normal_(std=0.15, generator=generator)
        model.save_pretrained(folder)
    return folder


def _peft_model(model_folder, adapter_folder):
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(_base(model_folder), adapter_folder).eval()


@torch.no_grad()
def peft_logits(model_folder, adapter_folder, tokens):
    return _peft_model(model_folder, adapter_folder)(torch.tensor([tokens])).logits[0]


@torch.no_grad()
def peft_greedy(model_folder, adapter_folder, prompt, count):
    """What peft generates after the token ids `prompt`, going on past the end token."""
    model, tokens = _peft_model(model_folder, adapter_folder), []
    for _ in range(count):
        tokens.append(int(model(torch.tensor([prompt + tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens
