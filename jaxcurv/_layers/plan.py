"""Decides from a parameter's uses which block it gets, and records why where it falls back."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

from jaxcurv._core import trees
from jaxcurv._core.linalg import Cap, statistics_dtype
from jaxcurv._layers import transformed
from jaxcurv._layers.elementwise import Elementwise
from jaxcurv._layers.find import Uses
from jaxcurv._layers.lengths import Spans, extend
from jaxcurv._layers.linear import Linear
from jaxcurv._matrices.layout import Layout, Place
from jaxcurv._matrices.regions import Region, overlap
from jaxcurv._tracing import after_sums
from jaxcurv._tracing.axes import BROADCASTING
from jaxcurv._tracing.example_axis import SINGLE, Examples
from jaxcurv._tracing.graph import Op, needed
from jaxcurv._tracing.model import Model

# The most numbers that one parameter's per-example gradients may take.
_MAX_EXAMPLE_GRADIENTS = 2**26


class Terms(NamedTuple):
    """The uses of a block's weight, as it stands and transposed."""

    direct: list[Linear]
    transposed: list[Linear]

    @property
    def uses(self) -> list[Linear]:
        return self.direct + self.transposed


def _transposed(region: Region) -> tuple:
    """What two regions have in common if one is the other's transpose."""
    stack, inputs, outputs = region.shape
    lengths = [region.bounds[axis][1] - region.bounds[axis][0] for axis in region.order]
    groups: list[list[int]] = [[], [], []]
    axes = [axis for axis, n in zip(region.order, lengths, strict=True) if n > 1]
    for group, size in zip(groups, (stack, inputs, outputs), strict=True):
        while size > 1:
            group.append(axes.pop(0))
            size //= region.bounds[group[-1]][1] - region.bounds[group[-1]][0]
    return region.grid, region.bounds, tuple(groups[0]), frozenset(map(tuple, groups[1:]))


class Plan:
    """The blocks of the parameters `names`, and the taps that fill them.

    Attributes:
        kronecker: Each Kronecker block with its uses.
        elementwise: The parameters whose diagonal is read off where they meet the examples.
        probed: Those whose diagonal takes backward passes over separate examples.
        transformed: Those of them that get a Kronecker block instead, each with its rows.
        noisy: Those that would have a diagonal block in any case, but get noise in it.
        reasons: Why a parameter falls back.
    """

    def __init__(
        self,
        model: Model,
        names: Collection[str],
        spans: Spans | None = None,
        experts: bool = True,
        fallback: str = "diagonal",
    ) -> None:
        self.model, self.names = model, names
        self.examples = max(mark.examples for mark in model.marks)
        spans = spans or {}
        uses = Uses(model, names, cut=spans, routes=experts)
        if uses.layers:
            uses = Uses(model, names, layers=uses.layers, cut=spans, routes=experts)
        self.uses = uses
        if spans:
            extend(uses, spans)
        self.reasons = uses.tangled | uses.unsupported
        live = needed(mark.emit.inputs[0] for mark in model.marks)
        self.unused = [k for k in names if model.params[k].size and model.params[k] not in live]

        weights = {name: self._group(name) for name in names if uses.linear[name]}
        weights = {name: groups for name, groups in weights.items() if name not in self.reasons}
        block_of = {use: group[0] for name in weights for group in weights[name] for use in group}
        biases = self._biases(block_of)
        self.kronecker: dict[Place, Terms] = {}
        for name, groups in weights.items():
            for i, group in enumerate(groups):
                label = name if len(groups) == 1 else f"{name}[{i}]"
                self._add_block(label, group, biases)

        joined = {block.bias.name for block in self.kronecker if block.bias}
        self.elementwise: dict[str, list[Elementwise]] = {}
        self.noisy: set[str] = set()
        self.probed = [name for name in names if name in self.reasons]
        for name in names:
            if uses.elementwise[name] and name not in joined and name not in self.reasons:
                self._add_diagonal(name, uses.elementwise[name])
        fallen = [k for k in self.reasons if k not in self.noisy and fallback == "kronecker"]
        found = (transformed.find(k, model.params[k], uses.flow, self.examples) for k in fallen)
        self.transformed: dict[Place, int] = dict(filter(None, found))
        taken = {place.name for place in self.transformed}
        self.probed += [
            name for name in names if name in taken and self.elementwise.pop(name, False)
        ]
        diagonals = [
            k for k in names if (k in self.elementwise or k in self.probed) and k not in taken
        ]
        self.layout = Layout((*self.kronecker, *self.transformed), tuple(diagonals))

    @functools.cached_property
    def outer(self) -> list[str]:
        """The `unused` parameters that enter after the sums, and descend the loss."""
        found = after_sums.among(self.model, self.unused)
        return [name for name in found if not after_sums.may_ascend(self.model, name)]

    def check_used(self, but: Collection[str] = ()) -> None:
        """Raises if any parameter is `unused`, `but` for these."""
        if not (unused := [name for name in self.unused if name not in but]):
            return
        later = after_sums.among(self.model, unused)
        if after_sums.users(self.model, set(unused).difference(later)):
            remedy = "Other terms do. Mark every term of the loss"
        elif len(later) < len(unused):
            remedy = "Remove them"
        elif set(later) <= set(self.outer):
            remedy = "They enter after the examples' losses are summed. Leave them out with wrt"
        else:
            remedy = (
                "Their gradient is stopped or replaced, as a Lagrange multiplier's is. Give them "
                "another optimizer with optax.partition"
            )
        raise ValueError(
            f"No marked or recognised loss depends on these parameters:{trees.listing(unused)}"
            f"{remedy}, or pass allow_unused=True to give them zero curvature."
        )

    def _group(self, name: str) -> list[list[Linear]]:
        """The uses of a weight, by the entries that they cover."""
        groups = defaultdict(list)
        for use in self.uses.linear[name]:
            groups[_transposed(use.region)].append(use)
        if others := self.uses.elementwise[name]:
            reason = f"it is a weight, and also passes through `{others[0].op.name}`"
            self.reasons.setdefault(name, reason)
        elif overlap([group[0].region for group in groups.values()]):
            self.reasons.setdefault(name, "its uses split it into inputs and outputs differently")
        for group in groups.values():
            # In `x @ (W + W.T)` the two share every row, so their cross terms are as large as they.
            taps = [use.tap for use in group if not use.tap.lookup]
            if len({(tap.op, tap.partner) for tap in taps}) < len(taps):
                self.reasons.setdefault(name, "its entries reach one product more than once")
        return [groups[key] for key in sorted(groups, key=lambda key: key[:2])]

    def _biases(self, block_of: dict[Linear, Linear]) -> dict[Linear, Region]:
        """The bias of each linear use. A block has one bias, and a bias belongs to blocks only."""
        biases: dict[Linear, Region] = {}
        taken: set[Linear] = set()
        for name in self.names:
            additions = self.uses.elementwise[name]
            joins = {use: region for added in additions for use, region in added.joins.items()}
            if name in self.reasons or not all(added.joins for added in additions):
                continue
            pairs = {(block_of.get(use), use.region, region) for use, region in joins.items()}
            blocks = {block for block, _, _ in pairs}
            free = None not in blocks and not blocks & taken and len(blocks) == len(pairs)
            if free and not overlap([region for _, _, region in pairs]):
                biases |= joins
                taken |= blocks  # type: ignore[arg-type]
        return biases

    def _add_block(self, name: str, group: list[Linear], biases: dict[Linear, Region]) -> None:
        lead = next((use for use in group if use in biases), group[0])
        terms = Terms([], [])
        for use in group:
            if use.region != lead.region:
                terms.transposed.append(use)
                continue
            tap = dataclasses.replace(use.tap, bias=int(use in biases) if lead in biases else None)
            terms.direct.append(dataclasses.replace(use, tap=tap))
        routed = any(use.tap.route for use in group)
        self.kronecker[Place(name, lead.region, biases.get(lead), routed)] = terms

    def _add_diagonal(self, name: str, uses: list[Elementwise]) -> None:
        parameter = self.model.params[name]
        for use in uses:
            rank = len(parameter.shape) - len(use.scans)
            as_matrix = use.view.rank > 1 and all(len(y.shape) <= rank for y in use.op.outputs[:1])
            if as_matrix or (use.view.is_matrix and use.op.name not in BROADCASTING):
                what = use.op.params.get("name", use.op.name)
                self.reasons.setdefault(name, f"it passes through `{what}`, not a layer")
        small = self.examples * parameter.size <= _MAX_EXAMPLE_GRADIENTS
        if small and all(self._keeps_examples_apart(use) for use in uses):
            self.elementwise[name] = uses
        else:
            self.probed.append(name)
            self.noisy.update([] if name in self.reasons else [name])
            cause = "cannot be kept apart" if small else "are too large to keep"
            self.reasons.setdefault(name, f"its examples' gradients {cause}, which adds noise")

    def _keeps_examples_apart(self, use: Elementwise) -> bool:
        flow = self.uses.flow
        place = flow.places.get(use.op.inputs[use.index])
        if place is None:
            return flow.separates(use.op, use.index)
        return place == SINGLE or use.core[place.axis] == 1

    def fallbacks(self, cap: Cap) -> dict[str, str]:
        """Why each parameter gets less than its full block, when no factor may exceed `cap`."""
        reasons = dict(self.reasons)
        for block, terms in self.kronecker.items():
            taps = [use.tap for use in terms.uses]
            size = max(max(len(tap.outputs), 0 if tap.lookup else tap.width) for tap in taps)
            if size > cap.size and not cap.blocked:
                limit = f"max_factor_size={cap.size}"
                reason = f"a factor of size {size} exceeds {limit}, and is diagonal"
                reasons[block.weight.name] = reason
        return reasons

    def dtype(self, name: str) -> Any:
        """That of a parameter's statistics."""
        return statistics_dtype(self.model.params[name].aval.dtype)

    def spreads(self, op: Op) -> bool:
        """Whether the examples share this linear map's result, and each can be given a copy."""
        return self.uses.flow.place(op) is None and self.uses.flow.separable(op.outputs[0])

    def unmatched(self, block: Place) -> bool:
        """Whether a block has rows that may belong to several examples at once."""
        return any(self.row_examples(use) is None for use in self.kronecker[block].uses)

    def reducible(self, uses: list[Linear]) -> bool:
        """Whether the rows of these uses can be grouped by example, as `sharing="reduce"` needs."""
        return all(self.row_examples(use, by_position=True) for use in uses)

    def interacting(self) -> list[str]:
        """The tapped parameters that come before batch norm, through which examples interact."""
        uses, tapped = self.uses, [name for name in self.names if name not in self.probed]
        ops = {
            k: [x.tap.op for x in uses.linear[k]] + [x.op for x in uses.elementwise[k]]
            for k in tapped
        }
        return [name for name in tapped if any(map(uses.flow.interacts, ops[name]))]

    def row_examples(self, use: Linear, by_position: bool = False) -> Examples | None:
        """Which example each of a use's rows belongs to, if that can be told.

        `by_position` is for who only groups the rows, and does not need each example's gradient.
        """
        tap, shape = use.tap, use.tap.op.outputs[0].shape
        if self.spreads(tap.op):
            return Examples(0, tap.num_rows, self.examples)
        place = (self.uses.flow.position if by_position else self.uses.flow.place)(tap.op)
        if place is None or place == SINGLE:
            return place
        if place.axis not in tap.row_axes:
            return None
        inner = place.inner * (tap.route.copies if tap.route else 1)
        for axis in tap.row_axes[tap.row_axes.index(place.axis) + 1 :]:
            inner *= shape[axis]
        return Examples(0, inner, place.number)
