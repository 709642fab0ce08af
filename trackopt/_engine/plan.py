"""What stays the same about a job's arrays from step to step.

A plan holds layouts, and never an array or an address. Addresses are read on every step, so none can be stale, and new
gradient arrays cost no new plan.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from operator import itemgetter

from trackopt._engine.element import NEW
from trackopt._engine.traces import Storage, Trace, storage_of
from trackopt._state.codecs import EXACT, PARAMS, codec_of, is_channels_last, is_companion, unused_slots
from trackopt._state.leaves import GRADIENTS, Columns, Leaves
from trackopt.backends.arrays import Array
from trackopt.backends.cpu import intervals


class Plan:
    """It holds for all arrays with the same types, dtypes, shapes, strides and devices as those of these leaves.

    A step's arrays are one list, in the order of `Leaves.arrays`: first those that it writes, then the gradients.

    Attributes:
        cells: The column and the row of each array.
        places: For each row, the position of each column's array.
        repeating: The positions of the written arrays in which two indices may name one address.
    """

    def __init__(self, leaves: Leaves) -> None:
        self.adapter, self.paths = leaves.adapter, leaves.paths
        self.columns, self.cells, arrays = list(leaves.columns), leaves.cells(), leaves.arrays()
        self.layouts = list(map(self.adapter.layout, arrays))
        self.places: list[dict[str, int]] = [{} for _ in self.paths]
        for place, (column, row) in enumerate(self.cells):
            self.places[row][column] = place
        self.n_written = sum(column not in GRADIENTS for column, _ in self.cells)
        self.extents = [layout.extent() for layout in self.layouts]
        self.repeating = [place for place in range(self.n_written) if self.layouts[place].repeats_elements()]
        self.devices = [str(self.adapter.device(x)) for x in leaves.columns[PARAMS]]
        self.codecs, self.is_channels_last = [], []
        for places in self.places:
            layouts = {name: self.layouts[place] for name, place in places.items()}
            shapes = {name: own.shape for name, own in layouts.items()}
            self.codecs.append(codec_of({name: own.dtype for name, own in layouts.items()}, unused_slots(shapes)))
            self.is_channels_last.append(is_channels_last(shapes))
        self.storage = storage_of(_without_companions(leaves), tuple(dict.fromkeys(self.codecs)))

    @cached_property
    def gradient_extents(self) -> list[tuple[int, bytes]]:
        """The row and the extent of each gradient that has any element."""
        places = [place for place in range(self.n_written, len(self.cells)) if self.layouts[place].size]
        return [(self.cells[place][1], intervals.extent(place, *self.extents[place])) for place in places]

    def has_shapes_for(self, trace: Trace) -> bool:
        """Whether the slots with shapes of their own can be broadcast where they are loaded, and need not be stored."""
        for places, codec in zip(self.places, self.codecs, strict=True):
            program, shape = trace.programs[self.storage.codecs.index(codec)], self.layouts[places[PARAMS]].shape
            loaded = [self.layouts[places[name]] for name in trace.shaped.intersection(program.loads)]
            stored = [self.layouts[places[n.removeprefix(NEW)]] for n, _ in program.stores if n in trace.shaped]
            if any(own.broadcast_to(shape) is None for own in loaded) or any(own.shape != shape for own in stored):
                return False
        return True

    def leaves(self, arrays: list[Array]) -> Leaves:
        columns: Columns = {name: [None] * len(self.paths) for name in self.columns}
        for (name, row), array in zip(self.cells, arrays, strict=True):
            columns[name][row] = array
        return Leaves(self.adapter, self.paths, columns)


def _without_companions(leaves: Leaves) -> tuple[str, ...]:
    return tuple([name for name in leaves.columns if not is_companion(name)])


def exact_storage(leaves: Leaves) -> Storage:
    """For a trace that need only show whether the passes are elementwise."""
    return storage_of(_without_companions(leaves), (EXACT,))


def picker(keys: Sequence[object]) -> Callable[..., Sequence[Array]]:
    """As `itemgetter`, but it gives a sequence for any number of keys."""
    if len(keys) > 1:
        return itemgetter(*keys)
    if keys:
        return lambda source, key=keys[0]: (source[key],)
    return lambda source: ()
