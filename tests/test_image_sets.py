"""Whole sets of images, in each form that they are published in."""

import gzip
import io
import pickle
import shutil
import struct
import sys
import tarfile

import jax.numpy as jnp
import numpy as np
import pytest
import tifffile
from conftest import no_warnings
from PIL import Image
from scipy.io import savemat

from latent_ood.errors import InputError
from latent_ood.io import archives
from latent_ood.io.decoding import read_image
from latent_ood.io.image_sets import is_present, levels_of, open_images, read_images
from latent_ood.io.images import PhotoPreprocessing
from latent_ood.io.listing import list_images

PIXELS = np.random.default_rng(0).integers(256, size=(10, 32, 32, 3), dtype=np.uint8)
CLASSES, LABELS = ["cat", "dog"], [0] * 4 + [1] * 6
NAMES = [CLASSES[label] for label in LABELS]
IDS = [f"{name}/{row}.png" for row, name in enumerate(NAMES)]
PREPARE = PhotoPreprocessing(32)


def assert_reads(source, pixels=PIXELS, names=NAMES):
    found = read_images(source, PREPARE)
    expected = np.broadcast_to(pixels.reshape(len(pixels), 32, 32, -1), (len(pixels), 32, 32, 3))
    assert found.pixels.dtype == np.float16
    np.testing.assert_array_equal(found.pixels, (expected / 127.5 - 1).astype(np.float16))
    assert (None if found.names is None else found.names.tolist()) == names
    assert len(set(found.ids)) == len(pixels) and found.ids.dtype.kind == "U"
    return found


def write_files(folder, ids=IDS, pixels=PIXELS):
    for name, image in zip(ids, pixels, strict=False):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / name)
    return folder


def packed(folder, form):
    return str(folder) if form == "folder" else shutil.make_archive(folder, form, folder)


@no_warnings
@pytest.mark.parametrize("form", ["folder", "zip", "tar", "gztar"])
def test_folders_and_archives_with_their_parts(tmp_path, form):
    root = tmp_path / "a:set"
    write_files(root / "wrapper/train")
    write_files(root / "wrapper/val", [f"{row}.png" for row in range(3)], PIXELS[5:])
    (root / "wrapper/val/notes.txt").write_text("no image")
    (root / "wrapper/val/._0.png").write_text("no image")
    for split in ("x", "y"):
        write_files(root / "wrapper/z" / split / "val/twice", ["0.png"])
    source = packed(root, form)
    assert assert_reads(f"{source}:train").ids.tolist() == IDS
    assert_reads(f"{source}:wrapper/val", PIXELS[5:8], None)
    assert list_images(f"{source}:val")[::3] == (["0.png", "1.png", "2.png"], 1)
    assert len(read_images(source, PREPARE).ids) == 15
    assert is_present(f"{source}:train") and not is_present(f"{source}x:train") and not is_present("")
    for part, message in (("rain", "no folder 'rain'"), ("twice", "both wrapper/z/x/val/twice/ and")):
        with pytest.raises(InputError, match=message):
            read_images(f"{source}:{part}", PREPARE)


def test_a_tar_may_be_misnamed_and_hold_links(tmp_path):
    write_files(tmp_path / "set", IDS[:1])
    (tmp_path / "set/cat/1.png").hardlink_to(tmp_path / "set/cat/0.png")
    with tarfile.open(tmp_path / "plain.tar.gz", "w") as archive:
        archive.add(tmp_path / "set", "set")
    assert_reads(tmp_path / "plain.tar.gz", PIXELS[[0, 0]], ["cat"] * 2)


@pytest.mark.parametrize("form", ["zip", "tar", "gztar"])
def test_what_is_left_of_a_cut_archive_is_no_set(tmp_path, form):
    path = tmp_path / packed(write_files(tmp_path / "set"), form)
    whole = path.read_bytes()
    for length in range(0, 30_000, 256):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=path.name):
            read_images(path, PREPARE)


@pytest.mark.parametrize(("form", "limit"), [("zip", 1000), ("tar", 1000), ("gztar", 10_000)])
def test_the_limit_on_unpacking(tmp_path, monkeypatch, form, limit):
    monkeypatch.setattr(archives, "MOST_UNPACKED_BYTES", limit)
    with pytest.raises(InputError, match=f"more than the limit of {limit} bytes"):
        read_images(packed(write_files(tmp_path / "set"), form), PREPARE)


@pytest.mark.parametrize(
    "prepare",
    [
        PREPARE,
        PhotoPreprocessing(12),
        PhotoPreprocessing(40, center_crop=True),
        PhotoPreprocessing(32, levels=(20, 200), levels_given=True),
    ],
)
@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., 0], PIXELS[:, :20]])
def test_files_and_arrays_give_the_same_bits(tmp_path, prepare, pixels):
    write_files(tmp_path, pixels=pixels)
    expected = np.stack([prepare(read_image(tmp_path / name, 3), name).clip(-1, 1).astype(np.float16) for name in IDS])
    for source in (tmp_path, list_images(tmp_path), pixels, list(pixels), jnp.asarray(pixels)):
        assert read_images(source, prepare).pixels.tobytes() == expected.tobytes()


def test_a_set_of_many_pieces_keeps_its_order():
    rows = np.arange(5000) % 7
    assert_reads((PIXELS[rows], rows), PIXELS[rows], list(map(str, rows)))


def test_arrays_of_each_layout_type_and_range(tmp_path):
    numbers = list(map(str, LABELS))
    assert_reads(PIXELS.transpose(0, 3, 1, 2), names=None)
    assert_reads((PIXELS * np.uint16(257), np.array(NAMES, "S")))
    assert_reads((PIXELS / 127.5 - 1, NAMES))
    assert_reads((np.float32(PIXELS) / 255, jnp.asarray(LABELS), (0, 1)), names=numbers)
    assert_reads((np.float32(PIXELS), np.float32(LABELS)[:, None], (0, 255)), names=numbers)
    np.savez(tmp_path / "a.npz", images=PIXELS, labels=NAMES, test_images=PIXELS[:2])
    np.savez_compressed(tmp_path / "b.npz", images=PIXELS / 255, value_range=(0, 1))
    assert_reads(tmp_path / "a.npz")
    assert_reads(tmp_path / "a.npz:test", PIXELS[:2], None)
    assert_reads(tmp_path / "b.npz", names=None)
    with pytest.raises(InputError, match=r"a\.npz: it has no array `val_images`, only images, labels"):
        read_images(f"{tmp_path}/a.npz:val", PREPARE)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (PIXELS / 255, r"ambiguous.*\(images, labels, value_range\)"),
        (PIXELS * 1.0, r"in \[-1, 1\].*\(images, labels, value_range\)"),
        ((PIXELS / 100, None, (0, 1)), "image 0 has values outside"),
        ((PIXELS, LABELS[1:]), "10 images need one label each"),
        ((PIXELS, np.eye(10)), "one label each"),
        ((PIXELS, [0.5] * 10), "whole numbers or text, not 0.5"),
        ((PIXELS, [None] * 10), "whole numbers or text, not None"),
        (tuple(PIXELS), "as a tuple"),
        (PIXELS[:0], "no images"),
        (PIXELS[0], "one image"),
        ("nowhere.npz", "does not exist"),
    ],
)
def test_unclear_sources_are_refused(source, message):
    with pytest.raises(InputError, match=message):
        read_images(source, PREPARE)


def test_float_files_have_levels_and_arrays_none(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.float32(PIXELS[0]) * 2, photometric="rgb")
    opened = open_images(tmp_path)
    assert levels_of(opened) == (0, 510) and levels_of(PIXELS) is None
    found = read_images(opened, PREPARE._replace(levels=(0, 510)))
    np.testing.assert_array_equal(found.pixels, read_images(PIXELS[:1], PREPARE).pixels)


def python2_pickle(value):
    """As Python 2 and its NumPy wrote it, with all text as bytes."""

    def written(x):
        if isinstance(x, np.ndarray):
            empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
            dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
            shape, order = b"".join(map(written, x.shape)) + b"\x86", b"\x88" if x.flags.fnc else b"\x89"
            return empty + b"(K\x01" + shape + dtype + order + written(x.tobytes("A")) + b"tb"
        if isinstance(x, dict):
            return b"}(" + b"".join(written(key) + written(each) for key, each in x.items()) + b"u"
        if isinstance(x, list):
            return b"](" + b"".join(map(written, x)) + b"e"
        if isinstance(x, int):
            return b"J" + struct.pack("<i", x)
        x = x.encode() if isinstance(x, str) else x
        return b"T" + struct.pack("<i", len(x)) + x

    return b"\x80\x02" + written(value) + b"."


def write_cifar(root, version, dumps=python2_pickle):
    """`PIXELS` for training, and its last three for testing. A row is the red plane, then the green and the blue."""
    planes = np.concatenate([PIXELS[..., colour].reshape(10, 1024) for colour in range(3)], 1)
    labels, coarse = np.uint8(LABELS), 1 - np.uint8(LABELS)
    if "100" in version:
        batches = {"train": slice(10), "test": slice(7, 10)}
    else:
        batches = {f"data_batch_{n + 1}": slice(2 * n, 2 * n + 2) for n in range(5)} | {"test_batch": slice(7, 10)}
    files = {
        "cifar-10-batches-py": {"batches.meta": dumps({"label_names": CLASSES, "num_vis": 3072})}
        | {name: dumps({"data": planes[at], "labels": LABELS[at]}) for name, at in batches.items()},
        "cifar-100-python": {"meta": dumps({"coarse_label_names": ["a", "b"], "fine_label_names": CLASSES})}
        | {
            name: dumps(
                {"data": np.asfortranarray(planes[at]), "fine_labels": LABELS[at], "coarse_labels": coarse[at].tolist()}
            )
            for name, at in batches.items()
        },
        "cifar-10-batches-bin": {"batches.meta.txt": b"cat\ndog\n\n"}
        | {f"{name}.bin": np.column_stack([labels, planes])[at].tobytes() for name, at in batches.items()},
        "cifar-100-binary": {"fine_label_names.txt": b"cat\ndog\n", "coarse_label_names.txt": b"a\nb\n"}
        | {f"{name}.bin": np.column_stack([coarse, labels, planes])[at].tobytes() for name, at in batches.items()},
    }[version]
    (root / version).mkdir(parents=True)
    for name, content in files.items():
        (root / version / name).write_bytes(content)
    return root / version


@no_warnings
@pytest.mark.parametrize(
    "version", ["cifar-10-batches-py", "cifar-100-python", "cifar-10-batches-bin", "cifar-100-binary"]
)
def test_cifar_packed_and_unpacked(tmp_path, version):
    folder = write_cifar(tmp_path / "cifar", version)
    for source in (folder, folder.parent, packed(folder.parent, "gztar"), packed(folder.parent, "zip")):
        assert_reads(f"{source}:train")
        assert_reads(f"{source}:test", PIXELS[7:], NAMES[7:])
    with pytest.raises(InputError, match="name a split of CIFAR"):
        read_images(folder, PREPARE)


@pytest.mark.parametrize("protocol", [2, 4])
def test_cifar_as_python_3_pickles_it(tmp_path, protocol):
    assert_reads(f"{write_cifar(tmp_path, 'cifar-100-python', lambda x: pickle.dumps(x, protocol))}:train")


def test_damaged_or_doubled_cifar(tmp_path):
    folder = write_cifar(tmp_path, "cifar-10-batches-bin")
    (folder / "test_batch.bin").write_bytes(bytes(4000))
    (folder / "data_batch_3.bin").unlink()
    write_cifar(tmp_path, "cifar-100-python")
    for source, message in (
        (f"{folder}:test", r"test_batch\.bin"),
        (f"{folder}:train", r"data_batch_3\.bin"),
        (f"{tmp_path}:test", "holds both"),
    ):
        with pytest.raises(InputError, match=message):
            read_images(source, PREPARE)


@pytest.mark.parametrize("name", ["meta", "test"])
def test_a_pickle_may_name_nothing_but_arrays(tmp_path, name):
    class Trap:
        def __reduce__(self):
            return np.save, (str(tmp_path / "ran.npy"), 0)

    folder = write_cifar(tmp_path, "cifar-100-python")
    (folder / name).write_bytes(pickle.dumps({"data": Trap()}))
    with pytest.raises(InputError, match=r"names numpy\.save"):
        read_images(f"{folder}:test", PREPARE)
    assert not (tmp_path / "ran.npy").exists()


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
def test_mnist(tmp_path, suffix, pack):
    path, content = tmp_path / f"t10k-images-idx3-ubyte{suffix}", struct.pack(">4I", 2051, 10, 32, 32)
    path.write_bytes(pack(content + PIXELS[..., 0].tobytes()))
    assert_reads(path, PIXELS[..., 0], None)
    (tmp_path / f"t10k-labels-idx1-ubyte{suffix}").write_bytes(pack(struct.pack(">2I", 2049, 10) + bytes(LABELS)))
    assert_reads(f"{path}:test", PIXELS[..., 0], list(map(str, LABELS)))
    with pytest.raises(InputError, match="not 'train'"):
        read_images(f"{path}:train", PREPARE)
    for damaged in (path.read_bytes()[:-9], b"<html>"):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=path.name):
            read_images(path, PREPARE)


def test_svhn_calls_zero_ten(tmp_path):
    savemat(path := tmp_path / "test_32x32.mat", {"X": np.stack(PIXELS, -1), "y": np.uint8(range(1, 11))[:, None]})
    assert_reads(path, names=list("1234567890"))
    savemat(path, {"other": 1})
    with pytest.raises(InputError, match="has no 'X'"):
        read_images(path, PREPARE)


def write_list(root, lines, end="\n"):
    (path := root / "benchmark_imglist/set/test.txt").parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((end.join(lines) + end).encode("utf-8-sig"))
    return str(path)


@pytest.mark.parametrize("place", ["data/images_classic", "data/images_largescale", "data", "."])
def test_an_image_list_finds_its_images_and_keeps_its_order(tmp_path, place):
    ids = [f"set/a b/{name}" for name in IDS]
    source = write_list(tmp_path / "data", [f"{x} {y}" for x, y in zip(ids, LABELS, strict=True)][::-1], "\r\n")
    assert not is_present(source)
    with pytest.raises(InputError, match=r"lists set/a b/dog/9\.png, which is in no images_classic"):
        read_images(source, PREPARE)
    write_files(tmp_path / place, ids)
    assert assert_reads(source, PIXELS[::-1], NAMES[::-1]).ids.tolist() == ids[::-1]
    for row in (2, 5):
        (tmp_path / place / ids[row]).unlink()
    assert is_present(source)
    with pytest.raises(InputError, match=r"/5\.png"):
        read_images(source, PREPARE)


@pytest.mark.parametrize("numbers", [[0] * 10, [3] * 5 + [7] * 5, list(range(10)), [-1] * 10, [0] * 9 + [-1]])
def test_a_lists_classes_are_its_numbers_where_its_folders_differ(tmp_path, numbers):
    source = write_list(write_files(tmp_path), [f"{x} {y}" for x, y in zip(IDS, numbers, strict=True)])
    assert_reads(source, names=None if -1 in numbers else list(map(str, numbers)))


@pytest.mark.parametrize(("lines", "message"), [([], "no images"), (["a.png 0", "", "b.png"], "line 3 is not")])
def test_a_bad_list(tmp_path, lines, message):
    with pytest.raises(InputError, match=message):
        read_images(write_list(tmp_path, lines), PREPARE)


@pytest.mark.parametrize(
    ("name", "text_feature", "pixels", "split"),
    [
        ("cifar100", "id", PIXELS, "test"),
        ("mnist", None, PIXELS[..., :1], "test"),
        ("dtd", "file_name", PIXELS, "validation"),
        ("places365_small", "filename", PIXELS, "validation"),
    ],
)
def test_prepared_tfds(tmp_path, monkeypatch, name, text_feature, pixels, split):
    import tensorflow_datasets as tfds

    class Prepared(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("3.0.2")

        def _info(self):
            features = {"image": tfds.features.Image(shape=pixels.shape[1:])}
            features |= {"label": tfds.features.ClassLabel(names=CLASSES)}
            features |= {text_feature: tfds.features.Text()} if text_feature else {}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
            )

        def _split_generators(self, manager):
            return {"train": self._generate_examples(2), split: self._generate_examples(10)}

        def _generate_examples(self, count):
            for row in range(count):
                Image.fromarray(pixels[row].squeeze()).save(png := io.BytesIO(), "png")
                text = {text_feature: IDS[row]} if text_feature else {}
                yield row, {"image": png.getvalue(), "label": LABELS[row], **text}

    Prepared.name = name
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    source = f"tfds:{name}:{split}"
    assert not is_present(source)
    builder = Prepared(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    assert is_present(source)
    assert_reads(source, pixels)
    with pytest.raises(InputError, match="no split 'val'"):
        read_images(f"tfds:{name}:val", PREPARE)
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    assert not is_present(source)
