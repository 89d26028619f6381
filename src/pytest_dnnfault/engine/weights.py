"""Puts faults into a model's weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..backends.protocol import Adapter
from ..faults.sites import Site
from ..faults.strikes import Edit, Strikes, Struck


def weight_edit(adapter: Adapter, site: Site, strikes: Strikes) -> Edit:
    """Each trial strikes its own copy of the weight, so that equal flips of two trials do not cancel."""
    return strikes.edit_each_trial(lambda _, index: adapter.read_weight(site.name, index))


@contextmanager
def weights_struck(adapter: Adapter, strikes: Strikes) -> Iterator[list[Struck]]:
    """Corrupt the model's weights for a while. The trials among `strikes` must all have the same faults."""
    struck = []
    with ExitStack() as undo:
        for site, here in strikes.by_site():
            edit = weight_edit(adapter, site, here)
            of_first_trial = edit.places // site.size == edit.places[0] // site.size
            index = edit.places[of_first_trial] % site.size
            undo.callback(adapter.write_weight, site.name, index, edit.before[of_first_trial])
            adapter.write_weight(site.name, index, edit.after[of_first_trial])
            struck.append(edit.struck)
        yield struck
