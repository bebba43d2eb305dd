"""vLLM without kvtier, as the reference: `python -m tests.with_vllm.alone JOB_FILE`. The answer replaces the job."""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    job = json.loads(Path(sys.argv[1]).read_text())
    llm = LLM(**job["options"])
    params = SamplingParams(max_tokens=job["max_tokens"], temperature=0, ignore_eos=True, logprobs=2)
    turns, prompt = [], []
    for added in job["turns"]:
        prompt = prompt + added
        output = llm.generate({"prompt_token_ids": prompt}, params)[0].outputs[0]
        best = [sorted((one.logprob for one in top.values()), reverse=True) for top in output.logprobs]
        turns.append([prompt, list(output.token_ids), [logprobs[0] - logprobs[1] for logprobs in best]])
        prompt = prompt + list(output.token_ids)
    Path(sys.argv[1]).write_text(json.dumps(turns))
