"""A Keras model, as the engine sees it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import keras
import tensorflow as tf
from numpy.typing import NDArray

from ...sites import Site
from ..graph import CaptureError, Graph, Tensor
from ..interface import Arrays, Tamper
from ..samples import Batch
from .arrays import TensorFlowArrays, to_numpy
from .capture import Capture, branches_on_data
from .hooks import Place, tampering, watching
from .layers import call_model, functional_of, is_builtin, model_inputs, named_layers
from .naming import activation_sites, weight_sites


class KerasAdapter:
    version = f"keras {keras.__version__} on tensorflow {tf.__version__}"

    def __init__(self, model: Any, probes: Batch, singles: Callable[[], Iterable[Batch]]) -> None:
        self.model = model
        self.arrays: Arrays = TensorFlowArrays()
        # A model may build its layers on its first call.
        call_model(model, probes)
        self._layers = layers = named_layers(model)
        own_code = not all(is_builtin(each) or functional_of(each) for each in [model, *layers.values()])
        self.batchable = not (own_code and branches_on_data(model, model_inputs(model, probes)))
        outputs = activation_sites(model, layers, [probes] if self.batchable else singles())
        self._places = {site.name: (place, site) for place, site in outputs.items()}
        weights = weight_sites(model, layers)
        self._variables = {site.name: variable for site, variable in weights.items()}
        self.sites: Sequence[Site] = [*outputs.values(), *weights]
        by_id = {id(layer): layer for layer in layers.values()}
        computed = [by_id[place.layer] for place, site in outputs.items() if not site.by_name_only]
        self.last_step = _last_step(computed[-1]) if computed and functional_of(model) else "other"
        self.graph: Graph | None = None
        self.obstacle: str | None = None
        try:
            if not self.batchable:
                raise CaptureError("its control flow depends on the data")
            names = {id(variable): name for name, variable in self._variables.items()}
            captured = Capture(model, self.tensors(probes), names)
            self.graph = captured.graph({place: site.name for place, site in outputs.items()})
        except CaptureError as error:
            self.obstacle = str(error)

    def tensors(self, batch: Batch) -> list[Tensor]:
        return list(keras.tree.flatten(model_inputs(self.model, batch)))

    def scores(self, batch: Batch) -> NDArray[Any]:
        return to_numpy(self.output(batch))

    def output(self, batch: Batch) -> Tensor:
        return call_model(self.model, batch)

    def layer_of(self, site: str) -> Any:
        return next((each for each in self._layers.values() if id(each) == self._places[site][0].layer), None)

    @contextmanager
    def keeping(self, sites: Sequence[str]) -> Iterator[Mapping[str, Tensor]]:
        names, kept = {self._places[name][0]: name for name in sites}, {}

        def keep(place: Place, tensor: Tensor, inputs: list[Tensor]) -> Tensor:
            if place in names:
                kept[names[place]] = tensor
            return tensor

        with watching(self.model, {self.layer_of(name) for name in sites} - {None}, keep):
            yield kept

    def inference(self) -> AbstractContextManager[object]:
        """A Keras model has no mode of its own: each call says which it is."""
        return nullcontext()

    def tampered(self, tampers: Mapping[str, Tamper]) -> AbstractContextManager[object]:
        if not tampers:
            return nullcontext()
        by_place = {
            self._places[name][0]: (self._places[name][1], tamper) for name, tamper in tampers.items()
        }
        return tampering(self.model, self._layers.values(), by_place)

    def weight_owner(self, name: str) -> str:
        return name

    def read_weight(self, name: str, flat: NDArray[Any]) -> NDArray[Any]:
        return self.arrays.read(self._variables[name].value, flat)

    def write_weight(self, name: str, flat: NDArray[Any], values: NDArray[Any]) -> None:
        # A sparse update would switch the variable, for good, to copying itself on every read.
        variable = self._variables[name].value
        variable.assign(self.arrays.write(variable, flat, values))

    def state(self) -> Iterator[tuple[str, NDArray[Any]]]:
        return ((variable.name, to_numpy(variable.value)) for variable in self.model.weights)

    def layers(self) -> Iterable[Any]:
        return [self.model, *named_layers(self.model).values()]


def _last_step(layer: Any) -> str:
    name = getattr(getattr(layer, "activation", None), "__name__", type(layer).__name__.lower())
    return name if name in ("linear", "sigmoid") else "other"


adapt = KerasAdapter
