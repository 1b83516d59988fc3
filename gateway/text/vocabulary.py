"""A model's tokenizer: text to token ids, and each id back to its bytes."""

import hashlib
import itertools
import json
import re
import secrets
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer, models

from tenure.engine.models.files import ModelError, ModelFiles


class Vocabulary:
    def __init__(self, files: ModelFiles) -> None:
        source = _definition(files)
        self.definition = json.dumps(source)
        self.digest = hashlib.sha256(self.definition.encode()).hexdigest()[:32]
        try:
            self._tokenizer = Tokenizer.from_str(self.definition)
        except Exception as error:  # the library raises nothing more specific
            raise ModelError(f"Cannot load the tokenizer of {files.name}: {error}") from error

        added = self._tokenizer.get_added_tokens_decoder()
        self.added_tokens = {token.content: number for number, token in added.items()}
        self.control_tokens = {token.content: number for number, token in added.items() if token.special}
        self._control_ids = frozenset(self.control_tokens.values())

        spell = _speller(json.dumps(source.get("decoder")), files.name)
        pieces = self._tokenizer.get_vocab()
        self._bytes = [b""] * (max(pieces.values()) + 1)
        for piece, number in pieces.items():
            self._bytes[number] = piece.encode() if number in added else spell(piece)
        self.longest = max(map(len, self._bytes))
        # The token for a character that the tokenizer cannot spell. Byte-level and byte-fallback ones need none.
        model = source["model"]
        is_wordpiece = isinstance(self._tokenizer.model, models.WordPiece)
        self.unknown: int | None = pieces.get(model["unk_token"]) if is_wordpiece else model.get("unk_id")
        self.prompts = _prompts(files)
        self.truncation_side = files.read_json("tokenizer_config.json", required=False).get("truncation_side", "right")

    def __len__(self) -> int:
        return len(self._bytes)

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        """Encodes any control token in `text` as that token. It uses the batch call because that releases the GIL."""
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special)[0].ids)

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        """Like `encode`, and adds no special tokens."""
        return [each.ids for each in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def with_special(self, tokens: Sequence[int]) -> list[int]:
        """Surrounds `tokens` with those that the tokenizer adds to any text, such as BOS."""
        (before, after), _ = self.special_tokens_around(texts=1)
        return [*before, *tokens, *after]

    def special_tokens_around(self, *, texts: int) -> tuple[list[tuple[int, ...]], list[list[int]]]:
        """The tokens that the tokenizer adds before, between and after one text or two, and their types."""
        sample = self._tokenizer.encode("a", "a" if texts == 2 else None)
        places = [[place for place, own in enumerate(sample.sequence_ids) if own == text] for text in range(texts)]
        edges = [0, *itertools.chain.from_iterable((own[0], own[-1] + 1) for own in places), len(sample.ids)]
        gaps = list(map(slice, edges[::2], edges[1::2]))
        return [tuple(sample.ids[gap]) for gap in gaps], [sample.type_ids[gap] for gap in gaps]

    def decode(self, tokens: Sequence[int]) -> str:
        """It uses the batch call because that releases the GIL."""
        return str(self._tokenizer.decode_batch([tokens], skip_special_tokens=False)[0])

    def piece(self, token: int) -> str:
        """The token as the tokenizer's file writes it, such as `Ġthe`."""
        return str(self._tokenizer.id_to_token(token))

    def literal_encoder(self, tags: Collection[str]) -> Callable[[Sequence[str]], list[int]]:
        """Returns an encoder for texts and `tags` in turn, which treats a tag inside a text as ordinary characters.

        A tokenizer treats the start of its input, and the spaces beside a tag, in ways of its own. So the pieces are
        encoded together, by a tokenizer that knows each tag only by a secret alias.
        """
        source, secret = json.loads(self.definition), secrets.token_hex(16)
        listed = [token for token in source["added_tokens"] if token["content"] in tags]
        aliases = {token["content"]: f"\ue000{secret}{token['id']}\ue000" for token in listed}
        stand_ins = []
        for token in listed:
            token["special"] = True
            alias = aliases[token["content"]]
            stand_ins.append(AddedToken(alias, lstrip=token["lstrip"], rstrip=token["rstrip"], normalized=False))
        tokenizer = Tokenizer.from_str(json.dumps(source))
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens(stand_ins)
        swaps = {tokenizer.token_to_id(alias): [self.added_tokens[tag]] for tag, alias in aliases.items()}
        # Merges can also build a tag out of its characters. It is then given as those characters.
        for tag in aliases:
            if (token := self.added_tokens[tag]) != self.unknown:
                swaps[token] = [part.id for each in tag for part in tokenizer.model.tokenize(each)]

        def encode(pieces: Sequence[str]) -> list[int]:
            text = "".join(aliases[piece] if index % 2 else piece for index, piece in enumerate(pieces))
            tokens = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
            return [swapped for token in tokens for swapped in swaps.get(token, (token,))]

        return encode

    def spelling(self, token: int) -> bytes:
        return self._bytes[token]

    def first_spelling(self, token: int) -> bytes:
        """The token's bytes at the start of a text, where SentencePiece drops the space that marks a word's start."""
        spelling, decoded = self._bytes[token], self._tokenizer.decode([token], skip_special_tokens=False)
        return b" " * (len(decoded) - len(decoded.lstrip(" "))) + spelling.lstrip(b" ")

    def is_hidden(self, token: int, tag_tokens: Collection[int]) -> bool:
        """Whether it is left out of the output's text, as every control token is but those that divide the parts."""
        return token in self._control_ids and token not in tag_tokens

    def is_control(self, token: int) -> bool:
        return token in self._control_ids


def _definition(files: ModelFiles) -> dict[str, Any]:
    """tokenizer.json, with the changes that transformers makes to it because of the checkpoint's other files."""
    source = files.read_json("tokenizer.json")
    source |= {"truncation": None, "padding": None, "added_tokens": files.added_tokens()}
    config = files.read_json("tokenizer_config.json", required=False)
    # For the other families, it takes tokenizer.json as it is, or builds the same steps as their published files have.
    is_llama = files.read_json("config.json", required=False).get("model_type", "llama") == "llama"
    kind = str(config.get("tokenizer_class")).removesuffix("Fast") if is_llama else None
    if kind == "GPT2Tokenizer":
        splitter = {"type": "ByteLevel", "add_prefix_space": bool(config.get("add_prefix_space")), "trim_offsets": True}
        source |= {"normalizer": None, "pre_tokenizer": splitter}
    if kind == "LlamaTokenizer" and '"ByteFallback"' in json.dumps(source.get("decoder")):
        # The config decides whether a space is put before the whole text, after each control token too, or nowhere.
        scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
        source["normalizer"] = None
        source["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        steps = [step for step in source["decoder"].get("decoders", []) if step["type"] != "Strip"]
        strip = {"type": "Strip", "content": " ", "start": int(scheme != "never"), "stop": 0}
        source["decoder"] = {"type": "Sequence", "decoders": [*steps, strip]}
    normalizer = source.get("normalizer") or {}
    if normalizer.get("type") == "BertNormalizer" and "do_lower_case" in config:
        normalizer["lowercase"] = bool(config["do_lower_case"])
        normalizer["strip_accents"] = config.get("strip_accents")
        normalizer["handle_chinese_chars"] = config.get("tokenize_chinese_chars", True)
    if files.read_json("sentence_bert_config.json", required=False).get("do_lower_case"):
        source["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *filter(None, [normalizer])]}
    return source


def _prompts(files: ModelFiles) -> dict[str | None, str]:
    """The texts that sentence-transformers can put before an input, by name. The default one is also under None."""
    config = files.read_json("config_sentence_transformers.json", required=False)
    prompts: dict[str | None, str] = {name: text or "" for name, text in (config.get("prompts") or {}).items()}
    if (default := config.get("default_prompt_name")) is None:
        return prompts
    if default not in prompts:
        raise ModelError(f"In config_sentence_transformers.json of {files.name}, the default prompt is not listed.")
    return prompts | {None: prompts[default]}


def _speller(decoder: str, model: str) -> Callable[[str], bytes]:
    if '"ByteLevel"' in decoder:
        # GPT-2's alphabet: printable bytes stand for themselves, and the rest are numbered from 256.
        printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
        others = dict(enumerate((byte for byte in range(256) if byte not in printable), 256))
        return lambda piece: piece.translate(others).encode("latin-1", errors="replace")
    if '"ByteFallback"' in decoder or '"Metaspace"' in decoder:
        single_byte = re.compile(r"<0x([0-9A-F]{2})>")
        return lambda piece: (
            bytes.fromhex(m[1]) if (m := single_byte.fullmatch(piece)) else piece.replace("▁", " ").encode()
        )
    if '"WordPiece"' in decoder:
        return lambda piece: (piece[2:] if piece.startswith("##") else f" {piece}").encode()
    raise ModelError(f"The tokenizer of {model} is not byte-level, SentencePiece or WordPiece, so it is not supported.")
