"""vLLM without kvtier, as the reference: `python -m tests.with_vllm.alone JOB_FILE`. The answer replaces the job."""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    job = json.loads(Path(sys.argv[1]).read_text())
    llm = LLM(**job["options"])
    params = SamplingParams(max_tokens=job["max_tokens"], temperature=0, ignore_eos=True)
    turns, prompt = [], []
    for added in job["turns"]:
        prompt = prompt + added
        answer = list(llm.generate({"prompt_token_ids": prompt}, params)[0].outputs[0].token_ids)
        turns.append([prompt, answer])
        prompt = prompt + answer
    Path(sys.argv[1]).write_text(json.dumps(turns))
