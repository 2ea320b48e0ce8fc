"""A DFlash head as an `assistant_model` of transformers."""

from pathlib import Path

from draftsmith.export.common import Job, decoder_config, plain_tensors, write_checkpoint

RENAMED = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}


def write(job: Job, folder: Path) -> None:
    head = job.head
    config = decoder_config(head, "muse_glimmer_assistant") | {"architectures": ["MuseGlimmerAssistantModel"]}
    config |= {"block_size": head.block_size, "mask_token_id": head.mask_token_id}
    config |= {"target_layer_ids": [tap - 1 for tap in head.taps]} | dict.fromkeys(
        ["bos_token_id", "eos_token_id", "pad_token_id"]
    )
    write_checkpoint(job, folder, config, {RENAMED.get(name, name): t for name, t in plain_tensors(head).items()})


def serve_command(job: Job) -> str:
    return (
        f"head = transformers.AutoModel.from_pretrained({str(job.folder)!r}).to(model.device, model.dtype)\n"
        'model.generate(**inputs, assistant_model=head, speculation_type="dflash")'
    )
