"""Principal axes."""

from collections.abc import Callable

import numpy as np

from latent_ood.kernels.arrays import Array, double_precision, namespace, resolution
from latent_ood.kernels.moments import is_wide, scatter, typical_size

Choice = Callable[[Array], Array]  # from falling variances to whether each axis is wanted: those on one side of a cut

_LEAST_REDUCED = 1024  # columns; with no more, float32 saves less than importing SciPy costs
_LEAST_SHARE = 3e-5  # of the variance, in the axis above the cut, for float32 to keep lengths within about 1e-4


def principal_axes(rows: Array, center: Array, count: int, share: float = np.inf) -> tuple[Array, Array]:
    """The first `count` axes of the variance about `center`, as rows, and how many it takes to explain that `share`.

    The axes after those are zero, and so is one with no variance. The work is that of the smaller Gram matrix.
    """
    xp, unit, by_rows = namespace(rows), typical_size(rows), is_wide(rows) or len(rows) < rows.shape[1]
    if by_rows:
        points = (rows - center) / unit
        products = points @ points.T
    else:
        products = scatter(rows, center, unit=unit)[0]

    def are_needed(variances: Array) -> Array:
        shares = variances / xp.where(variances.sum() > 0, variances.sum(), 1)
        return (xp.arange(len(shares)) < count) & (xp.cumsum(shares) - shares < share)

    variances, axes = eigenpairs(products, are_needed, rows.dtype)
    needed, variances, axes = are_needed(variances).sum(), variances[:count], axes[:count]
    is_spread = variances > resolution(rows) * variances[0]
    if by_rows:
        axes = axes @ points / xp.sqrt(xp.where(is_spread, variances, 1))[:, None]
    return axes * is_spread[:, None], xp.asarray(needed)


def eigenpairs(covariance: Array, choice: Choice, dtype: np.dtype, offset: Array = None) -> tuple[Array, Array]:
    """The falling variances about a point that is `offset` from the mean, and their axes as rows, or 0 if not chosen.

    `dtype` is that of the rows which gave the covariance, and of the results.
    """
    xp = namespace(covariance)
    is_large = xp is np and dtype == np.float32 and len(covariance) > _LEAST_REDUCED
    if is_large and (found := _by_float32_reflections(covariance, choice, offset)):
        return found
    with double_precision(covariance):  # float32 alone would mix the axes on either side of the cut
        moments = covariance.astype(float) + (0 if offset is None else xp.outer(*[offset.astype(float)] * 2))
        variances, vectors = (x[..., ::-1].astype(dtype) for x in xp.linalg.eigh(moments))
    return variances, (vectors * choice(variances)).T


def _by_float32_reflections(covariance: np.ndarray, choice: Choice, offset: Array) -> tuple[Array, Array] | None:
    """In under half the time, or None if the spectrum falls too steeply for it.

    The reflections that make the matrix tridiagonal are float32, like the covariance's own products, and the rest is
    float64. The offset borders the matrix, so the first reflection turns it into one number, which may be of any size.
    """
    from scipy.linalg import lapack

    if not hasattr(lapack, "dstevd"):  # before SciPy 1.16
        return None
    width = len(covariance)
    bordered, work = np.zeros((width + 1, width + 1), np.float32), 128 * width
    bordered[0, 1:], bordered[1:, 1:] = 0 if offset is None else offset, covariance
    reflections, diagonal, beside, factors, _ = lapack.ssytrd(bordered.T, lower=True, lwork=work, overwrite_a=True)
    diagonal, beside = diagonal[1:].astype(float), beside.astype(float)
    diagonal[0] += beside[0] ** 2
    if not np.isfinite(diagonal.sum() + beside.sum()):
        return None
    variances, vectors, failed = lapack.dstevd(diagonal, beside[1:])
    is_wanted = choice(variances := variances[::-1].astype(np.float32))
    if failed or not variances[(is_wanted != is_wanted[0]).argmax() - 1] > _LEAST_SHARE * covariance.trace():
        return None
    axes, wanted = np.zeros((width, width), np.float32), vectors.T[::-1][is_wanted].astype(np.float32).T
    axes[is_wanted] = lapack.sormqr("L", "N", reflections[1:, :-1], factors, wanted, work, overwrite_c=True)[0].T
    return variances, axes
