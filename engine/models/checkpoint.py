"""A model's files, from a folder or the Hugging Face hub. No code from a repository is ever run."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "chat_template.*", "model*.safetensors*"]


class ModelError(Exception):
    """The model cannot be served, for a reason that the operator can act on."""


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path

    @classmethod
    def locate(cls, name: str) -> "Checkpoint":
        folder = Path(name).expanduser()
        return cls(name, folder if folder.is_dir() else _download(name))

    def file(self, name: str) -> Path:
        path = self.folder / name
        if not path.is_file():
            raise ModelError(f"The model {self.name} has no {name} (looked in {self.folder}).")
        return path

    def read_json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        if not required and not (self.folder / name).exists():
            return {}
        try:
            content = json.loads(self.file(name).read_bytes())
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read {self.folder / name}: {error}") from error
        if not isinstance(content, dict):
            raise ModelError(f"{self.folder / name} should hold a JSON object.")
        return content

    def end_tokens(self) -> frozenset[int]:
        ends: set[int] = set()
        for name in ("config.json", "generation_config.json"):
            value = self.read_json(name, required=False).get("eos_token_id")
            ends.update([value] if isinstance(value, int) else value or [])
        return frozenset(ends)

    def weight_files(self) -> list[Path]:
        index = self.read_json("model.safetensors.index.json", required=False)
        names = set(index.get("weight_map", {}).values()) or {"model.safetensors"}
        return [self.file(name) for name in sorted(names)]


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download  # slow to import
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()  # they would come between the lines of a structured log
    try:
        return Path(snapshot_download(name, allow_patterns=_FILES))
    except HFValidationError as error:
        raise ModelError(f"The model {name!r} is neither a folder nor a hub name like owner/model.") from error
    except GatedRepoError as error:
        raise ModelError(f"{name} is gated. Accept its terms on the hub, and set HF_TOKEN.") from error
    except RepositoryNotFoundError as error:
        raise ModelError(f"There is no folder or hub model {name}. For a private one, set HF_TOKEN.") from error
    except Exception as error:  # the hub client's transport errors have no common base
        raise ModelError(f"{name} is not a folder, and could not be downloaded: {error}") from error
