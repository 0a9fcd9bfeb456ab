"""The coarse search for the noise level, judged on the validation set alone."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from ml_collections import ConfigDict

from latent_ood.files import require_ours, write_json, write_text
from latent_ood.io.images import image_digests
from latent_ood.report.sigma import plot_search
from latent_ood.settings import with_values
from latent_ood.studies.embeddings import diverged, require_any
from latent_ood.studies.results import to_frame
from latent_ood.studies.shift.analysis import accuracy_rows
from latent_ood.studies.shift.study import load_data, train
from latent_ood.trained.loading import load_seed
from latent_ood.workdir import Workdir


def search(config: ConfigDict, folder: Path, sigmas: Sequence[float]) -> pd.Series:
    """Trains every seed at each σ, in a workdir each. Returns the mean validation accuracy by σ."""
    require_ours(folder, "search.json")
    data = load_data(config)

    def config_at(sigma: float) -> ConfigDict:
        return with_values(config, {"train.noise_sigma": sigma})

    # Levels from earlier commands stay in the search, so one folder must not mix two recipes.
    workdirs = {sigma: Workdir(folder / f"sigma_{sigma}") for sigma in sigmas}
    for earlier in (Workdir(file.parent) for file in folder.glob("sigma_*/config.json")):
        sigma = earlier.read()[0].train.noise_sigma
        earlier.check(config_at(sigma), data.record)
        workdirs[sigma] = earlier

    frames = []
    with Workdir(folder).lock():
        write_json(folder / "search.json", {"sigmas": sorted(workdirs), "validation": data.validation.title})
        for sigma, workdir in sorted(workdirs.items()):
            print(f"sigma {sigma:g}", flush=True)
            with workdir.lock():
                workdir.write(config_at(sigma), data.record, image_digests(data.training_images))
                train(config_at(sigma), data, workdir, range(config.num_seeds))
            for seed in range(config.num_seeds):
                embedding = load_seed(workdir, seed).embed(data.validation.images, value_range=(-1, 1))
                if not diverged([embedding], f"Seed {seed} at sigma {sigma:g}", []):
                    frames.append(to_frame(accuracy_rows(seed, data.validation, embedding)).assign(sigma=sigma))
        require_any(frames)
        results = pd.concat(frames)
        write_text(folder / "results.csv", results.to_csv(index=False, lineterminator="\n"))
        plot_search(folder)
    return results[results.metric == "mean_class_accuracy"].groupby("sigma").value.mean()
