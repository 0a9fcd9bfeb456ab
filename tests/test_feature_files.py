"""Features as people store them."""

import csv

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file

import latent_ood as lo
from latent_ood.io.feature_files import read_features, read_head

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
    ("content", "message", "remedy"),
    [
        (CLEAN.encode("cp1252"), "--encoding", {"encoding": "cp1252"}),
        (b"0.5,0.25,1\n0.7,0.5,2\n", "column 3 holds whole numbers", {"choices": {"labels": "3"}}),
        (b"no,a,b\n1,0.5,0.25\n2,0.7,0.5\n", "--ids=no", {"choices": {"features": "2-"}}),
        (b"0,1,2\n5,3,1\n", "headings or data", {"header": True}),
        (b"a,b\n0.5,0.1\n0.2,x\n", "column b holds 'x'", None),
        (b"id,a\nx,0.5\nTotal,0.5\n", "called Total", None),
        (b"a,b,site\n0.5,0.1,1st\n0.2,0.3,2nd\n", "column site holds '1st'", {"choices": {"groups": "site"}}),
        (b"a;b\n1,234;5,678\n", "thousands", None),
        ("a;b\n−1,234;5,678\n".encode(), "thousands", None),
        (b"a,b\n0.5,0.1\n\n0.2,#N/A\n", r"row 1 \(line 4\), column b holds '#N/A'", None),
        (b"a,b\n0.5,0.1\n0.2\n", r"row 1 \(line 3\) has no value in column b", None),
        (b"a,b\n0.5,0.1\n0.2,inf\n", "infinity in row 1", None),
        (
            b"a,b,label\n0.5,0.1,x\n0.2,0.3,\n",
            "labels has no value in row 1",
            {"choices": {"labels": "none", "features": "a,b"}},
        ),
        (b"", "empty", None),
        (b"400,450,500\n0.5,0.1,0.3\n0.2,0.7,0.4\n", "headings or data", {"header": True}),
        (b'0.5,"1,174.7"\n0.2,"2,000.5"\n0.3,"3,100.5"\n', "save plain numbers", None),
        (b"a,1.2,2.6,,,,\nb,1.5,1.1,1.5,1.2,1.5,1.3\nc,2.5,1.1,1.5,1.2,1.5,1.3\n", "row 0 .* no value", None),
    ],
)
def test_an_ambiguous_or_bad_csv_names_the_cause(tmp_path, content, message, remedy):
    (tmp_path / "x.csv").write_bytes(content)
    with pytest.raises(ValueError, match=rf"x\.csv: .*{message}"):
        read_features(tmp_path / "x.csv")
    assert remedy is None or len(read_features(tmp_path / "x.csv", **remedy))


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


def test_an_empty_row_that_shifts_the_row_numbers_is_named(tmp_path):
    (tmp_path / "x.csv").write_text("a,b\n0.5,0.1\n,\n0.2,0.3\n,\n")
    with pytest.warns(UserWarning, match="line 3 has only empty cells"):
        assert len(read_features(tmp_path / "x.csv")) == 2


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
