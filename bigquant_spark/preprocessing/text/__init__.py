"""Tokenization. Only `encoder` and `prefix_tokenizer` import the tokenizers library."""
