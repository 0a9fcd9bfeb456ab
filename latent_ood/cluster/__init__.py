"""Several processes on one study. They share a file system, and each trains seeds of its own."""

from latent_ood.cluster.group import Cluster
from latent_ood.cluster.joining import joined

__all__ = ["Cluster", "joined"]
