"""Run llama.cpp's converter on a tiny model: `convert.py LLAMA_CPP <the converter's arguments>`.

The converter knows tokenizers by a hash, and not the tests' own. So the list of tokens is written here. The tensors
and all other metadata are the converter's work.
"""

import json
import runpy
import sys
from pathlib import Path

checkout = Path(sys.argv.pop(1))
sys.path[:0] = [str(checkout), str(checkout / "gguf-py")]

from conversion.llama import LlamaModel  # noqa: E402

NORMAL, CONTROL = 1, 3


def write_byte_tokens(model):
    folder = model.target_model_dir or model.dir_model
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    letters = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = [token["content"] for token in tokenizer["added_tokens"]]
    writer = model.gguf_writer
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("default")
    writer.add_token_list(letters + special)
    writer.add_token_types([NORMAL] * len(letters) + [CONTROL] * len(special))
    writer.add_token_merges(["~ ~"])  # llama.cpp refuses an empty list, and no prompt has this pair
    writer.add_bos_token_id(len(letters))
    writer.add_eos_token_id(len(letters) + 1)


LlamaModel.set_vocab = write_byte_tokens
runpy.run_path(str(checkout / "convert_hf_to_gguf.py"), run_name="__main__")
