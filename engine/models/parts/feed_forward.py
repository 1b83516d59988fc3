"""Feed-forward networks: a dense one, and a mixture of experts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from tenure.engine.models.parts.part import Part, WeightCount
from tenure.kernels.shapes import SIGMOID, SILU, Activation, Routing

if TYPE_CHECKING:
    from tenure.engine.models.builder import Builder
    from tenure.kernels.interface import Buffer, Experts, Lora, Op
    from tenure.kernels.weights import Weight


class Projections(NamedTuple):
    """The names of a network's matrices. If `gate` and `up` are equal, they are the two halves of one tensor."""

    gate: str = "gate_proj"
    up: str | None = "up_proj"  # without it, the activation gates nothing
    down: str = "down_proj"

    def read(self, build: Builder, own: str, *stack: int, inner: int, width: int) -> list[Weight]:
        """This rank's rows of `gate`, and of `up` if there is one."""
        if self.gate != self.up:
            return [build.own_matrix(f"{own}.{name}", *stack, inner, width) for name in (self.gate, self.up) if name]
        rows = build.ranks.part(inner)
        halves = rows, range(inner + rows.start, inner + rows.stop)
        return [build.matrix(f"{own}.{self.gate}", *stack, 2 * inner, width, rows=half) for half in halves]

    def lora(self, build: Builder, own: str, x: Buffer, inner: int) -> list[Lora]:
        """For the same rows, counted on from one matrix to the next."""
        rows, is_fused = build.ranks.part(inner), self.gate == self.up
        outputs, first = (2 * inner, inner) if is_fused else (inner, 0)
        lora = [build.lora(f"{own}.{self.gate}", x, outputs, [rows])]
        if self.up:
            up_rows = range(first + rows.start, first + rows.stop)
            lora.append(build.lora(f"{own}.{self.up}", x, outputs, [up_rows], at=len(rows)))
        return lora


_USUAL, _STACKED = Projections(), Projections("gate_up_proj", "gate_up_proj")


def _described(activation: Activation) -> tuple[str, float, float]:
    return activation.function, activation.limit, activation.slope


@dataclass(frozen=True)
class Dense(Part):
    inner: int
    name: str = "mlp"
    projections: Projections = _USUAL
    activation: Activation = SILU
    output_gate: str | None = None  # a matrix of one row. The result is multiplied by the sigmoid of its product.
    biased: bool = False  # only where nothing is gated

    def forward(self, build: Builder, layer: str, x: Buffer, out: Buffer, *, add: bool) -> Iterator[Op]:
        from tenure.kernels import interface as op

        own, gated = f"{layer}.{self.name}", build.input("gated", self.inner)
        gate, *up = self.projections.read(build, own, inner=self.inner, width=x.width)
        lora = self.projections.lora(build, own, x, self.inner)
        if up:
            yield op.GatedProduct(x, gate, up[0], build.part(gated), self.activation, lora)
        else:
            raw = build.buffer("inner", gate.shape[0])
            bias = build.vector(f"{own}.{self.projections.gate}.bias", self.inner) if self.biased else None
            yield op.Product(x, gate, raw, bias=None if bias is None else build.own_columns(bias), lora=lora)
            yield op.Activate(raw, self.activation, build.part(gated))
        yield from build.gather(gated)
        result = build.buffer("ungated result", out.width) if self.output_gate else out
        yield build.output(
            f"{own}.{self.projections.down}", gated, result, add=add and result is out, biased=self.biased
        )
        if self.output_gate:
            score = build.buffer("output gate", 1)
            yield build.small_product(f"{layer}.{self.output_gate}", x, score, unquantised=True)
            yield op.Activate(score, SIGMOID, build.part(out), times=build.part(result), add=add)

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "dense": self.inner,
            "activation": _described(self.activation),
            "ungated": not self.projections.up,
            "output_gate": bool(self.output_gate),
            "biased": self.biased,
        }

    def weights(self, width: int, ranks: int) -> WeightCount:
        matrices = 3 if self.projections.up else 2
        return WeightCount(matrices * width * self.inner // ranks, width if self.output_gate else 0)

    def can_split(self, ranks: int) -> bool:
        return ranks <= self.inner


@dataclass(frozen=True)
class Mixture(Part):
    """A network that every token passes as well is a `Dense` part in the same block."""

    routing: Routing
    inner: int  # of one expert
    router: str = "mlp.gate"
    choice_bias: str | None = None  # it is added to the scores for the choice, and not for the weights
    name: str = "mlp.experts"
    projections: Projections | None = _USUAL  # where a checkpoint has tensors for each expert
    stacked: Projections = _STACKED  # where it has tensors for all of a layer's experts
    activation: Activation = SILU

    def forward(self, build: Builder, layer: str, x: Buffer, out: Buffer, *, add: bool) -> Iterator[Op]:
        logits = build.buffer("router", self.routing.experts)
        yield build.small_product(f"{layer}.{self.router}", x, logits, unquantised=True)
        yield from self.experts(build, layer, x, logits, out, add=add)

    def experts(self, build: Builder, layer: str, x: Buffer, logits: Buffer, out: Buffer, *, add: bool) -> Iterator[Op]:
        yield self.operation(build, layer, x, logits, out)._replace(add=add)

    def operation(self, build: Builder, layer: str, x: Buffer, logits: Buffer, out: Buffer) -> Experts:
        from tenure.kernels import interface as op

        gate, *up, down = self.matrices(build, f"{layer}.{self.name}", x.width)
        bias = build.vector(f"{layer}.{self.choice_bias}", logits.width) if self.choice_bias else None
        matrices = gate, up[0] if up else None, down
        return op.Experts(x, logits, self.routing, bias, *matrices, build.part(out), build.ranks, self.activation)

    def matrices(self, build: Builder, own: str, width: int) -> list[Weight]:
        """This rank's rows of every expert's gate, up and down."""
        from tenure.kernels.weights import stacked

        def read(names: Projections, own: str, *stack: int) -> list[Weight]:
            first = names.read(build, own, *stack, inner=self.inner, width=width)
            return [*first, build.own_matrix(f"{own}.{names.down}", *stack, width, self.inner)]

        if not self.projections or f"{own}.{self.stacked.down}.weight" in build.checkpoint:
            return read(self.stacked, own, self.routing.experts)
        each = [read(self.projections, f"{own}.{number}") for number in range(self.routing.experts)]
        return list(map(stacked, zip(*each, strict=True)))

    @property
    def settings(self) -> dict[str, Any]:
        routing = self.routing
        return {
            "experts": (routing.experts, routing.chosen, self.inner),
            "scoring": routing.scoring,
            "normalise": routing.normalise,
            "epsilon": routing.epsilon,
            "scale": routing.scale,
            "groups": (routing.groups, routing.chosen_groups),
            "choice_bias": bool(self.choice_bias),
            "activation": _described(self.activation),
            "ungated": not self.stacked.up,
        }

    def weights(self, width: int, ranks: int) -> WeightCount:
        (experts, chosen), each = self.routing[:2], (3 if self.stacked.up else 2) * width * self.inner // ranks
        return WeightCount(experts * each, experts * width, idle=(experts - chosen) * each)

    def can_split(self, ranks: int) -> bool:
        return ranks <= self.inner
