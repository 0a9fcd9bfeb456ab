import doctest

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import latent_ood as lo
from latent_ood.kernels import knn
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
def test_matches_float64_differences(shape, dtype):
    points = SHAPES[shape](np.random.default_rng(0)).astype(dtype)
    assert_exact(points[:200], points[200:])
    assert_exact(None, points[200:])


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


def test_memory_follows_the_block_size_not_the_reference():
    def temporary_bytes(blocks):
        rows = (np.zeros((blocks * 512, 8), np.float32),)
        index = knn._build_index(rows, len(rows[0]), (rows[0][:1],), blocks)
        compiled = knn._search.lower((rows[0][:128],), rows, index, (10,)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(200) <= 1.1 * temporary_bytes(2)


def test_similar_sizes_share_compiled_code():
    points = np.random.default_rng(0).normal(size=(3000, 5)).astype(np.float32)
    lo.kth_neighbor_distance(points[:600], points[600:], 3)
    before = knn._search._cache_size()
    lo.kth_neighbor_distance(points[:590], points[590:], 3)
    assert knn._search._cache_size() == before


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
    assert doctest.testmod(knn) == (0, 1)
