"""The public datasets: where they are, and fetching them on request."""

import shlex
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

from latent_ood.errors import InputError, as_typed

MOST_UNPACKED_BYTES = 2**34
_SILENT_SECONDS = 30  # after which a host is given up


class Archive(NamedTuple):
    """A zip file. Whichever address it comes from, it must have that SHA-256."""

    url: str
    sha256: str
    mirrors: tuple[str, ...] = ()  # tried in turn when `url` fails

    def fetch(self, scratch: Path, instead: str = "") -> Path:
        with zipfile.ZipFile(self._retrieve([instead] if instead else [self.url, *self.mirrors], scratch)) as opened:
            if sum(info.file_size for info in opened.infolist()) > MOST_UNPACKED_BYTES:
                raise InputError(f"the archive unpacks to more than the limit of {MOST_UNPACKED_BYTES} bytes")
            opened.extractall(scratch / "unpacked")
        return scratch / "unpacked"

    def _retrieve(self, urls: list[str], scratch: Path) -> str:
        import pooch
        from tqdm import tqdm

        pooch.get_logger().setLevel("WARNING")
        failures = []
        for url in urls:
            if not url.startswith(("http://", "https://")):
                raise InputError(f"{url} is not an http or https address")
            try:
                with tqdm(total=1, unit="B", unit_scale=True) as progress:  # pooch's own would outlive an error
                    downloader = pooch.HTTPDownloader(progressbar=progress, timeout=_SILENT_SECONDS)
                    return pooch.retrieve(url, f"sha256:{self.sha256}", "archive.zip", scratch, None, downloader)
            except ValueError:
                failures.append(f"{url} does not have the expected SHA-256, {self.sha256}")
            except OSError as error:
                failures.append(f"cannot download {url}: {error}")
        raise InputError("; ".join(failures))


class Repository(NamedTuple):
    """Folders of a git repository. Git checks every file against the commit's hash."""

    url: str
    commit: str
    folders: tuple[str, ...]

    def fetch(self, scratch: Path, instead: str = "") -> Path:
        url = instead or self.url
        if shutil.which("git") is None:
            raise InputError(f"fetching {url} needs git; install it, or copy the repository by hand")
        checkout = scratch / "checkout"
        checkout.mkdir()
        for command in (
            ["init", "--quiet"],
            ["remote", "add", "origin", url],
            ["sparse-checkout", "set", "--cone", *self.folders],
            ["config", "http.lowSpeedLimit", "1"],  # with the next, ends a stalled transfer
            ["config", "http.lowSpeedTime", "120"],
            ["fetch", "--quiet", "--depth=1", "--filter=blob:none", "origin", self.commit],
            ["checkout", "--quiet", self.commit],
        ):
            result = subprocess.run(["git", *command], cwd=checkout, capture_output=True, text=True)
            if result.returncode:
                raise InputError(f"cannot fetch {url}: {' '.join(result.stderr.split())}")
        return checkout


_SAMPLE = "https://github.com/benjaminlewis-afrl/SAMPLE_dataset_public"
_SAMPLE_COMMIT = "bc3a10cbef849440413d4b87b9eeb98187575763"
_TORCHGEO_COMMIT = "7c5ef3454d9b1cccfa7ccde0c01fc8f00a45909a"

SOURCES: dict[str, Archive | Repository] = {
    "sample": Repository(_SAMPLE, _SAMPLE_COMMIT, ("png_images/qpm",)),
    "sample_decibel": Repository(_SAMPLE, _SAMPLE_COMMIT, ("png_images/decibel",)),
    "sample_mat": Repository(_SAMPLE, _SAMPLE_COMMIT, ("mat_files",)),
    "ucmerced": Archive(
        "http://weegee.vision.ucmerced.edu/datasets/UCMerced_LandUse.zip",
        "06c539ef28703a58fb07bd2837991ac7c48b813b00bb12ac197efd813a18daeb",
        (f"https://hf.co/datasets/torchgeo/ucmerced/resolve/{_TORCHGEO_COMMIT}/UCMerced_LandUse.zip",),
    ),
    "coil100": Archive(
        "http://www.cs.columbia.edu/CAVE/databases/SLAM_coil-20_coil-100/coil-100/coil-100.zip",
        "fcb4b8b01c0778f416d8d7a09f45082c4f7075cc74743dcddd5c44307bd4afe7",
    ),
}

MSTAR_PLACE = "AFRL's Sensor Data Management System (https://www.sdms.afrl.af.mil), after registering"


def download_command(name: str, out: Path | str) -> str:
    return f"{as_typed('download')} {name} --out={shlex.quote(str(out))}"


def download(name: str, out: Path, url: str = "") -> None:
    """Fetches and verifies a dataset; `out` appears only once it is whole. `url` replaces all its addresses."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} already exists and is not an empty folder; choose another --out")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".download-", dir=out.parent) as scratch:
        SOURCES[name].fetch(Path(scratch).resolve(), url).replace(out)
