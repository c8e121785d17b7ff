"""A small tokenizer of each algorithm, and texts that exercise their edge cases."""

import string

from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

WORDS = ["the", "cat", "sat", "on", "mat", "query", "passage", "hello", "world", "aa", "aaa", "ab", "ing"]
CHARACTERS = [*string.ascii_letters, *string.digits, *string.punctuation, *"éжд中文"]
BERT_SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
ROBERTA_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]

TEXTS = [
    "The cat sat on the mat.",
    "",
    " ",
    "hello  World\t\n",
    "Café naïve İstanbul ΟΔΟΣ ﬁne",
    "中文没有空格。ждать مرحبا नमस्ते ภาษาไทย",
    "🙂👩‍👩‍👧 ok",
    "a [MASK] and <mask> and <pad> and [SEP] </s>",
    "nul\0led \u200b\u00a0\ufffd",
    "sitting cats " * 300,
]


def list_word_pieces(specials=BERT_SPECIALS):
    pieces = [*WORDS, *CHARACTERS]
    return [*specials, *pieces, *(f"##{piece}" for piece in pieces)]


def build_word_piece_tokenizer():
    vocabulary = {piece: index for index, piece in enumerate(list_word_pieces())}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(BERT_SPECIALS)
    return tokenizer


def build_bpe_tokenizer():
    words = [*WORDS, *(f"Ġ{word}" for word in WORDS), "ĠĠ", "ĠĠĠ"]
    merges = list(
        dict.fromkeys((word[:index], word[index]) for word in words for index in range(1, len(word)))
    )
    pieces = [*ROBERTA_SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return _add_roberta_special_tokens(tokenizer)


def build_unigram_tokenizer():
    pieces = [*ROBERTA_SPECIALS, "▁", *CHARACTERS, *WORDS, *(f"▁{word}" for word in WORDS)]
    tokenizer = Tokenizer(
        models.Unigram([(piece, -3.0 - index % 7 / 8) for index, piece in enumerate(pieces)], 3)
    )
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return _add_roberta_special_tokens(tokenizer)


def _add_roberta_special_tokens(tokenizer):
    tokenizer.add_special_tokens([*ROBERTA_SPECIALS, AddedToken("<mask>", lstrip=True, normalized=False)])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    return tokenizer


def make_long_texts(size):
    """Texts of about `size` characters whose first tokens are hard to find without reading to the end."""
    fillers = {
        "prose": "the cat sat, on the mat. ",
        "spaces": " ",
        "blank lines": " \r\n\t",
        "one letter": "a",
        "one word": "catsitting",
        "accents": "e\u0301",
        "controls": "\0\u200b\x7f",
        "commas": "cat,",
        "lines": "the\tcat\n",
        "Chinese": "中文没有空格。",
        "Thai": "ภาษาไทยที่นี่",
        "emoji": "🙂",
        "long words": "ab" * 400 + " ",
    }
    texts = {name: f"hello {filler * (size // len(filler))}ing world" for name, filler in fillers.items()}
    return texts | {
        "only spaces": " " * size,
        "spaces before a mask": "hello" + " " * size + "<mask> world",
        "a space among controls": "cat" + "\0" * (size // 2) + "\n" + "\0" * (size // 2) + "sat",
        "a word joined over controls": "c" + "\0" * size + "at",
        "a mask among letters": "a" * (size // 2) + "[MASK]<mask>" + "a" * (size // 2),
    }
