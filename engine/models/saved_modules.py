"""Reads what sentence-transformers saves beside a model, and refuses by name whatever Tenure would compute otherwise.

Where a file or a setting is missing, that library's default holds.
"""

import math
from pathlib import PurePosixPath
from typing import Any, NoReturn, cast, get_args

from tenure.engine.models.files import ModelError, ModelFiles
from tenure.engine.models.pooling import Linear, Mode, Pooling
from tenure.kernels.shapes import ERF_GELU, IDENTITY, SIGMOID, SILU, TANH, Activation

_MODULES, _SETTINGS = "modules.json", "config_sentence_transformers.json"
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
]
_ACTIVATIONS = {"Identity": IDENTITY, "Tanh": TANH, "Sigmoid": SIGMOID, "GELU": ERF_GELU, "SiLU": SILU}
# Older releases save a flag for each mode, whose name begins with `pooling_mode_`.
_FLAGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "weightedmean_tokens": "weightedmean"}
# Each of these changes the model or its tokens.
_OVERRIDES = "config_args", "config_kwargs", "processing_kwargs", "query_length", "document_length", "query_expansion"


class SavedModules:
    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._listed = [self._module(entry) for entry in files.read_json_list(_MODULES)]

    @property
    def has_pooling(self) -> bool:
        return any(kind == "Pooling" for kind, _ in self._listed)

    def embedder(self, *, is_encoder: bool) -> Pooling:
        settings = self._settings("SentenceTransformer")
        listed = [module for module in self._listed if module[0] != "Dropout"] or [("Transformer", "")]
        kinds = [kind for kind, _ in listed]
        normalised = kinds[-1] == "Normalize"
        dense = listed[2 : len(listed) - normalised]
        if self._listed and kinds != ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalised]:
            order = "Transformer, Pooling, any Dense modules and an optional Normalize"
            self._refuse(_MODULES, "the list of modules", kinds, f"Tenure supports only {order}, in that order")
        if normalised:
            self._module_config(listed[-1][1], required=False)
        return Pooling(
            task="embed",
            mode=self._mode(listed[1][1], is_encoder=is_encoder) if self._listed else "mean",
            layers=tuple(self._dense(number, folder) for number, (_, folder) in enumerate(dense)),
            normalised=normalised,
            kept=self._count(_SETTINGS, settings, "truncate_dim") if settings.get("truncate_dim") else None,
            longest_input=self._longest_input(),
        )

    def reranker(self, *, hidden: Linear, score: str) -> Pooling:
        """A cross-encoder, whose classifier is the `hidden` layer and then the module `score`."""
        if (kinds := [kind for kind, _ in self._listed]) not in ([], ["Transformer"]):
            self._refuse(_MODULES, "the list of modules", kinds, "A reranker must have only a Transformer")
        layers = hidden, Linear(score, 1, self._score_activation())
        return Pooling("rerank", "cls", layers, longest_input=self._longest_input())

    def _score_activation(self) -> Activation:
        """The library's releases have saved it in three places."""
        config = self._files.read_json("config.json")
        inner = config.get("sentence_transformers")
        for file, settings, key in (
            (_SETTINGS, self._settings("CrossEncoder"), "activation_fn"),
            ("config.json", inner if isinstance(inner, dict) else {}, "activation_fn"),
            ("config.json", config, "sbert_ce_default_activation_function"),
        ):
            if settings.get(key):
                return self._activation(file, key, settings[key])
        return SIGMOID

    def _longest_input(self) -> int | None:
        name, own = self._transformer()
        given = own.get("processor_kwargs") or own.get("tokenizer_args")
        tokenizer = self._files.read_json("tokenizer_config.json", required=False)
        for file, settings, key in (
            (name, given if isinstance(given, dict) else {}, "model_max_length"),
            (name, own, "max_seq_length"),
            ("tokenizer_config.json", tokenizer, "model_max_length"),
        ):
            if settings.get(key) is not None:
                return self._count(file, settings, key)
        return None

    def _module(self, entry: object) -> tuple[str, str]:
        """Its kind, and its folder."""
        kind, folder = (entry.get("type"), entry.get("path", "")) if isinstance(entry, dict) else (None, None)
        if (
            not isinstance(kind, str)
            or not isinstance(folder, str)
            or PurePosixPath(folder).name != folder
            or folder == ".."
        ):
            self._refuse(
                _MODULES, "a module", entry, "It needs a type, and a path that names a folder beside that file"
            )
        return kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, folder

    def _settings(self, model_type: str) -> dict[str, Any]:
        settings = self._files.read_json(_SETTINGS, required=False)
        if (given := settings.get("model_type", model_type)) != model_type:
            self._refuse(_SETTINGS, "model_type", given, f"Tenure serves this architecture only as a {model_type}")
        return settings

    def _transformer(self) -> tuple[str, dict[str, Any]]:
        """The name of the Transformer module's file, and its settings."""
        found = ((name, self._files.read_json(name, required=False)) for name in _TRANSFORMER_FILES)
        name, own = next(((name, own) for name, own in found if own), (_TRANSFORMER_FILES[0], {}))
        for key in filter(own.get, _OVERRIDES):
            self._refuse(name, key, own[key], "That option is not supported")
        if "message" in (modalities := own.get("modality_config") or ()):
            self._refuse(name, "modality_config", modalities, "Tenure does not put such inputs into a chat template")
        return name, own

    def _module_config(self, folder: str, *, required: bool = True) -> tuple[str, dict[str, Any]]:
        config = self._files.read_json(name := str(PurePosixPath(folder, "config.json")), required=required)
        for key in ("module_input_name", "module_output_name"):
            if config.get(key) not in (None, "sentence_embedding"):
                self._refuse(name, key, config[key], "Tenure supports only 'sentence_embedding'")
        return name, config

    def _mode(self, folder: str, *, is_encoder: bool) -> Mode:
        name, config = self._module_config(folder)
        flags = [
            key.removeprefix("pooling_mode_") for key, on in config.items() if on and key.startswith("pooling_mode_")
        ]
        given = config.get("pooling_mode") or [_FLAGS.get(flag, flag) for flag in flags] or "mean"
        mode: Any = given[0] if isinstance(given, list) and len(given) == 1 else given
        if mode not in get_args(Mode):
            self._refuse(name, "the pooling mode", mode, "Tenure supports only one of cls, mean and lasttoken")
        if mode != "lasttoken" and not is_encoder:
            self._refuse(name, "the pooling mode", mode, "For a decoder, Tenure supports only lasttoken")
        if not config.get("include_prompt", True) and mode != "lasttoken":
            self._refuse(name, "include_prompt", False, "Leaving a prompt out of the pooling is not supported")
        return cast(Mode, mode)

    def _dense(self, number: int, folder: str) -> Linear:
        name, config = self._module_config(folder)
        if config.get("use_residual"):
            self._refuse(name, "use_residual", True, "That option is not supported")
        return Linear(
            module=f"dense.{number}",
            width=self._count(name, config, "out_features"),
            activation=self._activation(
                name, "activation_function", config.get("activation_function", "torch.nn.Tanh")
            ),
            biased=bool(config.get("bias", True)),
            folder=folder,
        )

    def _activation(self, file: str, key: str, path: object) -> Activation:
        if not str(path).startswith("torch.nn.") or (name := str(path).rpartition(".")[2]) not in _ACTIVATIONS:
            self._refuse(file, key, path, f"Tenure supports only these of torch.nn: {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]

    def _count(self, file: str, settings: dict[str, Any], key: str) -> int:
        if not isinstance(value := settings.get(key), int | float) or not 1 <= value < math.inf:
            self._refuse(file, key, value, "It must be a positive number")
        return int(value)

    def _refuse(self, file: str, name: str, value: object, advice: str) -> NoReturn:
        raise ModelError(f"Cannot serve {self._files.name}: in {file}, {name} is {value!r}. {advice}.")
