"""Every implementation of paged attention, against a softmax in NumPy."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh

from pallas_kernels import branches, cards
from pallas_kernels.attention import Visibility, cases, gpu, paged_attention, tpu, xla
from tests.helpers import tiered


class Scene(NamedTuple):
    lengths: tuple[int, ...]
    count: int
    mask: str | None = None
    block: int = 0  # keys in a masked block
    window: int | None = None
    heads: int = 1
    group: int = 2
    dim: int = 128
    page: int = 16
    width: int = 22  # More than XLA reads at once, and no multiple of the GPU's tile.
    dtype: str = "bfloat16"
    splits: int = 2  # at most, on a GPU


SCENES = {
    "step": Scene((330, -1, 0, 63, 64), 1, group=4, splits=1),
    "chain": Scene((300, 60, -1), 5, heads=2, group=3),
    "chain in a window": Scene((301, 10, -1), 5, window=140),
    "window within the block": Scene((130, 0), 9, window=3),
    "prefill": Scene((130, 0), 65, group=3, window=100),
    "tree": Scene((255, 0, -1), 12, "tree", 12, dim=64, group=7),
    "tree level in a window": Scene((310, 31, -1), 3, "tree", 40, window=200, heads=2, dim=64),
    "tree in a short window": Scene((127, 2), 48, "tree", 48, window=2),
    "two-way block": Scene((63, 128), 16, "two-way", 16, window=30),
    "block of three tiles": Scene((63, 1), 4, "random", 100),
    "block past the table": Scene((345, 352), 6, "two-way", 20),
    "many splits": Scene((330, 5), 2, splits=6),
    "one page": Scene((3, -1), 2, width=1),
    "all idle": Scene((-1, -1), 2, window=20),
    "many heads": Scene((70, -1, 3), 3, heads=16, width=5),
    "wide heads": Scene((100,), 3, dim=256, heads=2),
    "small pages": Scene((150, 7), 3, page=8, window=70),
    "large pages": Scene((150, 7), 3, page=64, width=3),
    "float32": Scene((300, 4, -1), 4, dtype="float32", window=50),
    "float16": Scene((130, 4, -1), 4, dtype="float16"),
    "odd heads": Scene((300, 4), 4, dim=24, heads=3),
}
CAUSAL = [
    x for x, scene in SCENES.items() if scene.mask is None and x not in ("odd heads", "float16")
]


def block_of(scene, rng):
    """Return one row's `[T, M]` view of its block, and the depth of each query."""
    if scene.mask is None:
        return np.tri(scene.count, dtype=bool), np.arange(scene.count)
    if scene.mask != "tree":
        share = 1 if scene.mask == "two-way" else 0.5
        return rng.random((scene.count, scene.block)) < share, np.arange(scene.count)
    seen = np.eye(scene.block, dtype=bool)
    for node in range(1, scene.block):
        seen[node] |= seen[rng.integers(node)]
    return seen[-scene.count :], seen[-scene.count :].sum(axis=1) - 1


def make(scene, nan_before_window=True, nan_in_dead_pages=False):
    """Return the arguments, and the outputs of busy rows. Keys that no query sees are NaN."""
    rng, rows, places = np.random.default_rng(0), len(scene.lengths), scene.width * scene.page

    def normal(*shape, scale=1.0):
        return (scale * rng.standard_normal(shape)).astype(jnp.dtype(scene.dtype)).astype(float)

    queries = normal(rows, scene.heads, scene.group, scene.count, scene.dim, scale=scene.dim**-0.5)
    pages = normal(1 + rows * scene.width, scene.page, 2 * scene.heads, scene.dim)
    pages[:, :, :: 1 if nan_in_dead_pages else 2] = np.nan
    tables = 1 + rng.permutation(rows * scene.width).reshape(rows, -1)
    masks, depths = map(np.array, zip(*(block_of(scene, rng) for _ in range(rows)), strict=True))
    positions, expected = np.array(scene.lengths)[:, None] + depths, []
    for row, length in enumerate(scene.lengths):
        if length < 0:
            tables[row] = 0
            continue
        seen = np.hstack([np.ones((scene.count, length), bool), masks[row]])[:, :places]
        for query, position in enumerate(positions[row] if scene.window else ()):
            hidden = max(position - scene.window + 1, 0)
            seen[query, : hidden if scene.mask is None else min(hidden, length)] = False
        first, end = min(seen.any(axis=0).argmax(), length), seen.shape[1]
        keys, values = normal(2, places, scene.heads, scene.dim)
        # The edges of each view weigh most, so that being off by one key shows.
        for query, view in enumerate(seen):
            edges = np.flatnonzero(np.diff(view, prepend=False, append=False))
            for place in {*edges[[0, -1]], *(edges[[0, -1]] - 1)} & {*range(end)}:
                keys[place] = 4 * queries[row, :, 0, query]
        scores = np.einsum("ngtd,snd->ngts", queries[row], keys[:end])
        weights = np.where(seen, np.exp(scores), 0)
        weights /= weights.sum(axis=-1, keepdims=True)
        expected.append(np.einsum("ngts,snd->ngtd", weights, values[:end]))

        unseen = np.append(~seen.any(axis=0), np.ones(places - end, bool))
        unseen[:first] = nan_before_window
        keys[unseen] = np.nan
        stored = np.stack([keys, values], axis=2).reshape(scene.width, *pages.shape[1:])
        live = slice(first // scene.page, -(-end // scene.page))
        pages[tables[row, live]] = stored[live]
        tables[row, live.stop :] = 0
    integers = (np.array(x, np.int32) for x in (tables, scene.lengths, positions))
    visible = Visibility(*integers, masks if scene.mask else None)
    return (queries.astype("f4"), pages.astype(jnp.dtype(scene.dtype)), visible), expected


def assert_matches(scene, out, expected):
    out = np.asarray(out)
    assert out.dtype == np.float32 and np.isfinite(out).all()
    tolerance = 1e-5 if scene.dtype == "float32" else 2e-2
    busy = out[np.array(scene.lengths) >= 0]
    np.testing.assert_allclose(busy, np.reshape(expected, busy.shape), atol=tolerance)


def traced(scene, arguments, implementation, interpret=True):
    options = {"implementation": implementation, "interpret": interpret}
    return jax.jit(partial(paged_attention, window=scene.window, **options)).trace(*arguments)


def run(program, arguments):
    return program.lower().compile()(*arguments)


@pytest.mark.parametrize("form", [xla.together, xla.row_by_row, xla.in_branches])
@pytest.mark.parametrize(
    "name",
    tiered(
        SCENES,
        quick=["chain in a window", "tree level in a window"],
        slow=["step", "two-way block", "block past the table", "float32"],
    ),
)
def test_xla(name, form):
    scene = SCENES[name]
    arguments, expected = make(scene)
    assert_matches(scene, jax.jit(partial(form, window=scene.window))(*arguments), expected)


@pytest.mark.parametrize(
    ("name", "most_steps"),
    tiered(
        [(name, steps) for name in SCENES for steps in (16, 2)],
        quick=[("chain", 16), ("tree level in a window", 2)],
        slow=[("step", 2), ("block past the table", 16), ("one page", 16)],
    ),
)
def test_xla_on_a_gpu_takes_several_steps_and_loops_only_past_the_last(
    name, most_steps, monkeypatch
):
    monkeypatch.setattr(xla, "KEYS_AT_ONCE", 48)
    monkeypatch.setattr(xla, "SCRATCH_BYTES", 0)
    monkeypatch.setattr(xla, "POOL_OVER_SCRATCH", 2**20)
    monkeypatch.setattr(branches, "MOST_STEPS", most_steps)
    scene = SCENES[name]
    arguments, expected = make(scene)
    program = jax.jit(partial(xla.in_branches, window=scene.window)).trace(*arguments)
    step = -(-48 // scene.page)
    loops = arguments[2].most_pages(scene.page, scene.window) > most_steps * step
    assert ("while" in str(program.jaxpr)) == loops
    assert_matches(scene, run(program, arguments), expected)


def test_xla_hides_every_key_from_an_idle_row():
    scene = Scene((5, -1), 2, "two-way", 2, width=1)
    arguments, expected = make(scene)
    assert_matches(scene, jax.jit(paged_attention)(*arguments), expected)


def test_xla_takes_the_bits_of_bfloat16():
    scene = SCENES["chain"]
    (queries, pages, visible), expected = make(scene)
    out = jax.jit(paged_attention)(queries, pages.view(np.uint16), visible)
    assert_matches(scene, out, expected)


def check_gpu(name, monkeypatch, capability=cards.HOPPER):
    """Dead pages hold NaN values too, which would spoil the output if the kernel read them."""
    scene = SCENES[name]
    chunks = -(-scene.group * scene.count // gpu.QUERIES)
    blocks = len(scene.lengths) * scene.heads * chunks * scene.splits
    monkeypatch.setattr(gpu, "BLOCKS_ON_A_CORE", 1)
    monkeypatch.setattr(cards, "current", lambda: cards.Card(capability, cores=blocks))
    taken = name not in ("float32", "odd heads")
    arguments, expected = make(scene, nan_in_dead_pages=taken)
    program = traced(scene, arguments, "gpu")
    assert ("paged_attention_gpu" in str(program.jaxpr)) == taken
    assert_matches(scene, run(program, arguments), expected)


@pytest.mark.wheel
@pytest.mark.parametrize("major", tiered([8, 9], quick=[8], slow=[9]))
def test_gpu_with_a_mask_a_window_and_splits(monkeypatch, major):
    check_gpu("tree level in a window", monkeypatch, (major, 0))


@pytest.mark.parametrize("name", tiered(SCENES, slow=["wide heads", "many splits", "float16"]))
def test_gpu_without_hoppers_instructions(name, monkeypatch):
    """With wide heads, this card's shared memory holds a single tile."""
    check_gpu(name, monkeypatch, cards.ADA)


@pytest.mark.parametrize(
    "name",
    tiered(
        [name for name in SCENES if name != "tree level in a window"],
        slow=["step", "prefill", "two-way block", "block past the table", "float32"],
    ),
)
def test_gpu(name, monkeypatch):
    check_gpu(name, monkeypatch)


@pytest.mark.parametrize(
    ("rows", "context", "blocks"), [(1, 16_384, 264), (1, 200, 32), (64, 16_384, 512)]
)
def test_gpu_splits_keys_until_the_chip_is_full(rows, context, blocks):
    tiling = gpu._tiling(cards.H100, rows * 8, 4, context)
    assert rows * 8 * tiling.chunks * tiling.splits == blocks


@pytest.mark.parametrize(
    "name", tiered(SCENES, quick=["chain in a window"], slow=["step", "tree", "odd heads"])
)
def test_tpu_arguments(name):
    """JAX's reference function stands in for its kernel."""
    scene, taken = SCENES[name], name in CAUSAL
    arguments, expected = make(scene, nan_before_window=not taken, nan_in_dead_pages=taken)
    program = traced(scene, arguments, "tpu")
    assert ("pure_callback" in str(program.jaxpr)) == taken
    assert_matches(scene, run(program, arguments), expected)


@pytest.fixture
def ragged_kernel_on_cpu(monkeypatch):
    """Pallas's generic interpreter runs JAX's kernel, once two things that it lacks are added."""
    call = pl.pallas_call

    def store(ref, value, mask):
        ref[...] = jnp.where(mask, value, ref[...])

    def interpreted(kernel, grid_spec, **options):
        """The kernel carries its fourth input between steps, as only scratch memory does here."""

        def body(*refs):
            *refs, carried = refs
            first = pl.program_id(0) + pl.program_id(1) == 0
            carried[...] = jnp.where(first, refs[3][...], carried[...])
            kernel(*refs[:3], carried, *refs[4:])

        grid_spec.scratch_shapes = (*grid_spec.scratch_shapes, pltpu.SMEM((2,), jnp.int32))
        return call(body, grid_spec=grid_spec, interpret=True, **options)

    monkeypatch.setattr(pltpu, "store", store)
    monkeypatch.setattr(pl, "pallas_call", interpreted)
    # Without its own `jit`, it leaves no altered trace in a cache.
    monkeypatch.setattr(tpu, "ragged_paged_attention", tpu.ragged_paged_attention.__wrapped__)
    monkeypatch.setattr(tpu, "MOST_PAGES", 4)


@pytest.mark.parametrize("name", tiered(CAUSAL, slow=["step", "prefill"]))
def test_tpu_kernel(name, ragged_kernel_on_cpu):
    scene = SCENES[name]
    arguments, expected = make(scene, nan_before_window=False, nan_in_dead_pages=True)
    assert_matches(scene, run(traced(scene, arguments, "tpu", False), arguments), expected)


@pytest.mark.parametrize(
    ("implementation", "spoiled"),
    tiered([("xla", 1), ("gpu", 1), ("tpu", 3)], slow=[("gpu", 1), ("tpu", 3)]),
)
def test_nan_key_of_the_last_query(implementation, spoiled, request):
    """It reaches that query alone, except in JAX's TPU kernel, which adds its mask."""
    if implementation == "tpu":
        request.getfixturevalue("ragged_kernel_on_cpu")
    scene = Scene((70,), 3, width=5)
    arguments, _ = make(scene)
    _, pages, visible = arguments
    pages[visible.page_tables[0, 72 // 16], 72 % 16, 0] = np.nan
    out = run(traced(scene, arguments, implementation, implementation == "gpu"), arguments)
    assert np.isnan(out).any(axis=(0, 1, 2, 4)).tolist() == [i >= 3 - spoiled for i in range(3)]


def test_tpu_leaves_a_huge_table_to_xla_unless_a_window_narrows_it():
    example = cases.case("", cases.Heads(1, 1, 128), [300_000], 1)
    _, pages, visible = jax.eval_shape(example.arguments)
    assert "too long" in tpu.refusal(pages, visible, None)
    assert tpu.refusal(pages, visible, 4096) is None


def test_tpu_takes_rows_in_groups_whose_tables_fit(monkeypatch):
    monkeypatch.setattr(tpu, "TABLE_BYTES", 4 * 8 * 128)
    scene = Scene((*range(0, 40, 4), -1), 2, width=3)
    arguments, expected = make(scene, nan_before_window=False)
    program = traced(scene, arguments, "tpu")
    assert "i32[8,3]" in str(program.jaxpr)
    assert_matches(scene, run(program, arguments), expected)


@pytest.mark.slow
@pytest.mark.wheel
@pytest.mark.parametrize(
    ("implementation", "name", "platform", "call"),
    [
        ("gpu", "tree level in a window", "cuda", "@mosaic_gpu"),
        ("gpu", "prefill", "cuda", "@mosaic_gpu"),
        ("gpu", "step", "cuda", "@mosaic_gpu"),
        ("gpu", "tree", "cuda", "@mosaic_gpu"),
        ("tpu", "chain in a window", "tpu", "@tpu_custom_call"),
    ],
)
def test_lowers(implementation, name, platform, call):
    # JAX's TPU kernel asks which generation it is lowered for.
    chip = AbstractDevice("TPU v5 lite", 1, "tpu") if platform == "tpu" else None
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=chip)):
        program = traced(SCENES[name], make(SCENES[name])[0], implementation, interpret=False)
        assert program.lower(lowering_platforms=(platform,)).as_text().count(call) == 1


CASES = {case.name: case for case in [*cases.checked("gpu"), *cases.timed(tiny=True)]}


@pytest.mark.parametrize("implementation", ["gpu", "tpu"])
@pytest.mark.parametrize("name", tiered(CASES, slow=[cases.timed(tiny=True)[0].name]))
def test_cases_agree_with_xla(name, implementation):
    case = CASES[name]
    arguments = case.arguments()
    expected = jax.jit(case.op)(*arguments)
    out = jax.jit(partial(case.op, implementation=implementation, interpret=True))(*arguments)
    np.testing.assert_allclose(out, expected, atol=case.tolerance * np.abs(expected).max())


@pytest.mark.parametrize("window", tiered([None, 200], quick=[200], slow=[None]))
def test_rows_with_a_common_prefix_equal_the_same_rows_with_pages_of_their_own(window):
    rng, lengths = np.random.default_rng(0), np.array([-1, 420, 400, 450], np.int32)
    pages = rng.standard_normal((129, 16, 4, 8), np.float32)
    own = np.arange(1, 129, dtype=np.int32).reshape(4, 32)
    pages[own[2:, :25]] = pages[own[1, :25]]
    shared = np.where(np.arange(32) < 25, own[1], own) * (lengths >= 0)[:, None]
    queries, positions = rng.standard_normal((4, 2, 3, 2, 8), np.float32), lengths[:, None] + [0, 1]
    run = jax.jit(partial(xla.row_by_row, window=window))
    ours, apart = (run(queries, pages, Visibility(x, lengths, positions)) for x in (shared, own))
    np.testing.assert_allclose(ours[1:], apart[1:], atol=1e-5)
    found = jax.jit(lambda x: xla._common_prefix(queries, jax.numpy.array(pages), x, window)[0])
    assert [found(Visibility(x, lengths, positions)) for x in (shared, own)] == [384, 0]
