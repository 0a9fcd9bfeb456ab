"""Exact nearest neighbours.

A matrix product ranks the reference quickly, but its rounding can exceed the distance between close neighbours. So the
product only makes a shortlist (`scan` on the host, `device` on accelerators), and `proof` measures again by differences
whatever the rounding could have misplaced. `sketch` rules most rows out before the product. `index` joins them.
"""

from latent_ood.kernels.knn.index import Index, checked_ranks, kth_neighbor_distance

__all__ = ["Index", "checked_ranks", "kth_neighbor_distance"]
