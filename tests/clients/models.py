"""Tiny random models with real chat templates, and the scripts that tell them what to say."""

import json
from dataclasses import dataclass

import transformers

from tests import templates, tiny

CONTEXT_TOKENS = 32768  # a token is a byte, or one of the template's markers


@dataclass(frozen=True)
class Family:
    ends: tuple[str, ...]
    special: tuple[str, ...]
    plain: tuple[str, ...] = ()  # markers that are one token, but not special
    thought_field: str = "reasoning_content"


_QWEN = Family(("<|im_end|>",), ("<|im_start|>",), ("<think>", "</think>", "<tool_call>", "</tool_call>"))
_HARMONY = ("<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>")
# By template: calls as JSON; calls as XML, with the thought opened by the prompt; and channels.
FAMILIES = {
    "qwen3": _QWEN,
    "qwen3_5_think": _QWEN,
    "gptoss": Family(("<|return|>", "<|call|>"), _HARMONY, thought_field="thinking"),
}


def text(thought, content):
    return {"thought": thought, "content": content}


def call(thought, name, /, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"thought": thought, "content": "", "tool_calls": [{"type": "function", "function": function}]}


class ScriptedModel:
    """The test's side of `scripted_worker.py`."""

    def __init__(self, name, folder):
        self.name, self.folder = name, folder / "model"
        self.script_file, self.prompts_file = folder / "script.json", folder / "prompts.jsonl"
        self._family = family = FAMILIES[name]
        backend = tiny.byte_tokenizer()
        backend.add_special_tokens([*family.ends, *family.special])
        backend.add_tokens(list(family.plain))
        tiny.save_model(
            self.folder,
            vocab_size=backend.get_vocab_size(),
            eos_token_id=[backend.token_to_id(end) for end in family.ends],
            max_position_embeddings=CONTEXT_TOKENS,
            num_hidden_layers=1,
        )
        self._tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token=family.ends[0], chat_template=templates.real(name)
        )
        self._tokenizer.save_pretrained(self.folder)

    def will_say(self, *answers):
        """An answer for each request. Of a tuple, it says the first that the request's grammar allows."""
        choices = [answer if isinstance(answer, tuple) else (answer,) for answer in answers]
        self.script_file.write_text(json.dumps([[self._tokens(each) for each in choice[::-1]] for choice in choices]))
        self.prompts_file.write_text("")

    def drop_script(self):
        self.script_file.unlink(missing_ok=True)

    def prompts(self):
        """What reached the engine since `will_say`."""
        return [self._tokenizer.decode(json.loads(line)) for line in self.prompts_file.read_text().splitlines()]

    def _tokens(self, answer):
        """What the template adds to a prompt for this message, up to the end token."""
        question = {"role": "user", "content": "?"}
        message = {"role": "assistant", self._family.thought_field: answer["thought"]}
        message |= {key: value for key, value in answer.items() if key != "thought"}
        prompt = self._tokenizer.apply_chat_template([question], add_generation_prompt=True, tokenize=False)
        whole = self._tokenizer.apply_chat_template([question, message], tokenize=False).rstrip()
        assert whole.startswith(prompt) and whole.endswith(self._family.ends)
        return self._tokenizer.encode(whole.removeprefix(prompt), add_special_tokens=False)
