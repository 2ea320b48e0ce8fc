"""The layout of the speculators project, which vLLM serves too."""

from pathlib import Path

from draftsmith.export.engines.base import write_checkpoint
from draftsmith.export.engines.vllm import Vllm
from draftsmith.export.job import Job
from draftsmith.heads.adapters.base import Checkpoint


class Speculators(Vllm):
    name = "speculators"

    def write(self, job: Job, dtype: str, folder: Path) -> None:
        adapter = job.adapter
        layout = adapter.speculators(job.read_matrices)
        config = {
            "architectures": [layout.architecture],
            "speculators_model_type": adapter.method,
            "draft_vocab_size": len(job.head.vocabulary),
            "transformer_layer_config": layout.layer_config,
            "speculators_config": {
                "algorithm": adapter.method,
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": adapter.draft_tokens}],
                "verifier": {"name_or_path": job.target.served, "architectures": [job.target.info.architecture]},
            },
            **layout.config,
        }
        # Without an embedding in the file, speculators silently uses one that is not the target's.
        tensors = layout.tensors | {"embed_tokens.weight": job.target.info.raw_embedding}
        write_checkpoint(Checkpoint(config, tensors), dtype, folder)
