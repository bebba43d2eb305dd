"""Real models on tiny random weights, with a tokenizer of single bytes. Nothing is downloaded."""

import copy
import functools
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE = 258
CONTEXT_TOKENS = 512
EOS = 257
CHAT_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'narrator' %}{{ raise_exception('no narrators') }}{% endif %}"
    "{{ bos_token }}{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant\n{% endif %}"
)

_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_BY_TYPE = {
    "gemma3_text": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "sliding_window": 20,
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "tie_word_embeddings": False,  # else it only repeats its last token
        "pad_token_id": None,
    },
    "gpt_oss": {
        **_EXPERTS,
        "sliding_window": 20,
        "head_dim": 16,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 128,
            "truncate": False,
        },
    },
    "mixtral": _EXPERTS,
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "norm_topk_prob": True},
    "phi3": {"pad_token_id": None},
}


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def save_model(folder, model_type="llama", seed=0, **options):
    common = {"vocab_size": VOCAB_SIZE, "bos_token_id": 256, "eos_token_id": EOS, "initializer_range": 0.15}
    if model_type == "gpt2":
        shape = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT_TOKENS}
    else:
        shape = {
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": CONTEXT_TOKENS,
        }
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(
            model_type, **common | shape | copy.deepcopy(_BY_TYPE.get(model_type, {}) | options)
        )
    )
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
        elif name.endswith("sinks"):
            torch.nn.init.normal_(parameter, mean=2)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)
    return folder


def save_multimodal_gemma(folder, *, original_names=True):
    """Gemma 3 from 4B up. Google's files have the original names, and some fine-tunes transformers' newer ones."""
    text = transformers.AutoConfig.from_pretrained(save_model(folder, "gemma3_text")).to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, tie_word_embeddings=original_names
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder, save_original_format=original_names)
    return folder


@functools.cache
def plain_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.inference_mode()
def plain_logits(folder, tokens):
    return plain_model(folder)(torch.tensor([tokens])).logits[0]


@torch.inference_mode()
def plain_greedy(folder, prompt, count):
    """What transformers generates, going on past the end token."""
    tokens = []
    for _ in range(count):
        output = plain_model(folder)(torch.tensor([prompt + tokens]), use_cache=False, logits_to_keep=1)
        tokens.append(int(output.logits[0, -1].argmax()))
    return tokens


def random_tokens(count, seed):
    return random.Random(seed).choices(range(256), k=count)
