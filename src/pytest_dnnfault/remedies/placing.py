"""Chooses where bounds go.

A huge value is one wrong number until an operation mixes it with others. So a bound goes before each such
operation. A fault in the bound's own output is mixed all the same, and the next bound contains that:

    conv, norm, ReLU | conv, ReLU, max pool | dense, ReLU | dense |

In a transformer, a branch's last dense layer gets one too. A fault then costs a token that branch, and not all
that it has gathered so far.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ..backends.bounds import Place
from ..backends.graph import Footprint, Graph, Linear, Mean
from ..engine.engine import Engine
from ..faults.sites import ACTIVATIONS, Site

# All of these are searched for in a site's kind, without case or underscores.
_NORM = re.compile("(layer|group|rms|instance)norm")
_MIXING = re.compile(
    f"conv|linear|dense|matmul|gemm|bmm|addmm|einsum|attention|lstm|gru|rnn|mean|globalav|adaptiveav|{_NORM.pattern}"
)
_DENSE = re.compile("^linear|dense|gemm|attention")
_ACTIVATION = re.compile("elu|silu|swish|mish|tanh|softplus|activation")
_MAXIMUM = re.compile("maxpool|^(reduce|a)?max$")
_POOL = re.compile("pool")
_SQUASHING = re.compile("softmax|sigmoid")
_SUM = re.compile("^(r|i)?add$")


@dataclass(frozen=True)
class Spot:
    """A place for a bound, with the site whose values it gets.

    Attributes:
        in_head: From here on, a sample is one vector. The bound's `axis` then runs along it.
        is_output: It is the model's last layer.
        feeds_maximum: A maximum that could drop NaN reads it, so a monitor's flag must be infinity here.
    """

    place: Place
    site: Site
    in_head: bool = False
    is_output: bool = False
    feeds_maximum: bool = False


@dataclass(eq=False)
class _Layer:
    """A site with values of its own. `footprints` are those of all that lies between its `sources` and it."""

    site: Site
    sources: list["_Layer"] = field(default_factory=list)
    readers: list["_Layer"] = field(default_factory=list)
    footprints: list[Footprint] = field(default_factory=list)
    in_head: bool = False

    def is_a(self, kind: re.Pattern[str]) -> bool:
        return _is_a(self.site, kind)

    @property
    def mixes(self) -> bool:
        return self.is_a(_MIXING) or any(isinstance(each, Linear | Mean) for each in self.footprints)

    @property
    def is_dense(self) -> bool:
        kernels = [each for each in self.footprints if isinstance(each, Linear)]
        return kernels[0].window is None if kernels else self.is_a(_DENSE)

    def and_before(self) -> Iterator["_Layer"]:
        """Itself, and the layers before it, back to one that mixes values or has several inputs."""
        yield self
        if not self.mixes and len(self.sources) == 1:
            yield from self.sources[0].and_before()


def _is_a(site: Site, kind: re.Pattern[str]) -> bool:
    return bool(kind.search(site.kind.lower().replace("_", "")))


class Placing:
    """`is_layer` tells the sites that the back end can put a bound next to."""

    def __init__(self, engine: Engine, is_layer: Callable[[Site], bool]) -> None:
        self._is_layer = is_layer
        self._sites = [site for site in engine.sites if site.target == ACTIVATIONS and not site.by_name_only]
        self._layers: dict[str, _Layer] = {}
        self._last: list[_Layer] = []
        if engine.adapter.graph is not None:
            self._connect(engine.adapter.graph)

    def _connect(self, graph: Graph) -> None:
        at_node = {
            graph.site_nodes[site.name]: _Layer(site) for site in self._sites if site.name in graph.site_nodes
        }
        # For each node: the layers that its values come from, and the footprints on the way.
        sources: list[list[_Layer]] = []
        footprints: list[list[Footprint]] = []
        for number, node in enumerate(graph.nodes):
            sources.append(list(dict.fromkeys(layer for each in node.inputs for layer in sources[each])))
            footprints.append([node.footprint, *(footprints[node.inputs[0]] if node.inputs else ())])
            if layer := at_node.get(number):
                layer.sources = sources[number]
                layer.footprints = footprints[number]
                for source in layer.sources:
                    source.readers.append(layer)
                sources[number] = [layer]
                footprints[number] = []
                self._layers[layer.site.name] = layer
        self._last = sources[graph.output]
        for layer in reversed(self._layers.values()):
            is_vector = sum(size > 1 for size in layer.site.shape) == 1
            layer.in_head = is_vector and all(reader.in_head for reader in layer.readers)

    def usual(self, *, with_output: bool, with_maxima: bool) -> list[Spot]:
        """Without a graph, they follow the activation functions and pools."""
        if not self._layers:
            sites = filter(self._takes_bound, self._sites)
            return [
                Spot(Place(each.name), each)
                for each in sites
                if _is_a(each, _ACTIVATION) or _is_a(each, _POOL)
            ]
        spots: list[Spot | None] = []
        for layer in self._layers.values():
            spots += [self._between(source, layer) for source in layer.sources if _needs_bound(source, layer)]
        if with_output:
            spots += map(self._at_output, self._last)
        if with_maxima:
            spots += self._before_maxima()
        return _distinct(spots)

    def chosen(self, sites: Sequence[Site]) -> list[Spot]:
        """After each of these. For a function, that is before the layers that read it next."""
        spots: list[Spot] = []
        for site in sites:
            if not site.format.mantissa_bits:
                raise ValueError(f"{site.name!r} holds {site.dtype}, and only floats can be bounded.")
            layer = self._layers.get(site.name, _Layer(site))
            own = [self._after(layer)] if self._is_layer(site) else list(self._before_next(layer))
            if not own:
                raise ValueError(
                    f"No bound can follow {site.name!r}: it is an input, lies inside a custom layer, or is no "
                    "layer's first output and is read by no layer. Choose other sites=."
                )
            spots += own
        return _distinct(spots)

    def _takes_bound(self, site: Site) -> bool:
        return site.format.mantissa_bits > 0 and self._is_layer(site)

    def _after(self, layer: _Layer) -> Spot:
        return Spot(Place(layer.site.name), layer.site, layer.in_head, is_output=layer in self._last)

    def _before(self, reader: _Layer, source: _Layer) -> Spot:
        return Spot(Place(reader.site.name, before=True), source.site, source.in_head and reader.is_dense)

    def _before_next(self, layer: _Layer) -> Iterator[Spot]:
        for reader in layer.readers:
            if self._is_layer(reader.site):
                yield self._before(reader, layer)
            else:
                yield from self._before_next(reader)

    def _between(self, source: _Layer, reader: _Layer) -> Spot | None:
        """As late as it can be."""
        if not source.site.format.mantissa_bits:
            return None
        if not self._is_layer(source.site) and self._is_layer(reader.site):
            return self._before(reader, source)
        return next((self._after(each) for each in source.and_before() if self._takes_bound(each.site)), None)

    def _before_maxima(self) -> Iterator[Spot]:
        maxima = (layer for layer in self._layers.values() if layer.is_a(_MAXIMUM))
        spots = (self._between(source, layer) for layer in maxima for source in layer.sources)
        return (replace(spot, feeds_maximum=True) for spot in spots if spot is not None)

    def _at_output(self, last: _Layer) -> Spot | None:
        for layer in last.and_before():
            if self._takes_bound(layer.site) and not layer.is_a(_SQUASHING):
                return Spot(Place(layer.site.name), layer.site, layer.in_head, is_output=True)
        return None


def _needs_bound(source: _Layer, reader: _Layer) -> bool:
    if reader.is_a(_SUM) and len(reader.sources) > 1:
        branch = list(source.and_before())
        return branch[-1].is_dense and not any(each.is_a(_ACTIVATION) for each in branch)
    # A norm or a softmax has already spread a fault over all that a dense layer would.
    is_spread = source.is_a(_SQUASHING) or (source.is_a(_NORM) and _has_dense_kernel(reader))
    return reader.mixes and not is_spread


def _has_dense_kernel(layer: _Layer) -> bool:
    return layer.is_dense and "attention" not in layer.site.kind.lower()


def _distinct(spots: Sequence[Spot | None]) -> list[Spot]:
    return list({spot.place: spot for spot in spots if spot is not None}.values())
