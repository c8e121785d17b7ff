"""Builds a tokenizer with transformers, for a class that is not implemented natively."""

import tokenizers
import transformers

from bigquant_spark.errors import ModelError
from bigquant_spark.importers.common.pretrained.repository import Repository
from bigquant_spark.importers.common.pretrained.tokenizer import PretrainedTokenizer
from bigquant_spark.importers.exported.pretrained.files import TOKENIZER_FILENAMES

_SAMPLE_TEXT = 'The  café\'s "Naïve" plan:\n1,234 ways, 東京.'


def load_source_tokenizer(directory: Repository, vocabulary_size: int) -> PretrainedTokenizer:
    """Returns the `tokenizers` pipeline inside transformers' tokenizer, after checking that the two agree."""
    for filename in TOKENIZER_FILENAMES:
        directory.find_file(filename)  # downloads it
    config = directory.read_config("tokenizer_config.json", optional=True)
    config.reject_enabled("auto_map")
    try:
        source = transformers.AutoTokenizer.from_pretrained(
            directory.get_file("config.json").parent, local_files_only=True, trust_remote_code=False
        )
        tokenizer = tokenizers.Tokenizer.from_str(source.backend_tokenizer.to_str())
    except Exception as error:  # each class validates its files in its own way
        raise ModelError(
            f"transformers cannot build a `tokenizers` pipeline for {directory.name}: {error}"
        ) from error
    if 2 * tokenizer.get_vocab_size() < vocabulary_size:  # transformers does not require the class's files
        raise ModelError(
            f"{type(source).__name__} of {directory.name} has {tokenizer.get_vocab_size()} tokens, but the model "
            f"has vocab_size = {vocabulary_size}. Save the model's tokenizer to its directory."
        )
    tokenizer.no_padding()
    tokenizer.no_truncation()
    config.setdefault("truncation_side", source.truncation_side)  # which tokenizer.json may set
    config.require_values(truncation_side="right", split_special_tokens=False)
    expected = source(_SAMPLE_TEXT, _SAMPLE_TEXT)
    if tokenizer.encode(_SAMPLE_TEXT, _SAMPLE_TEXT).ids != expected["input_ids"]:
        raise ModelError(
            f"{type(source).__name__} of {directory.name} has steps in Python, which a model cannot store."
        )
    return PretrainedTokenizer(tokenizer.to_str(), source.model_max_length, "token_type_ids" in expected)
