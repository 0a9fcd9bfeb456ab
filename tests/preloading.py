"""What the server of `forking` imports."""

import matplotlib.backends.backend_agg
import matplotlib.backends.backend_pdf  # noqa: F401
import orbax.checkpoint  # noqa: F401
import tensorboardX  # noqa: F401

import latent_ood.experiment.sweep
import latent_ood.studies.benchmark.study
import latent_ood.studies.open_set.study
import latent_ood.studies.shift.study  # noqa: F401
