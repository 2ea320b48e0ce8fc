"""The tokenizer metadata of a head's GGUF file.

A head never tokenises, but llama.cpp sizes its vocabulary by this metadata, and warns of whatever looks wrong in it.
"""

from typing import TYPE_CHECKING

from transformers import PreTrainedTokenizerBase

if TYPE_CHECKING:
    from gguf import GGUFWriter

# llama.cpp looks for the newline in the spelling of the tokenizer's kind. This is SentencePiece's.
SENTENCEPIECE_NEWLINE = "<0x0A>"
# A byte-level tokenizer does not load without merges. The real ones are megabytes that would never be used.
UNUSED_MERGES = ["a b"]


def add_tokens(writer: "GGUFWriter", tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> None:
    from gguf import TokenType

    vocabulary = tokenizer.get_vocab()
    if SENTENCEPIECE_NEWLINE in vocabulary:
        writer.add_tokenizer_model("llama")
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("default")
        writer.add_token_merges(UNUSED_MERGES)

    words = {token: word for word, token in vocabulary.items()}
    control = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
    types = dict.fromkeys(words, TokenType.NORMAL) | dict.fromkeys(control, TokenType.CONTROL)
    writer.add_token_list([words.get(token, f"[PAD{token}]") for token in range(vocab_size)])
    writer.add_token_types([types.get(token, TokenType.UNUSED) for token in range(vocab_size)])
    if tokenizer.eos_token_id is not None:
        writer.add_eos_token_id(tokenizer.eos_token_id)
