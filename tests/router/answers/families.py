"""Real chat templates, each on a tokenizer of single bytes with its family's control tokens."""

import functools
import json
from dataclasses import dataclass, replace

from tokenizers import AddedToken
from transformers.utils.chat_template_utils import _compile_jinja_template

from kvtier.v1 import worker_pb2 as pb
from kvtier_router.text.tokenizing import ModelTokenizer
from tests import templates, tiny

# The shapes of two families that `trl` does not have.
HERMES_3 = (
    "<|im_start|>system\n<tools>"
    "{% for t in tools or [] %}{{ t.function.description + ' ' }}{{ t | tojson }}{% endfor %}</tools>"
    " Answer in <tool_call></tool_call>.<|im_end|>\n{% for m in messages %}<|im_start|>{{ m.role }}"
    "{% for c in m.tool_calls or [] %}{{ '\\n<tool_call>\\n' }}{{ c.function | tojson }}{{ '\\n</tool_call>' }}"
    "{% else %}{{ '\\n' + m.content }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MISTRAL_NEMO = (
    "<s>{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% if loop.previtem and loop.previtem.role == 'user' %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}[INST]{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('an id has 9 characters') }}{% endif %}"
    '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ "]</s>" if loop.last else ", " }}{% endfor %}'
    "{% elif m.role == 'tool' %}{% if m.tool_call_id | length != 9 %}{{ raise_exception('9 characters') }}{% endif %}"
    "[TOOL_RESULTS]{{ m.tool_call_id }} {{ m.content }}[/TOOL_RESULTS]"
    "{% elif m.role == 'assistant' %}{{ m.content }}</s>{% else %}{{ raise_exception('no such role') }}"
    "{% endif %}{% endfor %}"
)


@dataclass(frozen=True)
class Family:
    template: str  # a name in `trl`, or the template itself
    ends: str  # the end tokens, the other special tokens and the other added tokens, each with spaces between
    special: str
    added: str = ""
    thinks: bool = True
    keeps_text: bool = True  # beside a call
    response_template: str = ""  # a name in `trl`

    @property
    def source(self):
        return self.template if "{" in self.template else templates.real(self.template)

    @functools.cached_property
    def vocabulary(self):
        tokenizer = tiny.byte_tokenizer()
        tokenizer.add_special_tokens([*self.ends.split(), *self.special.split()])
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in self.added.split()])
        return tokenizer

    @functools.cached_property
    def files(self):
        special = {"bos_token": "<s>", "eos_token": self.ends.split()[0]}
        return pb.GetTokenizerResponse(
            tokenizer_json=self.vocabulary.to_str(),
            chat_template=self.source,
            special_tokens=special,
            response_template=self.response_template and templates.real_response(self.response_template),
        )

    @functools.cached_property
    def tokenizer(self):
        return ModelTokenizer.of(self.files)

    @property
    def end_ids(self):
        return [self.vocabulary.token_to_id(text) for text in self.ends.split()]

    def ids(self, text):
        return self.vocabulary.encode(text).ids

    def says(self, message, tools):
        """The template is its own oracle: the model says what a message adds to the prompt, up to an end token."""
        user = {"role": "user", "content": "Hello"}
        message = {"role": "assistant", "content": ""} | message
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]
        if "tool_calls" in message and self.template.startswith("deepseekv3"):
            calls = [(call, call["function"]) for call in message["tool_calls"]]
            message["tool_calls"] = [
                c | {"function": f | {"arguments": json.dumps(f["arguments"], ensure_ascii=False)}} for c, f in calls
            ]

        def render(messages, **options):
            return _compile_jinja_template(self.source).render(
                messages=messages, tools=tools, enable_thinking=True, **self.files.special_tokens, **options
            )

        prompt, whole = render([user], add_generation_prompt=True), render([user, message], add_generation_prompt=False)
        text = whole[len(prompt) :] if whole.startswith(prompt) else whole.rpartition("<｜Assistant｜>")[2]
        ends = [text.find(end) + len(end) for end in self.ends.split() if end in text]
        return text[: min(ends)] if ends else text + self.ends.split()[0]


_CHATML = "<|im_end|>", "<|im_start|> <|endoftext|>"
_TAGS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
_GLM = (
    "<|user|> <|observation|>",
    "[gMASK] <sop> <|system|> <|assistant|>",
    _TAGS + " <arg_key> </arg_key> <arg_value> </arg_value>",
)
_DEEPSEEK_TAGS = " ".join(
    f"<｜tool▁{name}｜>"
    for name in [
        "sep",
        *(f"{part}▁{edge}" for part in ("call", "calls", "output", "outputs") for edge in ("begin", "end")),
    ]
)
_DEEPSEEK = (
    "<｜end▁of▁sentence｜>",
    "<｜begin▁of▁sentence｜>",
    f"<｜User｜> <｜Assistant｜> <think> </think> ｜DSML｜ {_DEEPSEEK_TAGS}",
)
_GEMMA = (
    "<turn|> <|tool_response>",
    '<|turn> <|think|> <|channel> <channel|> <|tool> <tool|> <|tool_call> <tool_call|> <tool_response|> <|"|>',
)
_LLAMA = "<|eot_id|> <|eom_id|>", "<|start_header_id|> <|end_header_id|> <|python_tag|>"
_MISTRAL = (
    "</s>",
    "[INST] [/INST] [TOOL_CALLS] [ARGS] [THINK] [/THINK] "
    "[TOOL_RESULTS] [/TOOL_RESULTS] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS]",
)

FAMILIES = {
    "qwen2.5": Family("qwen2_5", *_CHATML, "<tool_call> </tool_call>", thinks=False),
    "qwen3": Family("qwen3", *_CHATML, _TAGS),
    "qwen3-spelled": Family("qwen3", *_CHATML),  # its tags are no tokens
    "qwen3-thinking": Family("qwen3_thinking_2507", *_CHATML, _TAGS),
    "hermes3": Family(HERMES_3, "<|im_end|>", "<|im_start|> <tool_call> </tool_call>", thinks=False, keeps_text=False),
    "qwen3-coder": Family("qwen3_coder", *_CHATML, _TAGS, thinks=False),
    "qwen3.5": Family("qwen3_5_think", *_CHATML, _TAGS),
    "qwen3.5-spelled": Family("qwen3_5_think", *_CHATML),
    "qwen3.8": Family("qwen3_8", *_CHATML, _TAGS),
    "nemotron3": Family("nemotron_3_nano", *_CHATML, _TAGS),
    "nemotron3-ultra": Family("nemotron_3_ultra", *_CHATML, _TAGS),
    "llama3.1": Family("llama3_1", *_LLAMA, thinks=False, keeps_text=False),
    "gpt-oss": Family(
        "gptoss", "<|return|> <|call|>", "<|start|> <|end|> <|channel|> <|message|> <|constrain|>", keeps_text=False
    ),
    "gemma4": Family("gemma4_v10", *_GEMMA, keeps_text=False),
    "glm4.5": Family("glm4moe", *_GLM),
    "glm5": Family("glm5_3", *_GLM),
    "deepseek-r1": Family("deepseekv3_v2", *_DEEPSEEK, thinks=False),  # these two templates drop every thought
    "deepseek-v3.1": Family("deepseekv3_v5", *_DEEPSEEK, thinks=False),
    "deepseek-v4": Family("deepseekv4_1_flash", *_DEEPSEEK),
    "mistral": Family("mistral_large_4", *_MISTRAL),
    "mistral-nemo": Family(MISTRAL_NEMO, *_MISTRAL, thinks=False, keeps_text=False),
}
WITH_RESPONSE_TEMPLATE = {
    f"{name}-own": replace(FAMILIES[name], response_template=template)
    for name, template in {
        "qwen3": "qwen3",
        "qwen3.5": "qwen3_5",
        "nemotron3": "nemotron_3",
        "llama3.1": "llama3",
        "gpt-oss": "gptoss",
        "gemma4": "gemma4",
        "glm5": "glm4moe",
        "deepseek-r1": "deepseekv3",
        "deepseek-v3.1": "deepseekv3_v5",
    }.items()
}
