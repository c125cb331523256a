"""The sizes that an engine's programs are compiled for, chosen from the model and the memory."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from jspec.decoding.state import Models, empty_state
from jspec.errors import JspecError, check_int
from jspec.ops.attention import PAGE_SIZE, pages_for
from jspec.ops.buffers import size_in_bytes
from jspec.ops.meshes import DATA, broadcast
from jspec.stores.base import is_store
from jspec.stores.page_pool import MOST_AHEAD, held_pages
from jspec.stores.pages import is_sliding
from pallas_kernels.verdicts import NO_MEMORY

DEFAULT_SLOTS = 8
MAX_SLOTS = 2**16
# Each program adds to the time that a server takes to start.
CPU_ROUNDS = 6
ACCELERATOR_ROUNDS = 7
FEW_ROWS = 4  # A round of this many costs little more than a round of one.
# Of the memory beside the weights. The rest is for activations, and on a CPU for other programs.
ACCELERATOR_SHARE = 0.8
CPU_SHARE = 0.5
# Before a warm-up, a default pool starts small and grows. Each size compiles the programs anew,
# which takes long for the large models of an accelerator, so there it grows only once.
POOL_GROWTH = 4
FIRST_BYTES = 2**28
CONTAINER_MEMORY = Path("/sys/fs/cgroup/memory.max")


Result = TypeVar("Result")


class ChunkShape(NamedTuple):
    """A prefill call runs this many segments, each with up to `size` tokens of one prompt."""

    segments: int
    size: int

    def count(self, tokens: int) -> int:
        """Return the segments that a run of tokens takes. Even an empty run takes one."""
        return max(-(-tokens // self.size), 1)


CPU_CHUNKS = (ChunkShape(4, 16), ChunkShape(8, 32))
ACCELERATOR_CHUNKS = (ChunkShape(4, 64), ChunkShape(16, 64))


@dataclass(frozen=True)
class Limits:
    """Slots and pages are those of one data shard. Pages include the null page."""

    max_model_len: int
    slots: int
    pages: int
    first_pages: int  # until requests need more, so that small calls leave the memory to others
    chunks: tuple[ChunkShape, ChunkShape]  # short and long
    shards: int = 1
    most_rounds: int = CPU_ROUNDS  # programs, over all sizes of batch
    paged: bool = True  # whether every store is
    window: int | None = None  # the longest of the sliding layers, whose pages are another pool
    window_pages: int = 0

    def window_pages_beside(self, pages: int) -> int:
        return min(self.window_pages, pages)

    @property
    def max_num_seqs(self) -> int:
        return self.slots * self.shards

    @cached_property
    def batch_sizes(self) -> list[int]:
        """The rows of each shard that rounds are compiled for: one, all, and a size between."""
        between = max(FEW_ROWS, 2 ** math.ceil(math.log2(self.slots) / 2))
        return sorted({1, min(between, self.slots), self.slots})

    def rows_served(self, size: int) -> range:
        """Return the counts of rows for which this is the smallest size."""
        return range(max([0, *(x for x in self.batch_sizes if x < size)]) + 1, size + 1)

    @property
    def draft_shapes(self) -> dict[int, int]:
        """How many shapes of draft each size has beside plain decoding. Smaller sizes gain most."""
        each, left = divmod(self.most_rounds - len(self.batch_sizes), len(self.batch_sizes))
        return {size: each + (index < left) for index, size in enumerate(self.batch_sizes)}


def choose_limits(
    models: Models, max_num_seqs: int, max_model_len: int | None, cache_bytes: int | None
) -> Limits:
    """By default the context is the longest that the model allows and the pool holds once."""
    mesh = models.verifier.mesh
    allowed = models.verifier.config.max_positions
    length = allowed
    if max_model_len is not None:
        length = check_int("max_model_len", max_model_len, 2, allowed)
    shards = 1 if mesh is None else mesh.shape[DATA]
    cpu = models.verifier.kernels.platform == "cpu"
    slots = -(-max_num_seqs // shards)
    chunks, rounds = (CPU_CHUNKS, CPU_ROUNDS) if cpu else (ACCELERATOR_CHUNKS, ACCELERATOR_ROUNDS)
    row_bytes, sizes = _sizes(models, length)
    page_bytes = sum(sizes)
    window = models.verifier.config.longest_window
    whole = 1 + slots * pages_for(length)
    shares = Shares(*sizes, whole, pages_for(length), window, slots, math.prod(chunks[1]))
    spare = (
        float(broadcast(np.array(spare_bytes(models, mesh), np.float32), mesh)) - slots * row_bytes
    )
    if spare < page_bytes * (slots + 1) and max_num_seqs > DEFAULT_SLOTS:
        fitting = int((spare + slots * row_bytes) / (row_bytes + page_bytes)) * shards
        raise JspecError(
            f"max_num_seqs={max_num_seqs} is too many: memory holds about {max(fitting, 1)} "
            f"sequences, even of only {PAGE_SIZE} tokens. Any number of prompts can share fewer."
        )
    if cache_bytes is None:
        pages, window_pages = shares.of(spare * (CPU_SHARE if cpu else ACCELERATOR_SHARE), _rounded)
        pages = min(pages, whole)
        first = min(
            pages, max(0 if cpu else -(-pages // POOL_GROWTH), FIRST_BYTES // page_bytes, 2)
        )
    else:
        most = max(int(spare), 2 * page_bytes)
        budget = check_int("kv_cache_memory_bytes", cache_bytes, 2 * page_bytes, most)
        pages, window_pages = shares.of(budget, int)
        first = pages
    if max_model_len is not None and length > (pages - 1) * PAGE_SIZE:
        raise JspecError(
            f"The cache holds {(pages - 1) * PAGE_SIZE} tokens, fewer than one sequence of "
            f"{length}; lower max_model_len, or raise kv_cache_memory_bytes if memory allows."
        )
    length = min(length, (pages - 1) * PAGE_SIZE)
    paged = models.verifier.config.paged
    return Limits(length, slots, pages, first, chunks, shards, rounds, paged, window, window_pages)


class Shares(NamedTuple):
    """Divides one budget between the pages that hold whole texts and those of sliding layers."""

    full_bytes: int  # of a page
    sliding_bytes: int
    whole: int  # pages that all rows could fill
    context: int  # pages of one longest text
    window: int | None
    slots: int
    chunk: int  # tokens that one step prefills

    def of(self, budget: float, rounded: Callable[[int], int]) -> tuple[int, int]:
        """Return the pages of each pool. The windows get what all rows can use, if that fits.

        They give up to a quarter of the budget back, so that one longest text fits.
        """
        even = max(rounded(int(budget / (self.full_bytes + self.sliding_bytes))), 2)
        if self.window is None:
            return even, 0
        each = held_pages(self.window, MOST_AHEAD)
        one = 1 + each + pages_for(self.chunk)
        if even < one:  # No text can then be long enough to need fewer.
            return even, even
        kept = min(self.full_bytes * (1 + self.context), budget / 4)
        room = max(rounded(int((budget - kept) / self.sliding_bytes)), one)
        for_reuse = pages_for(max(self.chunk, self.window))
        sliding = min(one + (self.slots - 1) * each + for_reuse, even, room)
        if not self.full_bytes:
            return max(self.whole, sliding), sliding
        left = rounded(int((budget - sliding * self.sliding_bytes) / self.full_bytes))
        return max(left, sliding), sliding


def _sizes(models: Models, length: int) -> tuple[int, tuple[int, int]]:
    """Return the bytes of a slot, and of a page in each pool, on one device."""
    state = jax.eval_shape(lambda: empty_state(models, 1, length, pages=1))
    page = size_in_bytes([x for x in jax.tree.leaves(state, is_store) if is_store(x) and x.paged])
    sliding = size_in_bytes(list(filter(is_sliding, state.cache)))
    return size_in_bytes(state._replace(learned=None)) - page, (page - sliding, sliding)


def spare_bytes(models: object, mesh: Mesh | None) -> int:
    """Return the memory of one device that is not in use, by these models or anything else."""
    devices = jax.local_devices()[:1] if mesh is None else mesh.local_devices
    if stats := devices[0].memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    if not hasattr(os, "sysconf"):  # Windows does not say, so only the model limits the context.
        return 2**48
    arrays = {id(x): x for x in jax.tree.leaves(models)}  # What a head borrows counts once.
    weights = sum(x.addressable_shards[0].data.nbytes for x in arrays.values())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # There may be no such file, or it says "max".
        memory = min(memory, int(CONTAINER_MEMORY.read_text()))
    return memory // len(devices) - weights  # Simulated devices share the host's memory.


def _rounded(count: int) -> int:
    """Keep four leading bits, so that a little more or less free memory gives the same programs."""
    dropped = max(count.bit_length() - 4, 0)
    return count >> dropped << dropped


def unless_out_of_memory(call: Callable[[], Result]) -> Result | None:
    try:
        return call()
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either.
        if not NO_MEMORY.search(str(error)):
            raise
        return None
