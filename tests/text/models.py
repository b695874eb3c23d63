"""A tiny BERT-like model, and its answers as torch and the tokenizers library give them."""

import string

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import nn
from torch.nn import functional as F

MAX_TOKENS = 32
TEXTS = ["a small bus", "", "Café, naïve", "小巴士 🚌", "one more text of many words", "a\0b"]


def tiny_tokenizer():
    """One token for each letter."""
    letters = [*string.ascii_lowercase, *(f"##{c}" for c in string.ascii_lowercase)]
    vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *letters])}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    # Published files often have such settings, left over from training.
    tokenizer.enable_padding(length=16)
    tokenizer.enable_truncation(16)
    return tokenizer


class Tiny(nn.Module):
    """Returns the tokens' vectors and a summary or, given `classes`, the scores."""

    def __init__(self, classes=0):
        super().__init__()
        self.classes = classes
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.words, self.types = nn.Embedding(56, 16), nn.Embedding(2, 16)
            self.positions = nn.Embedding(MAX_TOKENS, 16)
            self.mix, self.head = nn.Linear(16, 16), nn.Linear(16, classes or 16)

    def forward(self, input_ids, attention_mask, token_type_ids):
        x = self.words(input_ids) + self.types(token_type_ids)
        x = (x + self.positions(torch.arange(input_ids.size(1))))[:, None]
        mask = attention_mask[:, None, None].bool()
        x = (x / 4 + F.scaled_dot_product_attention(self.mix(x), x, x, mask))[:, 0]
        return self.head(x[:, 0]) if self.classes else (x, self.head(x[:, 0]))


def token_ids(text, pair=None):
    tokenizer = tiny_tokenizer()
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    encoding = tokenizer.encode(text, pair)
    return [torch.tensor([x]) for x in (encoding.ids, encoding.attention_mask, encoding.type_ids)]


@torch.no_grad()
def states(text):
    return Tiny()(*token_ids(text))[0][0]


def embeddings(texts):
    return F.normalize(torch.stack([states(text).mean(0) for text in texts]))


@torch.no_grad()
def scores(query, documents):
    return torch.cat([Tiny(1)(*token_ids(query, document)) for document in documents])
