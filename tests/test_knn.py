import re
import tracemalloc
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import lowered_for_cuda
from scipy.spatial.distance import cdist

import latent_ood as lo
from latent_ood.api import distances
from latent_ood.detectors.scoring import fit_state
from latent_ood.kernels.knn import Index, codes, device, groups, index, products, pruned, sketch, transfers
from latent_ood.kernels.rows import unit_rows

KS = (1, 10, 100)
SLOPES = jax.jit(jax.grad(lambda q, r: lo.kth_neighbor_distance(q, r, 1).sum(), (0, 1)))

traced = jax.jit(lo.kth_neighbor_distance, static_argnames=("k", "block_size"))


def assert_exact(queries, reference, ks=KS, search=lo.kth_neighbor_distance, **options):
    pairs = cdist(reference if queries is None else queries, reference)
    if queries is None:
        np.fill_diagonal(pairs, np.inf)
    truth = np.sort(pairs, 1)[:, np.array(ks) - 1]
    found = search(queries, reference, ks, **options)
    # No absolute tolerance: it would pass anything at all for the tightest clusters.
    np.testing.assert_allclose(found, truth, rtol=1e-4, atol=0)


def clusters(rng, count, spread, number=5):
    return rng.normal(size=(number, 48))[rng.integers(number, size=count)] + spread * rng.normal(size=(count, 48))


SHAPES = {
    "isotropic": lambda rng: rng.normal(size=(900, 48)),
    "collapsed": lambda rng: unit_rows(clusters(rng, 900, 1e-4)),
    "collapsed to rounding": lambda rng: unit_rows(clusters(rng, 900, 1e-7)),
    "many small clusters": lambda rng: clusters(rng, 900, 1e-4, number=70),
    "duplicates": lambda rng: clusters(rng, 900, 0, number=40),
    "all equal": lambda rng: np.full((900, 48), 0.3),
    "far from the origin": lambda rng: 1e4 + rng.normal(size=(900, 48)),
    "mixed scales": lambda rng: rng.normal(size=(900, 48)) * 10 ** rng.uniform(-4, 4, (900, 1)),
    "ties": lambda rng: rng.integers(2, size=(900, 48)),
    "huge": lambda rng: 1e30 * rng.normal(size=(900, 48)),
    "one huge row": lambda rng: rng.normal(size=(900, 48)) * np.where(np.arange(900) == 500, 1e20, 1)[:, None],
    "tiny": lambda rng: 1e-30 * rng.normal(size=(900, 48)),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("path", "dtype"), [("host", "f"), ("host", "d"), ("devices", "f"), ("devices", "d"), ("jit", "f")]
)
@pytest.mark.slow
def test_matches_float64_differences(shape, path, dtype):
    points = SHAPES[shape](np.random.default_rng(0)).astype(dtype)
    options = {"host": {}, "devices": {"devices": jax.devices(), "block_size": 192}, "jit": {"search": traced}}[path]
    assert_exact(points[:200], points[200:], **options)
    assert_exact(None, points[200:], **options)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
def test_products_in_bfloat16_lose_no_neighbour(shape):
    def search(queries, reference, ks):
        return device.search(queries, reference, ks, products.Plan(2048, in_bfloat16=True))[0]

    points = SHAPES[shape](np.random.default_rng(0)).astype(np.float32)
    assert_exact(points[:200], points[200:], search=search)


@pytest.mark.parametrize("width", [1, 3, 300])
def test_products_in_bfloat16_round_within_their_bound(width):
    # Just under a tie in both parts, and all of one sign, so that the errors add up.
    worst = np.full((1, width), 1 + 2.0**-8 - 2.0**-17 - 2.0**-23, np.float32)
    rows = np.concatenate([worst, np.random.default_rng(0).uniform(1, 2, (500, width)).astype(np.float32)])
    found, exact = jax.jit(products.products, static_argnums=2)(rows, rows, True), rows.astype(float)
    sizes = np.linalg.norm(exact, axis=1)
    errors = 2 * np.abs(np.asarray(found, float) - exact @ exact.T) / (2.0**-24 * np.square(sizes + sizes[:, None]))
    assert 100 < errors.max() < products.rounded_terms(width, True)


def test_a_gpus_products_fit_a_share_of_its_memory():
    card = SimpleNamespace(platform="gpu", compute_capability="9.0", memory_stats=lambda: {"bytes_limit": 2**34})
    for count in (10**3, 10**5, 10**7):
        rows, queries, in_bfloat16, _ = products.plan_for(card, (count, 512), None)
        assert in_bfloat16 and 2**28 < 4 * queries * min(rows, count) <= 2**30
    card.compute_capability = "7.5"
    assert products.plan_for(card, (10**7, 512), 500) == products.Plan(500, 1024)


@pytest.mark.parametrize(
    ("bound", "seed"), [*(("by_sketches", seed) for seed in range(16)), *(("by_codes", seed) for seed in (0, 1, 7, 10))]
)
def test_pruning_loses_no_neighbour(bound, seed, monkeypatch):
    """Latents with a steep spectrum, from loose to collapsed, with duplicates and far-off queries."""
    rng, kept, real = np.random.default_rng(seed), [], getattr(pruned, bound)
    width, spread = rng.integers(64, 130), 10.0 ** -(seed % 4 * 2 + 0.5)
    mixing = rng.normal(size=(width, width)) / np.arange(1, width + 1)[:, None] ** rng.uniform(1, 2)
    points = (
        rng.normal(size=(12, width))[rng.integers(12, size=2800)] + spread * rng.normal(size=(2800, width))
    ) @ mixing
    points[:5], points[5:25] = 3 * rng.normal(size=(5, width)), points[-20:]
    points = (points * 10.0 ** rng.integers(-6, 7) + (seed % 3 == 0) * np.abs(points).max()).astype("fd"[seed // 8])
    monkeypatch.setattr(pruned, bound, lambda *args: (rows := real(*args), kept.extend(rows))[0])
    monkeypatch.setattr(sketch, "is_worthwhile", lambda *args: bound == "by_sketches")
    monkeypatch.setattr(codes, "may_pay", lambda *args: True)
    monkeypatch.setattr(pruned, "are_codes_worthwhile", lambda *args: True)
    assert_exact(
        points[:600],
        points[600:],
        (1, 10, 100 if bound == "by_sketches" else 30)[: 1 + seed % 3],
        block_size=50 if seed % 5 == 0 else None,
    )
    assert kept and (seed % 3 == 0 or np.mean(list(map(len, kept))) < 0.9 * 2200)


@pytest.mark.parametrize("spread", [1e-4, 0.3])
def test_cells_keep_every_row_within_a_radius_and_few_others(spread):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(20, 6))[rng.integers(20, size=5000)] + spread * rng.normal(size=(5000, 6))
    queries, reference = np.split(np.column_stack([points, np.ones(5000)]).astype(np.float32), [3000])
    centers, batches = groups.similar_groups(queries, 1000)
    cells, shares = groups.Cells(centers, reference), []
    assert sorted(np.concatenate([batch.queries for batch in batches])) == list(range(3000))
    for batch in batches:
        pairs = cdist(own := queries[batch.queries], reference)
        radii = np.sort(pairs)[:, 4]
        marks = cells.reached(batch, cells.closeness(batch), own, radii.astype(np.float32))
        assert marks[batch.owners][pairs <= radii[:, None]].all()
        shares.append(marks.mean())
    assert np.mean(shares) < 0.25


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape not in ("huge", "one huge row")])
def test_codes_keep_every_row_within_reach(shape, monkeypatch):
    """A query at a time, so that no other covers for it. Those that are left out are rescaled before any search."""
    monkeypatch.setattr(codes, "_ROWS", 250)
    queries, reference = np.split(SHAPES[shape](np.random.default_rng(0)).astype(np.float32), [299])
    squares = cdist(queries, reference, "sqeuclidean")
    reach, parts = np.sort(squares)[:, 4], [slice(row, row + 1) for row in range(len(queries))]
    marks = codes.Codes(reference, reference.mean(0)).reached(queries, reach.astype(np.float32), parts)
    assert marks[squares <= reach[:, None]].all()
    assert shape not in ("isotropic", "far from the origin") or marks.sum(1).mean() < 10


def test_codes_are_taken_for_groups_with_common_neighbours_but_not_after_a_fork(monkeypatch):
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((4700, 512), np.float32)
    grouped = noise + 0.5 * rng.standard_normal((8, 512), np.float32)[rng.integers(8, size=4700)]
    monkeypatch.setattr(codes, "_LEAST_WORK", 1)
    monkeypatch.setattr(codes, "_multiplies_bytes", lambda: True)
    monkeypatch.setattr(sketch, "is_worthwhile", lambda *args: False)

    def takes_codes(points):
        searched = Index(points[1100:])
        with jax.numpy_rank_promotion("raise"):
            found = jax.jit(lambda: searched.search(points[:1100], [3])[0])()  # constants, inside another's trace
        np.testing.assert_allclose(found[:20, 0], np.sort(cdist(points[:20], points[1100:]))[:, 2], rtol=1e-5)
        return "_codes" in vars(searched._on_host)

    assert takes_codes(grouped) and not takes_codes(noise)
    monkeypatch.setattr("latent_ood.devices._jax_process", -1)
    assert not takes_codes(grouped)


def test_only_a_steep_spectrum_is_worth_sketching():
    points = np.random.default_rng(0).standard_normal((3000, 128), np.float32)
    for rows, expected in ((points, False), (points / np.arange(1, 129), True)):
        assert sketch.is_worthwhile(sketch.fit_basis(rows[99:]), rows[:99], rows[99:], 10) == expected


def test_a_memory_mapped_reference_is_never_copied_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("latent_ood.kernels.rows._MOST_COPIED_BYTES", 2**20)
    monkeypatch.setattr("latent_ood.parallel.usable_cores", lambda: 2)
    points = np.random.default_rng(0).random((250_120, 64), np.float32).astype(np.float16)
    np.save(tmp_path / "reference.npy", points[120:])
    tracemalloc.start()
    detector = lo.fit_detector("knn", np.load(tmp_path / "reference.npy", mmap_mode="r"), calibration=points[:100], k=3)
    detector.save(tmp_path / "detector")
    found, peak = lo.load_detector(tmp_path / "detector").score(points[100:120]), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    units = points / np.linalg.norm(points.astype(float), axis=1, keepdims=True)
    np.testing.assert_allclose(found, np.sort(cdist(units[100:120], units[120:]))[:, 2], rtol=1e-4)
    assert peak < 32e6  # half the reference in float32


def test_an_index_names_the_neighbours():
    queries, reference = np.split(np.random.default_rng(0).normal(size=(700, 9)), [50])
    np.testing.assert_array_equal(
        Index(reference).search(queries, (1, 7))[1], cdist(queries, reference).argsort(1)[:, [0, 6]]
    )


def test_the_collapsed_case_defeats_a_plain_product():
    points = SHAPES["collapsed"](np.random.default_rng(0)).astype(np.float32)
    plain = np.sqrt(np.maximum(2 - 2 * points[:200] @ points[200:].T, 0)).min(1)
    assert np.abs(plain - cdist(points[:200], points[200:]).min(1)).max() > 1e-5


@pytest.mark.parametrize("block_size", [7, 100, 256])
@pytest.mark.parametrize("search", [lo.kth_neighbor_distance, traced], ids=["host", "jit"])
def test_block_size_does_not_change_the_answer(search, block_size):
    points = clusters(np.random.default_rng(1), 330, 1e-3).astype(np.float32)
    assert_exact(points[:30], points[30:], search=search, block_size=block_size)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("search", [lo.kth_neighbor_distance, traced], ids=["host", "jit"])
@pytest.mark.slow
def test_random_sizes(search, seed):
    rng = np.random.default_rng(seed)
    count, width = rng.integers(2, 3000), rng.integers(1, 20)
    points = rng.normal(size=(count + rng.integers(1, 40), width)).astype(np.float32)
    assert_exact(points[count:], points[:count], (int(count), 1, int(rng.integers(1, count))), search)


def test_leaves_out_by_index_so_duplicates_count():
    points = [[0.0], [0.0], [3.0]]
    assert lo.kth_neighbor_distance(None, points, (1, 2)).tolist() == [[0, 3], [0, 3], [3, 3]]


def test_result_shapes_and_input_types():
    reference = np.arange(12, dtype=np.uint8).reshape(6, 2)
    assert lo.kth_neighbor_distance(reference[:3], reference, np.int64(2)).shape == (3,)
    assert lo.kth_neighbor_distance(reference[:3], reference, (2,)).shape == (3, 1)
    assert lo.kth_neighbor_distance(reference[:0], reference, (1, 2)).shape == (0, 2)
    half = jnp.asarray(reference, jnp.bfloat16)
    np.testing.assert_allclose(lo.kth_neighbor_distance(None, half, 1), np.sqrt(8), rtol=1e-6)


def test_similar_sizes_share_compiled_code():
    points = np.random.default_rng(0).normal(size=(3000, 5)).astype(np.float32)
    lo.kth_neighbor_distance(points[:600], points[600:], 3, devices=jax.devices())
    before = device.search.alone._cache_size()
    lo.kth_neighbor_distance(points[:590], points[600:], 3, devices=jax.devices())
    assert device.search.alone._cache_size() == before


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


@pytest.mark.parametrize("k", [1, 50, 962, 1000])
@pytest.mark.parametrize("count", [10_000, 1_000_000])
def test_the_program_for_a_gpu_keeps_float32_stays_there_and_sorts_no_whole_row(k, count, monkeypatch):
    monkeypatch.setenv("LATENT_OOD_SCORING", "device")
    text = lowered_for_cuda(lambda q, r: lo.kth_neighbor_distance(q, r, k), shaped(10_000, 512), shaped(count, 512))
    assert "stablehlo.sort" not in text
    sorted_widths = [int(width) for width in re.findall(r"top_k.*?tensor<\d+x(\d+)xf32>", text)]
    assert sorted_widths and max(sorted_widths) < min(count, 16_384) / (2.5 if k > 50 else 6)


def test_the_program_for_a_cpu_selects_without_sorting():
    compiled = jax.jit(partial(lo.kth_neighbor_distance, k=20)).lower(shaped(100, 8), shaped(3000, 8)).compile()
    assert max(map(int, re.findall(r"f32\[100,(\d+)\].* sort\(", compiled.as_text())), default=0) < 20


@pytest.mark.slow
def test_memory_follows_the_block_size_and_not_the_reference():
    def temporary_bytes(count, block_size, stack=()):
        search = partial(lo.kth_neighbor_distance, k=10, block_size=block_size)
        compiled = jax.jit(jax.vmap(search) if stack else search).lower(
            shaped(*stack, 2048, 64), shaped(*stack, count, 64)
        )
        return compiled.compile().memory_analysis().temp_size_in_bytes

    small = temporary_bytes(2**14, 1024)
    assert temporary_bytes(2**20, 1024) < 1.2 * small < temporary_bytes(2**14, 8192) / 2
    assert temporary_bytes(2**14, 1024, (16,)) < small + 4 * 16 * 2048 * 64 * 4  # a few copies of the queries


def test_memory_under_grad_does_not_grow_with_the_ranks():
    def total(queries, reference):
        return lo.kth_neighbor_distance(queries, reference, range(1, 101), block_size=1024).sum()

    compiled = jax.jit(jax.grad(total)).lower(shaped(2048, 256), shaped(3000, 256)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2048 * 100 * 256 * 4 / 4


def test_ordinary_wide_rows_are_proven_by_products():
    """With copies of each reference row, or many neighbours within the rounding."""
    rng = np.random.default_rng(0)
    rows = unit_rows(rng.normal(size=(4, 2048))[rng.integers(4, size=2064)] + 0.2 * rng.normal(size=(2064, 2048)))
    queries, reference = np.split(rows.astype(np.float32), [64])
    attempt = jax.jit(device._attempt, static_argnums=(0, 1))
    plan = products.Plan(4096)
    assert attempt((1,), plan, reference[:200].repeat(10, 0), reference.mean(0), None, queries)[1].all()
    assert attempt((50,), plan, reference, reference.mean(0), 0, queries)[1].all()


@pytest.mark.parametrize("scale", [1e-50, 1e40])
def test_in_64_bit_mode_beyond_the_range_of_float32(scale):
    queries, reference = np.split(scale * np.random.default_rng(0).normal(size=(410, 5)), [10])
    with jax.enable_x64(True):
        assert_exact(queries, reference, (2,), traced)


def test_many_queries_in_tight_clusters_and_among_wide_ties(monkeypatch):
    """More than one product, pool and round hold; the ties are beyond any proof, so they go by differences."""
    monkeypatch.setattr(transfers, "plan_for", lambda *_: products.Plan(4096, queries=100))
    monkeypatch.setattr(device, "_POOLED", 250)
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(12, 400))
    tight = centers[rng.integers(6, size=900)] + 1e-4 * rng.normal(size=(900, 400))
    queries = np.concatenate([tight[:400], centers[6:][rng.integers(6, size=203)] + rng.normal(size=(203, 400))])
    reference = np.concatenate([tight[400:], centers[6:].repeat(200, 0)])
    assert_exact(rng.permutation(queries).astype("f"), reference.astype("f"), (1, 20), search=traced)


def test_a_reference_too_large_for_the_devices_passes_through_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(transfers, "_MOST_MAPPED_BYTES", 60 * 48 * 4)
    points = SHAPES["collapsed"](np.random.default_rng(0)).astype(np.float32)
    np.save(tmp_path / "rows.npy", points[600:])
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    assert_exact(points[:50], rows, devices=jax.devices())
    found, nearest = Index(rows, devices=jax.devices()).search(points[:50], KS)
    np.testing.assert_allclose(np.linalg.norm(points[:50, None] - rows[nearest], axis=2), found, rtol=1e-5)


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_under_vmap(axes):
    stack = np.stack([SHAPES["collapsed"](np.random.default_rng(seed))[:90] for seed in range(3)]).astype(np.float32)
    pair = [part if axis == 0 else part[0] for part, axis in zip(np.split(stack, [20], 1), axes, strict=True)]
    found = jax.vmap(lambda q, r: lo.kth_neighbor_distance(q, r, (1, 4)), axes)(*pair)
    for own, q, r in zip(found, *(np.broadcast_to(x, (3, *x.shape[-2:])) for x in pair), strict=True):
        np.testing.assert_allclose(own, np.sort(cdist(q, r))[:, [0, 3]], rtol=1e-4)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_the_slope_points_away_from_the_neighbour_and_is_zero_on_it(scale):
    queries, reference = np.split((scale * np.random.default_rng(0).normal(size=(60, 5))).astype(np.float32), [10])
    queries[0] = reference[7]
    nearest = cdist(queries, reference).argmin(1)
    away = queries.astype(float) - reference[nearest]
    away[1:] /= np.linalg.norm(away[1:], axis=1, keepdims=True)
    pulled = np.zeros(reference.shape)
    np.add.at(pulled, nearest, -away)
    for found, expected in zip(SLOPES(queries, reference), (away, pulled), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_an_argument_that_jit_does_not_trace_is_still_checked():
    good, bad = np.ones((2, 5, 3), np.float32)
    bad[2, 1] = np.nan
    with pytest.raises(lo.InputError, match="reference has NaN or infinity in row 2"):
        jax.jit(lambda queries: lo.kth_neighbor_distance(queries, bad, 1))(good)
    with pytest.raises(lo.InputError, match="queries has NaN or infinity in row 2"):
        jax.jit(lambda reference: lo.kth_neighbor_distance(bad, reference, 1))(good)


def test_a_traced_row_that_is_not_finite_is_infinitely_far_and_harms_no_other():
    queries, reference = np.split(np.random.default_rng(0).normal(size=(60, 5)).astype(np.float32), [10])
    expected = cdist(queries[2:], reference[2:]).min(1)
    queries[0, 1], queries[1, 2], reference[0, 0], reference[1, 3] = np.nan, np.inf, np.nan, -np.inf
    np.testing.assert_allclose(traced(queries, reference, 1), [np.inf, np.inf, *expected], rtol=1e-5)
    assert all(np.isfinite(slope).all() for slope in SLOPES(queries, reference))
    with pytest.raises(ValueError, match="make it static"):
        jax.jit(lo.kth_neighbor_distance)(queries, reference, 1)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_queries_are_searched_where_they_are(kind):
    queries, reference = np.split(SHAPES["collapsed"](np.random.default_rng(0)).astype(np.float32), [30])
    rows = jax.NamedSharding(jax.make_mesh((3,), ("rows",), (kind,)), jax.P("rows"))
    search, arguments = partial(lo.kth_neighbor_distance, k=1), (jax.device_put(queries, rows), reference)
    compiled = jax.jit(search).lower(*arguments).compile()
    assert not re.search("all-gather|all-reduce|all-to-all", compiled.as_text())
    for found in (compiled(*arguments), search(*arguments)):
        assert found.sharding.is_equivalent_to(rows, 1)
        np.testing.assert_allclose(found, cdist(queries, reference).min(1), rtol=1e-4)


def test_under_shard_map_and_with_devices_named_inside_jit():
    queries, reference = np.split(SHAPES["collapsed"](np.random.default_rng(0)).astype(np.float32), [30])
    search, mesh = partial(lo.kth_neighbor_distance, k=1, block_size=500), jax.sharding.Mesh(jax.devices(), "rows")
    by_hand = jax.shard_map(search, mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows"))
    for function in (by_hand, partial(search, devices=jax.devices())):
        found = jax.jit(function)(queries, reference)
        assert len(found.devices()) == 3
        np.testing.assert_allclose(found, cdist(queries, reference).min(1), rtol=1e-4)


@pytest.mark.parametrize("scoring", ["auto", "device"])
def test_jax_arrays_in_give_jax_arrays_out_on_their_device(scoring, monkeypatch):
    monkeypatch.setenv("LATENT_OOD_SCORING", scoring)
    monkeypatch.setattr(index, "_LEAST_DEVICE_WORK", 1)  # so that a search on devices takes all three
    calls = []
    real = device.checked_distances
    monkeypatch.setattr(device, "checked_distances", lambda *args: calls.append(args[0]) or real(*args))
    queries, reference = np.split(np.random.default_rng(0).normal(size=(60, 5)).astype(np.float32), [10])
    placed = partial(jax.device_put, device=jax.devices()[2])
    for pair in ((placed(queries), reference), (queries, placed(reference))):
        found = lo.kth_neighbor_distance(*pair, 1)
        assert found.devices() == {jax.devices()[2]}
        np.testing.assert_allclose(found, cdist(queries, reference).min(1), rtol=1e-5)
    assert [len(x.devices()) for x in calls] == [3, 3] * (scoring == "device")


@pytest.mark.parametrize("name", ["queries", "reference"])
@pytest.mark.parametrize("place", [np.asarray, jnp.asarray], ids=["host", "device"])
def test_float32_matrices_are_checked_by_the_search_itself(name, place, monkeypatch):
    monkeypatch.setenv("LATENT_OOD_SCORING", "device")
    queries, reference = np.split(np.random.default_rng(0).normal(size=(60, 5)).astype(np.float32), [10])
    given = {"queries": place(queries), "reference": place(reference)}
    with monkeypatch.context() as patch:
        patch.delattr(distances, "as_points")
        np.testing.assert_allclose(lo.kth_neighbor_distance(**given, k=1), cdist(queries, reference).min(1), rtol=1e-5)
    for value in (np.nan, -np.inf):
        spoiled = np.array(given[name])
        spoiled[7, 2] = value
        for others in (given, given | {"queries": given["queries"][:0]}):
            with pytest.raises(lo.InputError, match=f"{name} has NaN or infinity in row 7"):
                lo.kth_neighbor_distance(**others | {name: place(spoiled)}, k=1)


@pytest.mark.parametrize(
    ("queries", "k", "message"),
    [
        (np.zeros((2, 3)), 5, "k=5 is more than the 4 rows"),
        (None, 4, "3 other rows"),
        (np.zeros((2, 3)), 0, "whole number"),
        (np.zeros((2, 3)), 1.5, "whole number"),
        (np.zeros((2, 3)), (), "whole number"),
        (np.zeros((2, 4)), 1, "4 wide"),
        (np.zeros(3), 1, "shape"),
        (np.zeros((2, 3), complex), 1, "real numbers"),
        (np.full((1, 3), 3e38), 1, "no digits"),
        ([[0, 0, 0], [0, np.nan, 0]], 1, "row 1"),
    ],
)
def test_bad_arguments(queries, k, message):
    with pytest.raises(ValueError, match=message):
        lo.kth_neighbor_distance(queries, np.ones((4, 3)), k)


def test_unit_rows_keeps_a_zero_row():
    rows = np.array([[3e30, 4e30], [0, 0]], np.float32)
    np.testing.assert_allclose(unit_rows(rows), [[0.6, 0.8], [0, 0]], rtol=1e-6)


def test_layered_knn_takes_the_same_default_layer_in_a_compiled_fit(monkeypatch):
    features, inner = np.random.default_rng(0).random((2, 60, 4), np.float32)
    layers = {"inner": inner, "last": features}  # the last repeats the features
    on_host = fit_state("layered_knn", lo.Embedding(features, layers=layers))
    monkeypatch.setenv("LATENT_OOD_SCORING", "device")
    compiled = fit_state("layered_knn", lo.Embedding(jnp.asarray(features), layers=jax.device_put(layers)))
    assert compiled["layers"] == on_host["layers"] == ("features", "inner")
