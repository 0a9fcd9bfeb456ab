import doctest
import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import latent_ood as lo
from latent_ood.kernels.knn import Index, device, index, sketch
from latent_ood.kernels.rows import unit_rows

KS = (1, 10, 100)


def assert_exact(queries, reference, ks=KS, **options):
    pairs = cdist(reference if queries is None else queries, reference)
    if queries is None:
        np.fill_diagonal(pairs, np.inf)
    truth = np.sort(pairs, 1)[:, np.array(ks) - 1]
    found = lo.kth_neighbor_distance(queries, reference, ks, **options)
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
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("on_devices", [False, True])
def test_matches_float64_differences(shape, dtype, on_devices):
    points = SHAPES[shape](np.random.default_rng(0)).astype(dtype)
    options = {"devices": jax.devices(), "block_size": 192} if on_devices else {}
    assert_exact(points[:200], points[200:], **options)
    assert_exact(None, points[200:], **options)


@pytest.mark.parametrize("seed", range(16))
def test_pruning_by_sketches_loses_no_neighbour(seed, monkeypatch):
    """Latents with a steep spectrum, from loose to collapsed, with duplicates and far-off queries."""
    rng, kept, within_reach = np.random.default_rng(seed), [], sketch.within_reach
    width, spread = rng.integers(64, 130), 10.0 ** -(seed % 4 * 2 + 0.5)
    mixing = rng.normal(size=(width, width)) / np.arange(1, width + 1)[:, None] ** rng.uniform(1, 2)
    points = (
        rng.normal(size=(12, width))[rng.integers(12, size=2800)] + spread * rng.normal(size=(2800, width))
    ) @ mixing
    points[:5], points[5:25] = 3 * rng.normal(size=(5, width)), points[-20:]
    points = (points * 10.0 ** rng.integers(-6, 7) + (seed % 3 == 0) * np.abs(points).max()).astype("fd"[seed // 8])
    monkeypatch.setattr(sketch, "within_reach", lambda *args: kept.append(within_reach(*args)) or kept[-1].copy())
    monkeypatch.setattr(sketch, "is_worthwhile", lambda *args: True)
    assert_exact(points[:600], points[600:], KS[: 1 + seed % 3])
    assert kept and (seed % 3 == 0 or np.mean(kept) < 0.9)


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
def test_block_size_does_not_change_the_answer(block_size):
    points = clusters(np.random.default_rng(1), 330, 1e-3).astype(np.float32)
    assert_exact(points[:30], points[30:], block_size=block_size)


@pytest.mark.parametrize("seed", range(4))
def test_random_sizes(seed):
    rng = np.random.default_rng(seed)
    count, width = rng.integers(2, 3000), rng.integers(1, 20)
    points = rng.normal(size=(count + rng.integers(1, 40), width)).astype(np.float32)
    assert_exact(points[count:], points[:count], (int(count), 1, int(rng.integers(1, count))))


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
    before = device.add_block._cache_size()
    lo.kth_neighbor_distance(points[:590], points[590:], 3, devices=jax.devices())
    assert device.add_block._cache_size() == before


def test_the_program_for_a_gpu_keeps_float32_and_sorts_no_whole_row():
    def shaped(*shape, dtype=np.float32):
        return jax.ShapeDtypeStruct(shape, dtype)

    best = shaped(4096, 56), shaped(4096, 56, dtype=np.int32)
    arguments = best, shaped(4096, 512), shaped(16384, 512), shaped(512), 0, 1, device.DeviceReference.precision
    text = device.add_block.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert "precision = [HIGHEST, HIGHEST]" in text and not re.search("callback|infeed|outfeed|stablehlo.sort", text)
    sorted_widths = [int(width) for width in re.findall(r"top_k.*?tensor<4096x(\d+)xf32>", text)]
    assert len(sorted_widths) == 3 and max(sorted_widths) < 1000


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


def test_docstring_example():
    assert doctest.testmod(index) == (0, 1)
