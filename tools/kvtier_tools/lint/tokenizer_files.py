"""The folder with a model's tokenizer. Weights are never fetched, and what is cached needs no network."""

import contextlib
import logging
import queue
import threading
from pathlib import Path

from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache
from huggingface_hub.utils.tqdm import disable_progress_bars

from kvtier.core.errors import SetupError, one_line, quoted

_TOKENIZER = "tokenizer.json"
_OPTIONAL = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


def find_tokenizer(model: str, wait_s: float) -> Path:
    folder = Path(model).expanduser() if model.startswith("~/") else Path(model)
    with contextlib.suppress(OSError):
        if folder.is_dir():
            if not (folder / _TOKENIZER).is_file():
                raise SetupError(f"the model folder {quoted(model)} has no {_TOKENIZER}")
            return folder
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise SetupError(f"--model {quoted(model)} is not a folder")
    outcome: queue.SimpleQueue[Path | str] = queue.SimpleQueue()
    # The hub client retries for a long time, and nothing can stop it; a daemon thread can be left behind.
    threading.Thread(target=lambda: outcome.put(_fetch(model)), daemon=True).start()
    try:
        found = outcome.get(timeout=wait_s)
    except queue.Empty:
        found = f"no answer within {wait_s:.0f} s"
    if isinstance(found, str):
        raise SetupError(f"the model hub did not supply the tokenizer of {quoted(model)} ({found})")
    return found


def _fetch(name: str) -> Path | str:
    """The folder, or why there is none. The tokenizer comes last, so that its presence vouches for the rest."""
    disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        if isinstance(cached := try_to_load_from_cache(name, _TOKENIZER), str) and (
            Path(cached).with_name(_OPTIONAL[0]).is_file()
        ):
            return Path(cached).parent
        # Listing first fails at once without a network, and mirrors refuse a missing file in ways of their own.
        files = {file.rfilename for file in model_info(name).siblings or ()}
        if _TOKENIZER not in files:
            return f"it has no {_TOKENIZER}"
        for file in files.intersection(_OPTIONAL):
            hf_hub_download(name, file)
        return Path(hf_hub_download(name, _TOKENIZER)).parent
    except Exception as error:  # the hub client lets the errors of its HTTP library through
        return one_line(str(error).strip().partition("\n")[0].partition(". ")[0])[:200]
