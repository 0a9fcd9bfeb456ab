import hashlib
import io
import socket
import subprocess
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from latent_ood.data import downloads
from latent_ood.data.downloads import SOURCES, Archive, Repository, download


class Handler(SimpleHTTPRequestHandler):
    def copyfile(self, source, target):
        target.write(source.read(50 if self.path.endswith("?cut") else -1))


@pytest.fixture
def server(tmp_path):
    """Serves a small archive on loopback. Yields its address and its checksum."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("coil-100/obj1__0.png", "pixels")
        archive.writestr("../../../escaped", "")
        archive.writestr(f"{tmp_path}/escaped", "")
    (tmp_path / "coil.zip").write_bytes(content.getvalue())
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield Archive(f"http://127.0.0.1:{httpd.server_port}/coil.zip", hashlib.sha256(content.getvalue()).hexdigest())
        httpd.shutdown()


def test_downloads_unpacks_and_never_overwrites(server, tmp_path, monkeypatch):
    monkeypatch.setitem(SOURCES, "coil100", server)
    download("coil100", tmp_path / "data/coil")
    assert (tmp_path / "data/coil/coil-100/obj1__0.png").read_text() == "pixels"
    assert all(path.is_relative_to(tmp_path / "data/coil") for path in tmp_path.rglob("escaped"))
    with pytest.raises(ValueError, match="already exists"):
        download("coil100", tmp_path / "data/coil")


@pytest.mark.parametrize(("suffix", "message"), [("", "SHA-256"), (".missing", "404"), ("?cut", "cannot download")])
def test_a_bad_download_leaves_nothing(server, tmp_path, command, suffix, message):
    result = command("download", "coil100", f"--out={tmp_path}/data/coil", f"--url={server.url}{suffix}", expect=2)
    assert message in result.stderr.splitlines()[-1]
    assert list((tmp_path / "data").iterdir()) == []


@pytest.mark.parametrize("fault", ["missing", "cut short", "another file", "silent"])
def test_the_mirror_serves_when_the_first_address_fails(server, tmp_path, monkeypatch, fault):
    (tmp_path / "coil.zip.other").write_text("another file")
    monkeypatch.setattr(downloads, "_SILENT_SECONDS", 2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        urls = {
            "missing": f"{server.url}.missing",
            "cut short": f"{server.url}?cut",
            "another file": f"{server.url}.other",
        }
        urls["silent"] = f"http://127.0.0.1:{silent.getsockname()[1]}/coil.zip"
        monkeypatch.setitem(SOURCES, "ucmerced", Archive(urls[fault], server.sha256, (server.url,)))
        download("ucmerced", tmp_path / "data")
    assert (tmp_path / "data/coil-100/obj1__0.png").read_text() == "pixels"


def test_a_mirror_is_held_to_the_checksum_and_a_given_address_has_none(server, tmp_path, monkeypatch):
    monkeypatch.setitem(SOURCES, "ucmerced", Archive(f"{server.url}.missing", "0" * 64, (server.url,)))
    with pytest.raises(ValueError, match=r"404.*; \S+coil.zip does not have the expected SHA-256"):
        download("ucmerced", tmp_path / "data")
    monkeypatch.setitem(SOURCES, "ucmerced", server._replace(mirrors=(server.url,)))
    with pytest.raises(ValueError, match="404"):
        download("ucmerced", tmp_path / "data", f"{server.url}.missing")
    assert not (tmp_path / "data").exists()


def test_an_archive_that_expands_too_far_is_refused(server, tmp_path, monkeypatch):
    monkeypatch.setitem(SOURCES, "coil100", server)
    monkeypatch.setattr(downloads, "MOST_UNPACKED_BYTES", 5)
    with pytest.raises(ValueError, match="limit of 5 bytes"):
        download("coil100", tmp_path / "data/coil")


def test_fetches_the_pinned_commits_folder_from_a_repository(tmp_path, monkeypatch):
    origin = tmp_path / "origin"

    def commit(text):
        for name in ("png_images/qpm/a.png", "mat_files/a.mat"):
            (origin / name).parent.mkdir(parents=True, exist_ok=True)
            (origin / name).write_text(text)
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
        for words in (["init"], ["add", "."], ["commit", "-m", text], ["rev-parse", "HEAD"]):
            output = subprocess.run(git + words, cwd=origin, check=True, capture_output=True, text=True).stdout
        return output.strip()

    pinned = commit("published")
    commit("changed later")
    monkeypatch.setitem(SOURCES, "sample", Repository(origin.as_uri(), pinned, ("png_images/qpm",)))
    download("sample", tmp_path / "sample")
    assert (tmp_path / "sample/png_images/qpm/a.png").read_text() == "published"
    assert not (tmp_path / "sample/mat_files").exists()
    with pytest.raises(ValueError, match="cannot fetch"):
        download("sample_mat", tmp_path / "other", origin.as_uri())
