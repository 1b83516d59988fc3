"""A model's files, compiled for a back end."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from tenure.engine.adapters.layers import AdaptableLayers
from tenure.engine.models.adapter_pages import AdapterLayout
from tenure.engine.models.architecture import Architecture
from tenure.engine.models.builder import Builder
from tenure.engine.models.decoder import forward, kv_layouts, next_token_layer
from tenure.engine.models.files import ModelFiles
from tenure.engine.models.fingerprint import Fingerprint, settings_digest
from tenure.engine.models.vetting import read_config, require_splittable
from tenure.engine.models.weights import Weights
from tenure.kernels.interface import Buffer, Kernels, KvLayout, Op, Pages, Program
from tenure.kernels.loading import with_standard_flags
from tenure.kernels.quantising import with_integers
from tenure.kernels.ranks import ALONE, Ranks
from tenure.kernels.shapes import Precision
from tenure.kernels.trial_model import TrialModel


@dataclass(frozen=True)
class Model:
    kernels: Kernels
    program: Program
    architecture: Architecture  # this and the rest are of the whole model, whatever part `program` computes
    dtype: torch.dtype
    fingerprint: Fingerprint
    hidden: Buffer  # after a step, it has each token's state from the last layer
    trial: TrialModel  # for the start-up test, with the heads that this rank has
    adapters: AdapterLayout | None = None

    @property
    def layouts(self) -> list[KvLayout]:
        return kv_layouts(self.architecture, self.dtype)

    def scratch(self, tokens: int, page_size: int) -> list[Pages]:
        """Room for one sequence of that many tokens in each cache group, for steps that belong to no request."""
        groups = self.architecture.cache_groups(self.dtype.itemsize, page_size)
        return [
            self.kernels.memory(len(group.pages(0, tokens)), group.slots, layout)
            for group, layout in zip(groups, self.layouts, strict=True)
        ]


@with_standard_flags
def load_model(
    files: ModelFiles,
    kernels: Kernels,
    dtype: torch.dtype,
    max_rows: int,
    quantize: Precision | None = None,
    positions: int | None = None,
    ranks: Ranks = ALONE,
) -> Model:
    """`positions` replaces the model's own window. A draft model must follow its model however far that goes."""
    config = read_config(files)
    require_splittable(files.name, config.architecture, ranks.count)
    weights = Weights(files, dtype, config, ranks)
    tied = config.tie_word_embeddings and not weights.has_own_head()
    architecture = dataclasses.replace(config.architecture, tied=tied, quantize=quantize)
    architecture = dataclasses.replace(architecture, positions=positions or architecture.positions)
    build = Builder(architecture, weights, dtype, ranks)
    model = _compiled(build, forward(build), weights, kernels, max_rows)
    weights.require_all_taken(config.unused_modules)
    if architecture.pooling:  # only a model that generates takes adapters
        return model
    shapes = build.adapters.shapes

    def describe() -> AdaptableLayers:
        head = Weights(files, dtype, config).head_digest(tied=tied)
        return AdaptableLayers.of(shapes, config.renamed, config.unused_modules, head)

    return dataclasses.replace(model, adapters=AdapterLayout(build.adapters, dtype, kernels, describe))


def load_next_token_layer(files: ModelFiles, model: Model, max_rows: int, ranks: Ranks = ALONE) -> Model | None:
    """None if the checkpoint has no such layer. Those who quantise a model often leave it out."""
    config, dtype = read_config(files), model.dtype
    weights, own = Weights(files, dtype, config, ranks), f"model.layers.{config.num_hidden_layers}"
    if not config.next_token_layers or f"{own}.enorm.weight" not in weights:
        return None
    has_indexer = f"{own}.self_attn.indexer.k_norm.weight" in weights
    architecture = model.architecture.with_one_layer(has_indexer=has_indexer)
    build = Builder(architecture, weights, dtype, ranks)
    return _compiled(build, next_token_layer(build, own), weights, model.kernels, max_rows)


def _compiled(build: Builder, steps: Iterator[Op], weights: Weights, kernels: Kernels, max_rows: int) -> Model:
    architecture, dtype = build.model, build.dtype
    trial = TrialModel(dtype)
    ops = with_integers(trial.following(steps), architecture.quantize, architecture.storage, build.ranks)
    program = kernels.compile(ops, dtype, max_rows)
    fingerprint = Fingerprint(
        weights=weights.digest(),
        settings=settings_digest(architecture),
        dtype=str(dtype).removeprefix("torch."),
        quantize=architecture.quantize,
        arithmetic=kernels.arithmetic,
    )
    return Model(kernels, program, architecture, dtype, fingerprint, build.hidden, trial)
