"""A tiny LFM2 that makes a leak of state readable. Its weights are set by hand, so nothing is downloaded or trained.

Its tokens are bytes, and each embedding spells out a token's bits. Each convolution passes the oldest bits in its tail
on to the next one's channels. So the model says what it read `DELAY` tokens ago, which it knows only from its state.
From a state of zeros it says spaces. An adapter can make it recite a secret instead.
"""

import itertools
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from tenure.engine.adapters.stored import AdapterContent, Factor, LayerUpdate, StoredAdapter

_BITS, _WIDTH, _CONVOLUTIONS, _TAPS = 8, 64, 3, 16
_ONE = _WIDTH - 1  # the channel that is always 1, and so holds the convolutions' gates open
DELAY = _CONVOLUTIONS * (_TAPS - 1)
_STEEPNESS = 256  # of an adapter's gates, which makes each of them all open or all shut
_PIECES = sorted(pre_tokenizers.ByteLevel.alphabet(), key=lambda piece: (piece != "Ġ", piece))  # a space first
_SAID = slice(_CONVOLUTIONS * _BITS, (_CONVOLUTIONS + 1) * _BITS)  # the channels that the head reads
_CONFIG = {
    "model_type": "lfm2",
    "architectures": ["Lfm2ForCausalLM"],
    "vocab_size": 1 << _BITS,
    "hidden_size": _WIDTH,
    "intermediate_size": _WIDTH,
    "block_auto_adjust_ff_dim": False,
    "num_hidden_layers": _CONVOLUTIONS + 1,
    "layer_types": ["conv"] * _CONVOLUTIONS + ["full_attention"],
    "conv_L_cache": _TAPS,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
}


def write_echo_model(folder: Path) -> Path:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    save_file(_weights(), folder / "model.safetensors")
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(_PIECES)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def reciting_adapter(text: str) -> StoredAdapter:
    """It follows each character of the text with the next, so none may occur twice. Each has a neuron of its own."""
    steps = list(itertools.pairwise(_signs()[[_PIECES.index(character) for character in text]]))
    neurons = torch.eye(len(steps), _WIDTH)
    gate, up, down = (torch.zeros(len(steps), _WIDTH) for _ in range(3))
    for neuron, (heard, said) in enumerate(steps):
        gate[neuron, :_BITS] = _STEEPNESS * heard
        gate[neuron, _ONE] = -_STEEPNESS * (_BITS - 1)  # so the sum is positive only if every bit agrees
        up[neuron, _ONE] = 1
        down[neuron, _SAID] = said

    def update(name: str, a: Tensor, b: Tensor) -> LayerUpdate:
        factors = (Factor("float32", memoryview(one.contiguous().numpy().astype("<f4").tobytes())) for one in (a, b.T))
        return LayerUpdate(f"model.layers.{_CONVOLUTIONS}.feed_forward.{name}", _WIDTH, _WIDTH, len(a), 1.0, *factors)

    return AdapterContent(
        (update("w1", gate, neurons), update("w2", neurons, down), update("w3", up, neurons))
    ).stored()


def _signs() -> Tensor:
    """Each token's bits, as 1 or -1."""
    return (torch.arange(1 << _BITS)[:, None] >> torch.arange(_BITS) & 1) * 2 - 1


def _weights() -> dict[str, Tensor]:
    embeddings, head = torch.zeros(1 << _BITS, _WIDTH), torch.zeros(1 << _BITS, _WIDTH)
    embeddings[:, :_BITS] = head[:, _SAID] = _signs()
    embeddings[:, _ONE] = 1

    weights = {"embed_tokens": embeddings}
    for layer in range(_CONVOLUTIONS):
        gate, taps = torch.zeros(_WIDTH, _WIDTH), torch.zeros(_WIDTH, 1, _TAPS)
        gate[:, _ONE] = taps[layer * _BITS : (layer + 1) * _BITS, 0, 0] = 1
        weights[f"layers.{layer}.conv.in_proj"] = torch.cat([gate, gate, torch.eye(_WIDTH)])
        weights[f"layers.{layer}.conv.conv"] = taps
        weights[f"layers.{layer}.conv.out_proj"] = torch.eye(_WIDTH).roll(_BITS, 0)
    attention, layers = f"layers.{_CONVOLUTIONS}.self_attn", range(_CONVOLUTIONS + 1)
    norms = ["embedding_norm", f"{attention}.q_layernorm", f"{attention}.k_layernorm"]
    norms += [f"layers.{layer}.{name}_norm" for layer in layers for name in ("operator", "ffn")]
    silent = [f"{attention}.{name}_proj" for name in ("q", "k", "v", "out")]
    silent += [f"layers.{layer}.feed_forward.w{number}" for layer in layers for number in (1, 2, 3)]
    weights |= {name: torch.ones(_WIDTH) for name in norms} | {name: torch.zeros(_WIDTH, _WIDTH) for name in silent}
    return {f"model.{name}.weight": weight for name, weight in weights.items()} | {"lm_head.weight": head}
