"""Features as people store them."""

import csv
import time

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file

import latent_ood as lo
from latent_ood.io.columns import from_frame
from latent_ood.io.feature_files import read_features, read_head
from latent_ood.screening.inputs import TableOptions, holds_features

FEATURES = np.random.default_rng(0).normal(size=(6, 4)).round(5)
IDS, LABELS = ["007", "é, b", "c;d", "x y", "=1+1", "f"], ["NA", "cat", "NA", "cat", "None", "cat"]
PLAIN = pd.DataFrame(FEATURES)
TABLE = PLAIN.add_prefix("f").assign(label=LABELS, id=IDS)[["id", "f0", "f1", "f2", "f3", "label"]]
CLEAN = TABLE.to_csv(index=False, lineterminator="\n")

SPREADSHEETS = {
    "clean": CLEAN.encode(),
    "Excel UTF-8": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac": CLEAN.replace("\n", "\r").encode(),
    "Unicode text": TABLE.to_csv(index=False, sep="\t").encode("utf-16"),
    "German": TABLE.to_csv(index=False, sep=";", decimal=",").encode(),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=",").encode(),
    "sep line": b"sep=;\n" + TABLE.to_csv(index=False, sep=";").encode(),
    "all quoted": TABLE.to_csv(index=False, quoting=csv.QUOTE_ALL).encode(),
    "title and padding": ("Export,,,,,,,\n,,,,,,,\n" + CLEAN.replace("\n", ",,\n") + ",,,,,,,\n\n").encode(),
    "capitals and spaces": CLEAN.replace("id,", " ID , ").replace("label", "Label ").encode(),
    "pandas index": TABLE.to_csv().encode(),
    "no header": TABLE.to_csv(index=False, header=False).encode(),
    "numbered header": PLAIN.assign(label=LABELS).set_axis(IDS).to_csv().encode(),
}


@pytest.mark.parametrize("form", SPREADSHEETS)
def test_a_csv_as_programs_save_it(tmp_path, form):
    (tmp_path / "x.CSV").write_bytes(SPREADSHEETS[form])
    record = read_features(tmp_path / "x.CSV")
    np.testing.assert_allclose(record.features, FEATURES)
    assert (record.ids.tolist(), record.labels.tolist()) == (IDS, LABELS)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: np.savetxt(path, FEATURES),
        lambda path: np.savetxt(path, FEATURES, delimiter=",", header="a,b,c,d"),
        lambda path: PLAIN.to_csv(path),
        lambda path: path.write_text("shape,6\n" + PLAIN.to_csv(index=False, header=False)),
        lambda path: path.write_bytes(PLAIN.to_csv(index=False, header=False).replace("-", "−").encode()),
        lambda path: PLAIN.to_csv(path, index=False),
        lambda path: PLAIN.to_csv(path, index=False, header=False, sep=";", decimal=","),
        lambda path: PLAIN.add_prefix("V").to_csv(path, index_label=False),
    ],
)
def test_a_csv_of_numbers_alone(tmp_path, write):
    write(tmp_path / "x.csv")
    np.testing.assert_allclose(read_features(tmp_path / "x.csv").features, FEATURES)


@pytest.mark.parametrize(
    ("content", "message", "remedy", "features"),
    [
        (CLEAN.encode("cp1252"), "--encoding", {"encoding": "cp1252"}, FEATURES),
        (b"0.5,0.25,1\n0.7,0.5,2\n", "column 3 holds whole", {"choices": {"labels": "3"}}, [[0.5, 0.25], [0.7, 0.5]]),
        (b"no,a,b\n1,0.5,0.25\n2,0.7,0.5\n", "--ids=no", {"choices": {"features": "2-"}}, [[0.5, 0.25], [0.7, 0.5]]),
        (b"0,1,2\n5,3,1\n", "headings or data", {"header": True}, [[5, 3, 1]]),
        (b"0,1,2\n5,3,1\n", "headings or data", {"header": False}, [[0, 1, 2], [5, 3, 1]]),
        (b"400,450,500\n0.5,0.1,0.3\n", "headings or data", {"header": True}, [[0.5, 0.1, 0.3]]),
        (b"a,site\n0.5,1st\n0.2,2nd\n", "column site holds '1st'", {"choices": {"groups": "site"}}, [[0.5], [0.2]]),
        (b"a,label\n0.5,x\n0.2,\n", "labels has no value in row 1", {"choices": {"labels": "none"}}, [[0.5], [0.2]]),
    ],
)
@pytest.mark.filterwarnings("ignore:left out of the features")
def test_an_ambiguous_csv_names_the_cause_and_is_read_with_the_remedy(tmp_path, content, message, remedy, features):
    (tmp_path / "x.csv").write_bytes(content)
    with pytest.raises(ValueError, match=rf"x\.csv: .*{message}"):
        read_features(tmp_path / "x.csv")
    np.testing.assert_allclose(read_features(tmp_path / "x.csv", **remedy).features, features)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b\n0.5,0.1\n0.2,x\n", "column b holds 'x'"),
        (b"id,a\nx,0.5\nTotal,0.5\n", "called Total"),
        (b"a;b\n1,234;5,678\n", "thousands"),
        ("a;b\n−1,234;5,678\n".encode(), "thousands"),
        (b"a,b\n0.5,0.1\n\n0.2,#N/A\n", r"row 1 \(line 4\), column b holds '#N/A'"),
        (b"a,b\n0.5,0.1\n0.2\n", r"row 1 \(line 3\) has no value in column b"),
        (b"a,b\n0.5,0.1\n0.2,inf\n", "infinity in row 1"),
        (b"", "empty"),
        (b'0.5,"1,174.7"\n0.2,"2,000.5"\n0.3,"3,100.5"\n', "save plain numbers"),
        (b"a,1.2,2.6,,,,\nb,1.5,1.1,1.5,1.2,1.5,1.3\nc,2.5,1.1,1.5,1.2,1.5,1.3\n", "row 0 .* no value"),
    ],
)
def test_a_bad_csv_names_the_cause(tmp_path, content, message):
    (tmp_path / "x.csv").write_bytes(content)
    with pytest.raises(ValueError, match=rf"x\.csv: .*{message}"):
        read_features(tmp_path / "x.csv")


def test_numbered_labels_and_logits_keep_their_numeric_order(tmp_path):
    table = pd.DataFrame(np.eye(12) + 0.5).add_prefix("logit_").assign(label=range(12))
    table[sorted(table)].to_csv(tmp_path / "x.csv", index=False)
    record = read_features(tmp_path / "x.csv")
    assert record.labels.tolist() == record.logits.argmax(1).tolist() == list(range(12))


def test_named_logits_are_matched_by_name(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["z_cat", "z_dog", "z_eel"])
    table.to_csv(tmp_path / "a.csv", index=False)
    table.iloc[:, ::-1].to_csv(tmp_path / "b.csv", index=False)
    reference, new = (read_features(tmp_path / name, {"logits": "z_*"}) for name in ("a.csv", "b.csv"))
    lo.fit_detector("msp", reference).save(tmp_path / "detector")
    found = lo.load_detector(tmp_path / "detector").decide(new).predicted_class
    np.testing.assert_equal(found, table.to_numpy().argmax(1))
    table.assign(z_fox=9.5).to_csv(tmp_path / "c.csv", index=False)
    with pytest.raises(ValueError, match="4 wide"):
        lo.load_detector(tmp_path / "detector").decide(read_features(tmp_path / "c.csv", {"logits": "z_*"}))


@pytest.mark.parametrize(
    ("content", "numbers"),
    [
        ("a,b\n0.5,0.1\n,\n0.2,0.3\n,\n", [0, 2]),
        ("a,b\n,\n0.5,0.1\n\n  \n0.2,0.3\n", [1, 2]),
        ('Title,,\n,,\na,b,\n0.5,0.1,\n"",""\n , ,\n0.2,0.3,\n', [0, 3]),
        ("a\tb\n0.5\t0.1\n\t\n\n0.2\t0.3\n", [0, 2]),
        (";\n0,5;0,1\n;\n0,2;0,3\n", [1, 3]),
        ('a\n0.5\n""\n\n0.2\n', [0, 2]),
        ('a\n0,5\n""\n0,2\n', [0, 2]),
        ('v\n"[0.5\n 0.1]"\n""\n"[0.2\n 0.3]"\n', [0, 2]),
    ],
)
def test_a_row_of_empty_cells_keeps_its_number(tmp_path, content, numbers):
    (tmp_path / "x.csv").write_text(content)
    record = read_features(tmp_path / "x.csv")
    assert (record.ids.tolist(), record.features[:, 0].tolist()) == (numbers, [0.5, 0.2])


def test_a_parquet_row_of_nulls_keeps_its_number(tmp_path):
    table = pa.table({"v": [[0.5, 0.1], None, [0.2, 0.3]], "label": [1, None, 0], "id": [2**60 + 1, None, 7]})
    pq.write_table(table, tmp_path / "a.parquet")
    pq.write_table(table.drop_columns("id"), tmp_path / "b.parquet")
    assert read_features(tmp_path / "a.parquet").ids.tolist() == [2**60 + 1, 7]
    record = read_features(tmp_path / "b.parquet")
    assert (record.ids.tolist(), record.labels.tolist()) == ([0, 2], [1, 0])


@pytest.mark.parametrize("last", ["0.2,x,cat", "0.2,,cat", "0.2,inf,cat", "0.2,0.3,"])
def test_messages_count_rows_of_empty_cells(tmp_path, last):
    (tmp_path / "x.csv").write_text(f"a,b,label\n0.5,0.1,cat\n,,\n\n{last}\n")
    with pytest.raises(ValueError, match=r"row 2 \(line 5\)"):
        read_features(tmp_path / "x.csv")


def test_class_numbers_in_any_spelling_and_a_gap_among_them(tmp_path):
    np.savetxt(tmp_path / "x.csv", [[0.5, 10], [0.2, 2]], delimiter=",", header="a,label")
    assert read_features(tmp_path / "x.csv").labels.tolist() == [10, 2]
    for gap in ("NaN", "n/a", "#DIV/0!"):
        (tmp_path / "x.csv").write_text(f"a,label\n0.5,0\n0.2,1\n0.1,{gap}\n")
        with pytest.raises(ValueError, match="labels has no value in row 2"):
            read_features(tmp_path / "x.csv")


def test_vectors_are_the_features_and_what_is_beside_them_is_named():
    table = pd.DataFrame({"image": [{"bytes": b""}] * 6, "v": list(FEATURES), "confidence": 0.5})
    with pytest.warns(UserWarning, match="image, confidence"):
        np.testing.assert_equal(from_frame(table).features, FEATURES)


def test_a_dataframe_loses_no_row():
    with pytest.raises(ValueError, match="row 1 has no value"):
        from_frame(PLAIN.reindex([0, 9, 1]))


@pytest.fixture(params=["csv", "German csv", "parquet", "DataFrame"])
def read(request, tmp_path):
    """A table's record, by way of each form."""

    def through(table, **options):
        if request.param == "DataFrame":
            return from_frame(table, **options)
        path = tmp_path / f"x.{request.param.split()[-1]}"
        if request.param == "parquet":
            table.to_parquet(path)
        else:
            table.to_csv(path, index=False, **({"sep": ";", "decimal": ","} if "German" in request.param else {}))
        return TableOptions().read(str(path), **options)

    return through


@pytest.mark.parametrize("name", ["index", "target", "Class", "name", "group", "id", "x_id", "label"])
def test_a_name_alone_discards_no_measurement(read, name):
    table = PLAIN.set_axis([name, "f1", "f2", "f3"], axis=1).assign(file=IDS)
    record = read(table)
    np.testing.assert_allclose(record.features, FEATURES)
    assert record.described == f"features: {name}, f1 to f3 (4 columns); ids: file"
    later = read(table.assign(**{name: range(6)}), known_features=record.columns)
    assert later.features[:, 0].tolist() == list(range(6)) and later.described == record.described


def test_a_detector_that_knows_its_features_reads_the_other_columns_by_name(read):
    record = read(
        TABLE.assign(id=np.arange(6) + 0.25, target=0.5).drop(columns="label"), known_features=["f0", "f1", "f2", "f3"]
    )
    assert record.described == "features: f0 to f3 (4 columns); labels: target; ids: id"


def test_no_column_is_left_out_unseen(read):
    with pytest.warns(UserWarning, match="target, file, remarks"):
        record = read(TABLE.assign(target=range(6), file=list("uvwxyz"), remarks="checked"))
    taken = "features: f0 to f3 (4 columns); labels: label; ids: id"
    assert record.described == f"{taken}; left out: target, file, remarks (3 columns)"


def test_a_long_description_keeps_the_names_that_may_surprise():
    names = [*"abcdef", "target", *"ghijkl"]
    assert from_frame(pd.DataFrame(0.5, range(2), names)).described == (
        "features: a, b, c, d, ..., target, ..., l (13 columns)"
    )


def test_an_id_that_repeats_beside_unique_ones_is_shared(read):
    record = read(PLAIN.add_prefix("f").assign(video_id=list("aabbcc"), file=IDS))
    assert (record.ids.tolist(), record[1:3].shared_ids.tolist(), record.groups) == (IDS, ["a", "b"], None)
    assert record.described.endswith("ids: file; shared ids: video_id")
    alone = read(PLAIN.add_prefix("f").assign(video_id=list("aabbcc")))
    assert (alone.ids.tolist(), alone.shared_ids) == (list("aabbcc"), None)


def test_a_named_index_holds_ids_even_if_it_counts():
    record = from_frame(PLAIN.assign(video_id=7).set_axis(pd.RangeIndex(10, 16, name="frame")))
    assert (record.ids[0], record.shared_ids[0]) == ("10", 7)


WIDE = np.random.default_rng(1).normal(size=(6, 20)).round(4)
PRINTED = {
    "list": lambda x: str(x.tolist()),
    "NumPy, on several lines": str,
    "repr": lambda x: repr(x.astype(np.float32)),
    "NumPy's scalars": lambda x: str(list(x)),
    "tuple": lambda x: str(tuple(x.tolist())),
    "Postgres": lambda x: "{" + ",".join(map(str, x)) + "}",
    "batch of one": lambda x: f"tensor({x[None].tolist()}, device='cuda:0')",
}


@pytest.mark.parametrize("form", PRINTED)
def test_vectors_as_text(read, form):
    texts = {"image": list(map(PRINTED[form], WIDE)), "logits": list(map(PRINTED[form], FEATURES))}
    record = read(pd.DataFrame({"id": IDS, **texts}))
    np.testing.assert_allclose(np.hstack([record.features, record.logits]), np.hstack([WIDE, FEATURES]), 1e-6)
    assert record.described == "features: image; logits: logits; ids: id"


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("form", PRINTED)
def test_a_csv_of_vectors_alone(tmp_path, form, header):
    pd.Series(map(PRINTED[form], WIDE), name="v").to_csv(tmp_path / "x.csv", index=False, header=header)
    np.testing.assert_allclose(read_features(tmp_path / "x.csv").features, WIDE, 1e-6)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"v": [str(np.zeros(2000))] * 2}, r"row 0.*'\.\.\.'"),
        ({"v": ["[0.5, 0.1]", "[0.5]"]}, "row 1.*1 numbers, and the first 2"),
        ({"v": ["[0.5, 0.1]", None]}, "row 1.*not a complete vector"),
        ({"v": ["[0,5 0,1]"] * 2}, "row 0.*not a complete vector"),
        ({"v": ["(5,[0,3],[0.5,0.1])"] * 2}, "row 0.*column v holds"),
        ({"v": ["[0.5, 0.1]"] * 2, "w": ["[0.5, 0.1]"] * 2}, "--features .*v, w"),
        ({"box": ["[1, 2]"] * 2, "a": 0.5, "b": 0.5, "c": 0.5}, "--features .*box, a"),
    ],
)
def test_what_is_not_one_column_of_complete_vectors_is_refused(read, columns, message):
    with pytest.raises(ValueError, match=message):
        read(pd.DataFrame({"id": ["p", "q"], **columns}))


def test_a_folder_of_parquet_parts(tmp_path):
    for row, number in enumerate([1, 2, 9, 10, 11, 100]):
        PLAIN[row : row + 1].reset_index(drop=True).to_parquet(tmp_path / f"part.{number}.parquet")
    (tmp_path / "_temporary").mkdir()
    for name in ("_SUCCESS", ".part.1.parquet.crc", "._part.1.parquet", "_temporary/part.0.parquet"):
        (tmp_path / name).touch()
    record = TableOptions().read(str(tmp_path))
    np.testing.assert_equal((record.features, record.ids), (FEATURES, np.arange(6)))
    assert holds_features(str(tmp_path))
    TABLE.to_parquet(tmp_path / "other.parquet")
    with pytest.raises(ValueError, match=r"only one of other\.parquet and part\.1\.parquet"):
        read_features(tmp_path)
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="Delta"):
        read_features(tmp_path)
    (tmp_path / "a.PNG").touch()
    assert not holds_features(str(tmp_path))


def test_an_index_that_starts_again_in_each_of_dasks_parts_is_no_id(tmp_path):
    for number, part in enumerate((PLAIN[:3], PLAIN[3:])):
        part.reset_index(drop=True).rename_axis("__null_dask_index__").to_parquet(tmp_path / f"part.{number}.parquet")
    record = read_features(tmp_path)
    np.testing.assert_equal((record.features, record.ids, record.logit_columns), (FEATURES, None, None))


def test_the_folders_of_a_partitioned_table_are_columns(tmp_path):
    table = TABLE.assign(label=["a/b", "a/b", "c d", "c d", "e", "e"], fold=[2, 10] * 3)
    table.to_parquet(tmp_path / "x.parquet", partition_cols=["label", "fold"])
    with pytest.warns(UserWarning, match="fold"):
        record = read_features(tmp_path / "x.parquet")
    np.testing.assert_equal(record.features, FEATURES)
    assert (record.ids.tolist(), record.labels.tolist()) == (IDS, table.label.tolist())


def test_bfloat16_as_numpy_saves_it(tmp_path):
    half = FEATURES.astype(ml_dtypes.bfloat16)
    np.save(tmp_path / "x.npy", half)
    np.savez(tmp_path / "x.npz", z=half, labels=LABELS, epoch=3)
    for name in ("x.npy", "x.npz"):
        np.testing.assert_equal((record := read_features(tmp_path / name)).features, half.astype(np.float32))
    assert record.described == "features: z; labels: labels; left out: epoch"


def test_a_pooled_array_counts_as_a_matrix(tmp_path):
    np.savez(tmp_path / "x.npz", pooled=FEATURES[..., None, None], other=FEATURES)
    with pytest.raises(ValueError, match="say with --features"):
        read_features(tmp_path / "x.npz")


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    np.savez("~draft.npz", fc=FEATURES)
    for path in ("~/~draft.npz", "~draft.npz"):
        assert holds_features(path)
        np.testing.assert_equal(TableOptions().read(path).features, FEATURES)
        np.testing.assert_equal(read_head(f"{path}:fc")[0], FEATURES)


@pytest.mark.slow
def test_the_time_to_read_a_csv_grows_as_its_width(tmp_path):
    def seconds(width):
        np.savetxt(tmp_path / "x.csv", np.full((2, width), 0.5), "%g", ",")
        start = time.process_time()
        assert read_features(tmp_path / "x.csv").features.shape == (2, width)
        return time.process_time() - start

    assert seconds(20_000) < 100 * seconds(1250)  # 16 times if it is linear, and 256 if quadratic


@pytest.mark.parametrize(
    "table",
    [
        TABLE.assign(fold=range(6), confidence=0.5),
        TABLE.assign(fold=range(6), y=1, guess=2, epoch=3),
        (100 * PLAIN).round().add_prefix("pixel").assign(fold=range(6)),
    ],
)
def test_a_counter_among_the_features_is_not_taken_for_one(tmp_path, table):
    table.to_parquet(tmp_path / "x.parquet")
    with pytest.raises(ValueError, match="--ids=fold"):
        read_features(tmp_path / "x.parquet")


def test_a_column_of_remarks_is_left_out_with_a_word(tmp_path):
    TABLE.assign(Remarks=["checked", *[""] * 5]).to_csv(tmp_path / "x.csv")
    with pytest.warns(UserWarning, match="Remarks"):
        np.testing.assert_allclose(read_features(tmp_path / "x.csv").features, FEATURES)


def test_binary_formats(tmp_path):
    np.save(tmp_path / "a.npy", FEATURES)
    np.savez(tmp_path / "b.npz", FEATURES)
    np.savez(tmp_path / "c.npz", z=FEATURES, out=FEATURES[:, :2], y=LABELS)
    save_file({"features": FEATURES.astype(ml_dtypes.bfloat16), "labels": np.arange(6)}, tmp_path / "d.safetensors")
    TABLE.set_index("id").assign(logit_0=1.0, logit_1=2.0).to_parquet(tmp_path / "e.parquet")
    pd.DataFrame({"embedding": list(FEATURES), "file": IDS}).to_parquet(tmp_path / "f.parquet")
    choices = {"c": {"features": "z", "logits": "out", "labels": "y"}}
    records = {path.stem: read_features(path, choices.get(path.stem)) for path in tmp_path.iterdir()}
    for name, record in records.items():
        np.testing.assert_allclose(record.features, FEATURES, rtol=1e-2 if name == "d" else 0)
    assert records["c"].labels.tolist() == records["e"].labels.tolist() == LABELS
    assert records["e"].ids.tolist() == records["f"].ids.tolist() == IDS and records["e"].logits.shape == (6, 2)
    with pytest.raises(ValueError, match="say with --features"):
        read_features(tmp_path / "c.npz")
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-40])
        with pytest.raises(ValueError, match=path.name):
            read_features(path)


def test_pickled_arrays_are_refused(tmp_path):
    np.savez(tmp_path / "x.npz", features=FEATURES, labels=np.array(LABELS, object))
    with pytest.raises(ValueError, match="Python objects"):
        read_features(tmp_path / "x.npz")


def test_a_head_from_a_whole_checkpoint(tmp_path):
    save_file({"fc.weight": FEATURES, "fc.bias": FEATURES[0], "fc2.weight": 2 * FEATURES}, tmp_path / "m.safetensors")
    np.testing.assert_equal(read_head(f"{tmp_path}/m.safetensors:fc"), (FEATURES, FEATURES[0]))
    with pytest.raises(ValueError, match="name the last layer"):
        read_head(f"{tmp_path}/m.safetensors")
