"""Changes to a saved model's folder, as fine-tuning tools and people make them."""

import json

RESPONSE_TEMPLATE = {
    "start_anchor": "assistant\n",
    "fields": {"thinking": {"open": "<think>", "close": "</think>"}, "content": {"close": "</s>"}},
}


def update_json(file, **values):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | values))
