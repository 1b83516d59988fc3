"""A model's files, from a folder or the Hugging Face hub. No code from a repository is ever run."""

import itertools
import json
import logging
import os
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from tenure.engine.models import diagnosis

log = logging.getLogger(__name__)

_WHOLE, _INDEX, _ADAPTER = "model.safetensors", "model.safetensors.index.json", "adapter_config.json"
_SHARD = re.compile(r"model-\d{5}-of-(\d{5})\.safetensors")
_MOST_LISTED = 20_000  # a mistyped folder may hold a whole disk
SCHEME_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_CONFIGS = [
    *SCHEME_FILES,
    "config.json",
    "tokenizer_config.json",
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "[0-9]*_*/config.json",  # of the modules that sentence-transformers saves, as in 1_Pooling
]
_FILES = [
    _ADAPTER,
    *_CONFIGS,
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "chat_template.*",
    "processor_config.json",
    "additional_chat_templates/*.jinja",
    "model.*.index.json",
]

_ADVICE = {"config.json": diagnosis.of_missing_config, "tokenizer.json": diagnosis.of_missing_tokenizer}
_TOKENIZER_CONFIGS = "tokenizer_config.json", "special_tokens_map.json"
_END_NAMES = "eos_token", "eot_token"
_PLAIN_TOKEN: dict[str, Any] = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)


class ModelError(Exception):
    """The model cannot be served, for a reason that the operator can act on."""


class TensorHeader(NamedTuple):
    dtype: str  # as safetensors names it, such as BF16
    shape: list[int]


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    commit: str | None = None  # of a model from the hub

    @classmethod
    def locate(cls, name: str, revision: str | None = None, *, only_config: bool = False) -> "ModelFiles":
        """The weights are fetched only when asked for, so that a model can be refused before a long download."""
        if not (folder := Path(name).expanduser()).is_dir():
            if folder.is_file() or folder.suffix.lower() == ".gguf":
                raise ModelError(diagnosis.of_a_file(name))
            folder = _download(name, _CONFIGS if only_config else _FILES, revision)
            return cls(name, folder, commit=folder.name)
        if revision:
            raise ModelError(f"--revision is {revision}, but {name} is a folder. Only a hub model has revisions.")
        files = cls(name, folder)
        if not any(folder.glob("model*.safetensors")):  # Axolotl saves the base model's config.json beside an adapter
            files._refuse_adapter()
        elif files._has([_ADAPTER]):
            log.warning("%s has an adapter beside its weights, which is ignored. Make sure that it was merged.", name)
        return files

    def file(self, name: str) -> Path:
        _refuse_stand_in(path := self.folder / name)
        if not path.is_file():
            advice = f" {_ADVICE[name](self._listing())}" if name in _ADVICE else ""
            raise ModelError(f"The model {self.name} has no {name} (looked in {self.folder}).{advice}")
        return path

    def read_json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        if not required and not os.path.lexists(self.folder / name):
            return {}
        if not isinstance(content := self._parsed(name), dict):
            raise ModelError(f"{self.folder / name} should hold a JSON object.")
        return content

    def read_json_list(self, name: str) -> list[Any]:
        """It is empty if there is no such file."""
        if not isinstance(content := self._parsed(name) if os.path.lexists(self.folder / name) else [], list):
            raise ModelError(f"{self.folder / name} should hold a JSON list.")
        return content

    def _parsed(self, name: str) -> object:
        try:
            return json.loads(self.file(name).read_bytes())
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read {self.folder / name}: {error}") from error

    def end_tokens(self) -> frozenset[int]:
        """Every token that any file names as an end. Often only one of the files names the end of a chat turn."""
        ends: set[int] = set()
        sources = {name: self.read_json(name, required=False) for name in ("config.json", "generation_config.json")}
        if isinstance(inner := sources["config.json"].get("text_config"), dict):
            sources["config.json's text_config"] = inner
        for name, settings in sources.items():
            value: Any = settings.get("eos_token_id")
            for token in value if isinstance(value, list) else [value]:
                if re.fullmatch(r"[0-9]+(\.0)?", str(token)):
                    ends.add(int(float(token)))
                elif token is not None:
                    log.warning("In %s of %s, eos_token_id has %r, which is no token's id.", name, self.name, token)
        configs = [self.read_json(name, required=False) for name in _TOKENIZER_CONFIGS]
        if named := {text for config in configs for name, text in _named_tokens(config).items() if name in _END_NAMES}:
            numbers = {token["content"]: token["id"] for token in self.added_tokens()}
            ends.update(numbers[text] for text in named if text in numbers)
        return frozenset(ends)

    def special_tokens(self) -> dict[str, str]:
        """The tokens that have names, such as `eos_token`, from the files in which transformers looks for them."""
        config, older = (self.read_json(name, required=False) for name in _TOKENIZER_CONFIGS)
        return _named_tokens(config if "added_tokens_decoder" in config else config | older)

    def added_tokens(self) -> list[dict[str, Any]]:
        """Those of tokenizer.json, in its form, with the additions and corrections that the other files make."""
        definition = self.read_json("tokenizer.json", required=False)
        listed = self.read_json("tokenizer_config.json", required=False).get("added_tokens_decoder", {})
        tokens = {token["content"]: token for token in definition.get("added_tokens", [])}
        for number, token in listed.items():
            known = tokens.get(token["content"], _PLAIN_TOKEN | {"id": int(number)})
            tokens[token["content"]] = known | token | {"special": known["special"] or token.get("special", False)}
        pieces = definition.get("model", {}).get("vocab", {})
        for text in self.special_tokens().values():
            if text not in tokens and text in pieces:
                tokens[text] = _PLAIN_TOKEN | {"id": pieces[text], "content": text, "special": True}
        return sorted(tokens.values(), key=lambda token: token["id"])

    def weight_files(self) -> list[Path]:
        """Saving a whole file over shards leaves their index behind, so an index counts only if its shards exist."""
        shards = self._shards()
        if shards and _WHOLE not in shards and self._has([*shards, _WHOLE]):
            log.warning("%s has both shards and %s. The shards are served, so delete the older.", self.name, _WHOLE)
        for names in filter(None, (shards, [_WHOLE], self._autogptq_file())):
            if self.commit and not self._has(names) and not self._has([_WHOLE]):
                _download(self.name, names, self.commit)
            if self._has(names):
                return [self.file(name) for name in names]
        self._refuse_adapter()
        lacks = f"The model {self.name} has no"
        if any(self._has([name]) for name in shards):
            missing = next(name for name in shards if not self._has([name]))
            raise ModelError(
                f"{lacks} {missing}, which is one of its {len(shards)} shards (looked in {self.folder}). "
                "If saving, copying or downloading it was cut off, do that again."
            )
        _refuse_stand_in(self.folder / (first := (shards or [_WHOLE])[0]))
        advice = diagnosis.of_missing_weights(self._listing())
        raise ModelError(f"{lacks} safetensors weights: there is no {first} in {self.folder}. {advice}")

    def module_weights(self, folder: str) -> Path:
        """Of a module that sentence-transformers saved in a folder of its own."""
        name = Path(folder, _WHOLE).as_posix()
        if self.commit and not self._has([name]):
            _download(self.name, [name], self.commit)
        if not self._has([name]):
            raise ModelError(
                f"The model {self.name} has no {name}. Tenure reads only safetensors, since a pickle can run code. "
                "If you trust the model, load it with sentence-transformers, and call save_pretrained(FOLDER)."
            )
        return self.file(name)

    def tensor_headers(self) -> dict[str, TensorHeader]:
        """It downloads no weights, and gives nothing if they cannot be read. Loading then says what is wrong."""
        try:
            files = [safe_open(path, "numpy") for path in replace(self, commit=None).weight_files()]
        except (ModelError, OSError, SafetensorError):
            return _hub_tensor_headers(self.name, self.commit) if self.commit else {}
        tensors = {name: file.get_slice(name) for file in files for name in file.offset_keys()}
        return {name: TensorHeader(one.get_dtype(), one.get_shape()) for name, one in tensors.items()}

    def _shards(self) -> list[str]:
        """From the index, or without one from the shards' own names, which say how many there are."""
        if listed := self.read_json(_INDEX, required=False).get("weight_map"):
            if not isinstance(listed, dict) or not all(isinstance(name, str) for name in listed.values()):
                raise ModelError(f"In {self.folder / _INDEX}, weight_map should give a file's name for each tensor.")
            return sorted(set(listed.values()))
        counts = {shard[1] for path in self.folder.iterdir() if (shard := _SHARD.fullmatch(path.name))}
        if len(counts) != 1 or self._has([_WHOLE]):
            return []
        [count] = counts
        return [f"model-{number:05}-of-{count}.safetensors" for number in range(1, int(count) + 1)]

    def _autogptq_file(self) -> list[str]:
        """That library names its file after its settings, unless it is given a name."""
        if not (settings := self.read_json("quantize_config.json", required=False)):
            return []
        usual = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
        return [Path(f"{settings.get('model_file_base_name') or usual}.safetensors").name]

    def _has(self, names: list[str]) -> bool:
        return all((self.folder / name).is_file() for name in names)

    def _listing(self) -> list[str]:
        """Deep enough to find a model inside a training run's folder, or inside the hub's cache."""
        if self.commit:
            return _hub_listing(self.name, self.commit)
        paths = (path for pattern in ("*", "*/*", "*/*/*") for path in self.folder.glob(pattern))
        return [path.relative_to(self.folder).as_posix() for path in itertools.islice(paths, _MOST_LISTED)]

    def _refuse_adapter(self) -> None:
        if self._has([_ADAPTER]):
            base = self.read_json(_ADAPTER).get("base_model_name_or_path")
            raise ModelError(diagnosis.of_an_adapter(self.name, base, self._listing()))


def _refuse_stand_in(path: Path) -> None:
    """Git and the hub's cache each leave something in the place of a large file, which a copy may take for it."""
    if path.is_symlink() and not path.exists():
        raise ModelError(f"{path} is a link to {path.readlink()}, which is missing. Copy the model with `cp -rL`.")
    if path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
        raise ModelError(
            f"{path} is only a Git LFS pointer to the real file. Install git-lfs, and run `git lfs pull` in its folder."
        )


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    named = {name: token for name, token in config.items() if name.endswith("_token")}
    named |= extra if isinstance(extra := config.get("extra_special_tokens"), dict) else {}
    texts = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _hub_listing(name: str, revision: str | None) -> list[str]:
    """It only makes an error's message better, so a hub that cannot list the files is no further error."""
    from huggingface_hub import list_repo_files  # slow to import

    try:
        return list_repo_files(name, revision=revision)
    except Exception:  # the hub client's transport errors have no common base
        return []


def _hub_tensor_headers(name: str, revision: str) -> dict[str, TensorHeader]:
    from huggingface_hub import get_safetensors_metadata  # slow to import

    try:
        files = get_safetensors_metadata(name, revision=revision).files_metadata.values()
    except Exception:  # the hub client's transport errors have no common base
        return {}
    return {tensor: TensorHeader(one.dtype, one.shape) for file in files for tensor, one in file.tensors.items()}


def _download(name: str, files: list[str], revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download, snapshot_download  # slow to import
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()  # they would come between the lines of a structured log
    try:
        # The commit is the one that config.json came from. A mirror's index may name a newer one than it has files for.
        commit = Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
        return Path(snapshot_download(name, allow_patterns=files, revision=commit))
    except errors.HFValidationError as error:
        raise ModelError(f"The model {name!r} is neither a folder nor a hub name like owner/model.") from error
    except errors.GatedRepoError as error:
        raise ModelError(f"{name} is gated. Accept its terms on the hub, and set HF_TOKEN.") from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(f"There is no folder or hub model {name}. For a private one, set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"--revision is {revision}, and {name} has no such branch, tag or commit.") from error
    except errors.RemoteEntryNotFoundError as error:
        if _ADAPTER in (listing := _hub_listing(name, revision)):
            raise ModelError(diagnosis.of_an_adapter(name, None, listing)) from error
        advice = diagnosis.of_missing_config(listing)
        raise ModelError(f"The model {name} has no config.json on the hub. {advice}") from error
    except Exception as error:  # the hub client's transport errors have no common base
        advice = "Check the network and the disk, and start again: finished files are kept."
        raise OSError(f"{name} is not a folder, and could not be downloaded: {error} {advice}") from error
