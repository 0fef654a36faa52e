"""The taggers. Each maps a batch of sentences to logits, [words, tags], and is rebuilt from its `description`."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from asrkit.core import AsrkitError

Sentences = Sequence[Sequence[str]]
_PADDING = 0
_UNKNOWN = 1
_LETTERS = 16
"""Of a word with more letters, only the first and the last ones are used."""


def _repeated(items: Iterable[str]) -> list[str]:
    """Return the items that occur more than once. The rest map to the unknown id, so that its embedding is trained."""
    return sorted(item for item, count in Counter(items).items() if count > 1)


def _padded(rows: Iterable[Sequence[int]], device: torch.device) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)


class LstmTagger(nn.Module):
    """A bidirectional LSTM over each word's embedding and a convolution of its letters."""

    def __init__(self, description: Mapping[str, Any], tags: int) -> None:
        super().__init__()
        self.description = description
        width = description["width"]
        # Ids 0 and 1 are padding and unknown.
        self.words = {word: index for index, word in enumerate(description["words"], 2)}
        self.letters = {letter: index for index, letter in enumerate(description["letters"], 2)}
        self.embed_words = nn.Embedding(len(self.words) + 2, width // 2)
        nn.init.normal_(self.embed_words.weight, std=0.3)
        self.embed_letters = nn.Embedding(len(self.letters) + 2, 24, _PADDING)
        self.spell = nn.Conv1d(24, width // 2, 4, padding=2)
        self.lstm = nn.LSTM(
            width // 2 * 2, width, description["layers"], batch_first=True, bidirectional=True
        )
        self.dropout = nn.Dropout(0.2)
        self.output = nn.Linear(2 * width, tags)

    @staticmethod
    def describe(sentences: Sentences, width: int, layers: int) -> dict[str, Any]:
        words = [word for sentence in sentences for word in sentence]
        return {
            "width": width,
            "layers": layers,
            "words": _repeated(map(str.lower, words)),
            "letters": _repeated("".join(words)),
        }

    def _spelling(self, word: str) -> list[int]:
        short = word if len(word) <= _LETTERS else word[: _LETTERS // 2] + word[-_LETTERS // 2 :]
        return [self.letters.get(letter, _UNKNOWN) for letter in short] + [_PADDING] * (_LETTERS - len(short))

    def forward(self, sentences: Sentences) -> Tensor:
        device = self.output.weight.device
        lengths = [len(sentence) for sentence in sentences]
        words = [word for sentence in sentences for word in sentence]
        word_ids = torch.tensor([self.words.get(word.lower(), _UNKNOWN) for word in words], device=device)
        letter_ids = torch.tensor([self._spelling(word) for word in words], device=device)  # [words, letters]
        as_wholes = self.embed_words(word_ids)
        by_letters = self.spell(self.embed_letters(letter_ids).mT).amax(2)
        inputs = self.dropout(torch.cat([as_wholes, by_letters], 1))  # [words, width]

        padded = pad_sequence(list(inputs.split(lengths)), batch_first=True)
        packed = pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)
        with torch.autocast(device.type, enabled=False):
            packed_states, _ = self.lstm(packed.float())
        states, _ = pad_packed_sequence(packed_states, batch_first=True)
        of_words = torch.cat([row[:length] for row, length in zip(states, lengths)])
        return self.output(self.dropout(of_words))


class BertTagger(nn.Module):
    """BERT, with each word tagged at its first piece. A sentence too long for it is read in parts."""

    def __init__(self, description: Mapping[str, Any], tags: int) -> None:
        super().__init__()
        transformers, tokenizers = _libraries()
        self.description = description
        self.tokenizer = tokenizers.Tokenizer.from_str(description["tokenizer"])
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        config = transformers.BertConfig(**json.loads(description["config"]))
        self.bert = transformers.BertModel(config, add_pooling_layer=False)
        self.dropout = nn.Dropout(0.1)
        self.output = nn.Linear(config.hidden_size, tags)

    @staticmethod
    def describe(sentences: Sentences, width: int, layers: int) -> dict[str, Any]:
        """Return a new BERT's description. Its pieces are the repeated words, common endings and the letters."""
        transformers, tokenizers = _libraries()
        words = [word for sentence in sentences for word in sentence]
        letters = sorted(set("".join(words)))
        endings = Counter(
            word[-size:] for word in sorted(set(words)) for size in (2, 3, 4) if len(word) > size + 1
        )
        inner = [f"##{piece}" for piece in (*letters, *(ending for ending, _ in endings.most_common(500)))]
        pieces = list(
            dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *letters, *inner, *_repeated(words)])
        )
        model = tokenizers.models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]")
        config = transformers.BertConfig(
            vocab_size=len(pieces),
            hidden_size=width,
            num_hidden_layers=layers,
            num_attention_heads=4,
            intermediate_size=4 * width,
        )
        return {"tokenizer": tokenizers.Tokenizer(model).to_str(), "config": config.to_json_string()}

    @classmethod
    def pretrained(cls, name: str, layers: int | None, tags: int) -> BertTagger:
        """Return a Hugging Face BERT, or its first `layers` layers."""
        transformers, _ = _libraries()
        try:
            config = transformers.AutoConfig.from_pretrained(name)
            if config.model_type != "bert":
                raise AsrkitError(f"{name} is a {config.model_type} model. Give --pretrained a BERT.")
            config.num_hidden_layers = min(layers or config.num_hidden_layers, config.num_hidden_layers)
            source = transformers.BertModel.from_pretrained(
                name, config=config, add_pooling_layer=False, use_safetensors=True
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer
        except (OSError, ValueError) as error:
            raise AsrkitError(
                f"cannot load {name}: {str(error).splitlines()[0]} Correct --pretrained."
            ) from None
        tagger = cls({"tokenizer": tokenizer.to_str(), "config": config.to_json_string()}, tags)
        tagger.bert.load_state_dict(source.state_dict())
        return tagger

    def forward(self, sentences: Sentences) -> Tensor:
        start, end, unknown = map(self.tokenizer.token_to_id, ("[CLS]", "[SEP]", "[UNK]"))
        room = self.bert.config.max_position_embeddings - 2
        rows = []
        firsts = []  # each word's first piece, as a row and a column
        for sentence in sentences:
            rows.append([start])
            for word in sentence:
                pieces = self.tokenizer.encode(word, add_special_tokens=False).ids[:room] or [unknown]
                if len(rows[-1]) - 1 + len(pieces) > room:
                    rows.append([start])
                firsts.append((len(rows) - 1, len(rows[-1])))
                rows[-1] += pieces
        device = self.output.weight.device
        mask = _padded(([1] * (len(row) + 1) for row in rows), device)
        piece_ids = _padded(([*row, end] for row in rows), device)
        states = self.bert(piece_ids, attention_mask=mask).last_hidden_state
        row, column = torch.tensor(firsts, device=device).T
        return self.output(self.dropout(states[row, column]))


def _libraries() -> tuple[Any, Any]:
    try:
        import tokenizers
        import transformers
    except ImportError:
        raise AsrkitError(
            "BERT needs transformers. In asrkit's folder, run: pip install '.[huggingface]'"
        ) from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers, tokenizers


TAGGERS: dict[str, type[LstmTagger] | type[BertTagger]] = {"lstm": LstmTagger, "bert": BertTagger}
