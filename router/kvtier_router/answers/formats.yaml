# How model families write thoughts and calls. A model has the first entry of each list whose `marks` are all in its
# chat template.
#
# `field` is a field of a response template, as transformers defines them, and reads what the model wrote.
# The other keys say how the model writes it, for grammars. A list there gives alternatives.
# A pattern that can match in the middle of a text starts with one of the characters < and [.
# No repeat in a pattern may run over that pattern's own start, or a model that repeats itself would cost quadratic time.

thoughts:
  - marks: ["<|channel|>analysis"]  # gpt-oss
    open: "<|channel|>analysis<|message|>"
    close: "<|end|>"
    then: "<|start|>assistant"
    field: {open: "<|channel|>analysis<|message|>", close: "<|end|>", content_args: {strip: false}}

  - marks: ["<|channel>", "<channel|>"]  # Gemma 4
    open: "<|channel>thought"
    close: "<channel|>"
    field: {open: "<|channel>thought", close: "<channel|>"}

  - marks: ["[THINK]"]  # Mistral
    open: "[THINK]"
    close: "[/THINK]"
    field: {open: "[THINK]", close: "[/THINK]", content_args: {strip: false}}

  - marks: ["</think>"]
    open: "<think>"
    close: "</think>"
    field: {open_pattern: '\A\s*<think>', close: "</think>"}  # later, the model only speaks of the tag

calls:
  - name: gpt-oss
    marks: ["<|channel|>", "functions."]
    field:
      open_pattern: >-
        (?:(?:\A|<\|start\|>assistant)\ to=(?:functions\.)?(?P<name>[^\s<]+)<\|channel\|>\w+|<\|channel\|>\w+\ to=(?:functions\.)?(?P<name>[^\s<]++))\s*(?:<\|constrain\|>)?\w*<\|message\|>
      content: json
      transform: &named {name: "{name}", arguments: "{content}"}
    text_field:  # its `close` takes the headers out of the text, also one that is cut off
      close_pattern: >-
        <\|start\|>assistant(?!\ to=)|<\|channel\|>(?:final|commentary)(?:\ ?<\|constrain\|>\w*|\ json)?<\|message\|>|<\|call\|>|<\|end\|>|(?:<\|(?:start|channel|constrain)\|>\w*(?:\ to=[^\s<]*)?(?:\ \w*)?){1,8}\Z
      content_args: {strip: false}
    text_open: "<|channel|>final<|message|>"
    call:
      - "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments"
      - " to=functions.$name<|channel|>commentary json<|message|>$arguments"
    end: "<|call|>"
    between: "<|call|><|start|>assistant"

  - name: Gemma 4
    marks: ["<|tool_call>call:"]
    field:
      open_pattern: <\|tool_call>call:(?P<name>[^\s{<]+)(?=\{)
      close: "<tool_call|>"
      content: json
      content_args: {string_delims: [['<|"|>', '<|"|>']], unquoted_keys: true}
      transform: *named
    trigger: "<|tool_call>"
    call: ["<|tool_call>call:$name$arguments<tool_call|>"]
    quote: '<|"|>'

  - name: DeepSeek V4
    marks: ["｜DSML｜", " invoke name="]
    field:
      open_pattern: (?:<｜DSML｜\ ?\w*calls>\s*)?<｜DSML｜\ ?invoke\ name="(?P<name>[^"]+)">
      close_pattern: </｜DSML｜\ ?invoke>\s*(?:</｜DSML｜\ ?\w*calls>|(?=<｜DSML｜\ ?invoke))
      content: xml-inline
      content_args:
        tag_pattern: >-
          <｜DSML｜\ ?parameter\ name="(?P<key>[^"]+)"\ string="(?:(?P<is_text>true)|false)">(?P<value>(?:[^<]++|<(?!｜DSML｜))*?)</｜DSML｜\ ?parameter>
      transform: *named
    trigger: "<｜DSML｜ calls>"
    before: ["<｜DSML｜ calls>\n"]
    call: ["<｜DSML｜ invoke name=\"$name\">\n$arguments</｜DSML｜ invoke>\n", "<｜DSML｜ invoke name=\"$name\">\n$arguments\n</｜DSML｜ invoke>\n"]
    after: "</｜DSML｜ calls>"
    text_argument: "<｜DSML｜ parameter name=\"$key\" string=\"true\">$value</｜DSML｜ parameter>\n"
    json_argument: "<｜DSML｜ parameter name=\"$key\" string=\"false\">$value</｜DSML｜ parameter>\n"
    not_in_text: ["｜DSML｜"]

  - name: DeepSeek V3 and R1
    marks: ["<｜tool▁call▁begin｜>", "```json"]
    field:
      open_pattern: (?:<｜tool▁calls▁begin｜>\s*)?<｜tool▁call▁begin｜>function<｜tool▁sep｜>(?P<name>[^\s<]+)\s*```json
      close_pattern: '```\s*<｜tool▁call▁end｜>\s*(?:<｜tool▁calls▁end｜>|(?=<｜tool▁call▁begin｜>))'
      content: json
      transform: *named
    trigger: "<｜tool▁calls▁begin｜>"
    before: ["<｜tool▁calls▁begin｜>"]
    call: ["<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>"]
    between: "\n"
    after: "<｜tool▁calls▁end｜>"

  - name: DeepSeek V3.1
    marks: ["<｜tool▁call▁begin｜>"]
    field:
      open_pattern: (?:<｜tool▁calls▁begin｜>\s*)?<｜tool▁call▁begin｜>(?P<name>[^\s<]+)<｜tool▁sep｜>
      close_pattern: <｜tool▁call▁end｜>\s*(?:<｜tool▁calls▁end｜>|(?=<｜tool▁call▁begin｜>))
      content: json
      transform: *named
    trigger: "<｜tool▁calls▁begin｜>"
    before: ["<｜tool▁calls▁begin｜>"]
    call: ["<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>"]
    after: "<｜tool▁calls▁end｜>"

  - name: Mistral
    marks: ["[TOOL_CALLS]", "[ARGS]"]
    field:
      open_pattern: \[TOOL_CALLS\]\s*(?P<name>[^\s\[]+)(?:\[CALL_ID\](?P<id>\w+))?\[ARGS\]
      content: json
      transform: *named
    text_field: {content_args: {strip: false}}
    trigger: "[TOOL_CALLS]"
    call: ["[TOOL_CALLS]$name[ARGS]$arguments"]

  - name: Mistral 7B and Nemo
    marks: ["[TOOL_CALLS]"]
    field: {open: "[TOOL_CALLS]", content: json}
    trigger: "[TOOL_CALLS]"
    before: ["[TOOL_CALLS][", "[TOOL_CALLS] ["]
    call: ["$call"]
    between: ", "
    after: "]"
    with_id: true

  - name: Qwen3-Coder
    marks: ["<tool_call>", "<function="]
    field:
      open_pattern: <tool_call>\s*<function=(?P<name>[^\s<>]+)>|<function=(?P<name>[^\s<>]+)>(?=\s*(?:<parameter=|</function>))
      close_pattern: </function>\s*</tool_call>
      content: xml-inline
      content_args:
        tag_pattern: >-
          <parameter=(?P<key>[^>\n]+)>\n?(?P<value>(?:[^\n<]++|<|\n(?!<parameter=))*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))
      transform: *named
    trigger: "<tool_call>"
    call: ["<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>"]
    between: "\n"
    text_argument: &parameter "<parameter=$key>\n$value\n</parameter>\n"
    json_argument: *parameter
    not_in_text: ["<parameter=", "</parameter>", "</function>"]

  - &glm
    name: GLM 4.5
    marks: ["<tool_call>", "</arg_key>\n<arg_value>"]
    field:
      open_pattern: <tool_call>\s*(?P<name>[^\s<]+)(?=[\s<])
      close: "</tool_call>"
      content: xml-inline
      content_args:
        tag_pattern: <arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>(?:[^<]++|<(?!arg_key>))*?)</arg_value>
      transform: *named
    trigger: "<tool_call>"
    call: ["<tool_call>$name\n$arguments</tool_call>"]
    between: "\n"
    text_argument: &lines "<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n"
    json_argument: *lines
    not_in_text: ["<arg_key>", "</arg_value>", "</tool_call>"]

  - <<: *glm
    name: GLM 4.7
    marks: ["<tool_call>", "<arg_key>"]
    call: ["<tool_call>$name$arguments</tool_call>"]
    between: ""
    text_argument: &line "<arg_key>$key</arg_key><arg_value>$value</arg_value>"
    json_argument: *line

  - name: Hermes
    marks: ["<tool_call>"]
    field: {open: "<tool_call>", close: "</tool_call>", content: json}
    trigger: "<tool_call>"
    call: ["<tool_call>\n$call\n</tool_call>"]
    between: "\n"

  - name: Llama 3
    marks: ["<|start_header_id|>", '"parameters"']
    field:
      open_pattern: \A[\s;]*(?:<\|python_tag\|>\s*)?(?=\{\s*"(?:name|type|parameters|arguments)")
      content: json
    before: ["", "<|python_tag|>"]
    call: ["$call"]
    between: "; "
    arguments_key: parameters

# For a forced call of a model whose own way is unknown.
bare_call:
  name: JSON
  marks: []
  field: {open_pattern: '(?=\{)', content: json}
  call: ["$call"]
