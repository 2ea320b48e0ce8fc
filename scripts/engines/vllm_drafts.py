"""Run by check_export.py in vLLM's environment. It replaces the job in its file with vLLM's traces."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

path = Path(sys.argv[1])
job = json.loads(path.read_text())
speculation = {"method": job["method"], "model": job["export"], "num_speculative_tokens": job["count"]}
small = {"max_model_len": 2048, "max_num_seqs": 1, "kv_cache_memory_bytes": 2**30, "enforce_eager": True}
plain = {"async_scheduling": False, "enable_prefix_caching": False, "distributed_executor_backend": "uni"}
engine = LLM(job["model"], dtype="float32", speculative_config=speculation, **small, **plain).llm_engine
scheduler, traces = engine.engine_core.engine_core.scheduler, []
for number, prompt in enumerate(job["prompts"]):
    engine.add_request(
        str(number), {"prompt_token_ids": prompt}, SamplingParams(temperature=0, max_tokens=job["new_tokens"])
    )
    (request,), drafts = scheduler.requests.values(), []
    while engine.has_unfinished_requests():
        if request.spec_token_ids:
            drafts.append((request.num_tokens, list(request.spec_token_ids)))
        engine.step()
    traces.append({"tokens": list(request.all_token_ids), "drafts": drafts})
path.write_text(json.dumps(traces))
