"""Exact nearest neighbours.

A matrix product ranks the reference quickly, but its rounding can exceed the distance between close neighbours. So the
product only makes a shortlist, differences measure again whatever the rounding could have misplaced, and a bound
(`proof`) shows that no other row matters. `device` does all that in JAX, by `products`, on what `transfers` brings it.
`host` does it in NumPy, through `scan`, after a lower bound from `sketch` or `codes` has ruled most rows out for each
of the `groups` of like queries (`pruned`). `index` sends each search to one of the two.
"""

from latent_ood.kernels.knn.index import Index, checked_ranks, is_count

__all__ = ["Index", "checked_ranks", "is_count"]
