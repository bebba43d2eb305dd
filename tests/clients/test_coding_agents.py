"""Ten turns in the shape of Claude Code's requests, and ten in the shape of Codex's, sent by the official SDKs.

The fields are those of Claude Code 2.1.358 and Codex 0.177.3, with some that earlier versions sent. The words are ours.
"""

import itertools
import json
import secrets

import anthropic
import openai

from tests.clients.models import call, text

# A template may drop a loop's thoughts once the user speaks again, so the share that hits depends on the size of the
# fixed part. This is 12 kB, and both programs send over 40 kB.
RULES = "".join(f"Rule {number}: read a file before you change it, and run its tests.\n" for number in range(200))
COMMAND = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
NOTHING = {"type": "object", "properties": {}}
CACHED = {"cache_control": {"type": "ephemeral"}}
PATCH = "*** Begin Patch\n*** Delete File: old.py\n*** End Patch"
PATCH_GRAMMAR = r"""start: "*** Begin Patch\n" line+ "*** End Patch"
line: "*** Delete File: " /[a-z.]+/ "\n"
"""


def thought(turn):
    return f"This is step {turn}."


def script(*steps):
    """A step is a text, or a tool's name and its arguments."""
    return [
        text(thought(turn), step) if isinstance(step, str) else call(thought(turn), step[0], **step[1])
        for turn, step in enumerate(steps)
    ]


def assert_each_turn_hits_the_prompt_before(model, usages):
    """A usage is the prompt's tokens, and those of them that were cached."""
    assert len(usages) == len(model.prompts()) == 10
    shares = [cached / prompt for (prompt, _), (_, cached) in itertools.pairwise(usages)]
    assert min(shares) >= 0.95, shares
    assert usages[0][1] < 0.1 * usages[0][0]


def claude_code_request(model, messages):
    *earlier, last = messages
    blocks = [{"type": "text", "text": last["content"]}] if isinstance(last["content"], str) else last["content"]
    billing = f"x-anthropic-billing-header: cc_version=2.1.358.32e; cc_entrypoint=cli; cch={secrets.token_hex(3)};"
    return {
        "model": model.name,
        "system": [{"type": "text", "text": billing}, {"type": "text", "text": f"You write code.\n{RULES}", **CACHED}],
        "messages": [*earlier, last | {"content": [*blocks[:-1], blocks[-1] | CACHED]}],
        "tools": [
            {
                "name": "Bash",
                "description": "Runs a command.",
                "input_schema": {"$schema": "https://json-schema.org/draft/2020-12/schema", **COMMAND},
            },
            {"name": "Placeholder", "description": "Never call it.", "input_schema": NOTHING, "defer_loading": True},
        ],
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "betas": ["claude-code-20250219", "interleaved-thinking-2025-05-14", "context-management-2025-06-27"],
    }


def test_ten_turns_like_claude_codes(model):
    ls, make = ("Bash", {"command": "ls"}), ("Bash", {"command": "make test"})
    steps = [ls, make, "One test fails.", ls, make, "It passes now.", "You are welcome.", ls, make, "All done."]
    model.will_say(*script(*steps))
    opening = ["<system-reminder>Be brief.</system-reminder>", "Run the tests."]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": part} for part in opening]},
        {"role": "system", "content": "# Environment\nThe folder is /project."},
    ]
    usages = []
    with anthropic.Anthropic(default_headers={"X-Claude-Code-Session-Id": "one"}) as client:
        for turn, step in enumerate(steps):
            request = claude_code_request(model, messages)
            metadata = {"user_id": json.dumps({"device_id": "d" * 64, "session_id": "one"})}
            with client.beta.messages.stream(**request, max_tokens=32000, metadata=metadata) as stream:
                answer = stream.get_final_message()
            cached = answer.usage.cache_read_input_tokens
            usages.append((answer.usage.input_tokens + answer.usage.cache_creation_input_tokens + cached, cached))
            assert client.beta.messages.count_tokens(**request).input_tokens == usages[-1][0]

            thinking, said = answer.content
            assert thinking.type == "thinking"
            blocks = [thinking.model_dump(include={"type", "thinking", "signature"})]
            if isinstance(step, str):
                assert (said.text, answer.stop_reason) == (step, "end_turn")
                blocks.append({"type": "text", "text": said.text})
                reply = f"Go on from step {turn}."
            else:
                assert (said.name, said.input, answer.stop_reason) == (*step, "tool_use")
                blocks.append(said.model_dump(include={"type", "id", "name", "input"}))
                reply = [{"type": "tool_result", "tool_use_id": said.id, "content": f"ran {turn}", "is_error": False}]
            messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": reply}]

    assert_each_turn_hits_the_prompt_before(model, usages)
    last = model.prompts()[-1]
    assert all(part in last for part in ("The folder is /project.", thought(8), "ran 8"))
    assert "billing" not in last


def codex_message(role, *parts):
    content = [{"type": "input_text", "text": part} for part in parts]
    return {"type": "message", "id": f"msg_{secrets.token_hex(8)}", "role": role, "content": content}


def codex_request(model, items, turn):
    function = {"type": "function", "strict": False}
    goal = function | {"name": "get_goal", "description": "Says what the goal is.", "parameters": NOTHING}
    return {
        "model": model.name,
        "instructions": f"You are a coding agent.\n{RULES}",
        "input": items,
        "tools": [
            function | {"name": "shell", "description": "Runs a command.", "parameters": COMMAND},
            {
                "type": "custom",
                "name": "apply_patch",
                "description": "Edits files.",
                "format": {"type": "grammar", "syntax": "lark", "definition": PATCH_GRAMMAR},
            },
            {"type": "namespace", "name": "goals", "description": "Tools for goals.", "tools": [goal]},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "one",
        "extra_body": {"client_metadata": {"session_id": "one", "turn_id": str(turn)}},
    }


def test_ten_turns_like_codexs(model):
    shell = ("shell", {"command": "make test"}), {"type": "function_call", "name": "shell"}
    patch = ("apply_patch", {"input": PATCH}), {"type": "custom_tool_call", "name": "apply_patch", "input": PATCH}
    goal = ("goals__get_goal", {}), {"type": "function_call", "name": "get_goal", "namespace": "goals"}
    done = "That is done.", {"type": "message", "role": "assistant"}
    steps = [goal, shell, done, patch, shell, done, done, shell, patch, done]
    model.will_say(*script(*[step for step, _ in steps]))
    items = [
        codex_message("developer", "<skills>None.</skills>", "<permissions>Write in /project.</permissions>"),
        codex_message("user", "<environment_context>/project</environment_context>"),
        codex_message("user", "Run the tests."),
    ]
    usages = []
    with openai.OpenAI(default_headers={"session-id": "one"}) as client:
        for turn, (step, expected) in enumerate(steps):
            *events, end = client.responses.create(**codex_request(model, items, turn))
            assert end.type == "response.completed"
            usages.append((end.response.usage.input_tokens, end.response.usage.input_tokens_details.cached_tokens))

            # Codex builds its history from these events alone.
            reasoning, said = [event.item.to_dict() for event in events if event.type == "response.output_item.done"]
            assert reasoning["type"] == "reasoning" and said.items() >= expected.items()
            if said["type"] == "function_call":
                assert json.loads(said["arguments"]) == step[1]
            if said["type"] == "message":
                assert [part["text"] for part in said["content"]] == [step]
                reply = codex_message("user", f"Go on from step {turn}.")
            else:
                reply = {"type": f"{said['type']}_output", "call_id": said["call_id"], "output": f"ran {turn}"}
            items += [{"encrypted_content": None} | reasoning, said, reply]

    assert_each_turn_hits_the_prompt_before(model, usages)
    assert all(part in model.prompts()[-1] for part in ("Write in /project.", thought(8), "ran 8"))
