"""A report's files as a paper takes them: figures, LaTeX tables, and the page. The results are made up."""

import html
import re
import shutil
import subprocess

import analyses
import matplotlib
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.integrate import trapezoid
from sklearn.metrics import roc_auc_score

from latent_ood.report import benchmark, latex, open_set_figures, plotting, shift, sweep
from latent_ood.report.cells import Table, best, blocks, frame

NAMES = [
    "[a] b",
    "*c",
    " [d",
    "e\n\nf",
    "<b>$x$ & y_1",
    "\\g ^~#%{",
    "_under--score",
    "Ångström ß λ ą",
    "日本 🙂",
    "!`",
]


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


def compiled(folder, tables, preamble=""):
    """The log of a two-column paper, 6.75 inches across, with these tables."""
    inputs = "".join(rf"\input{{{table}}}\clearpage" for table in tables)
    size = r"\setlength{\textwidth}{6.75in}\setlength{\textheight}{9in}\setlength{\columnsep}{0.25in}\hoffset=-0.3in"
    start = rf"\documentclass[twocolumn]{{article}}\usepackage{{booktabs}}{preamble}{size}\begin{{document}}"
    (folder / "paper.tex").write_text(start + inputs + r"\end{document}")
    words = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"]
    result = subprocess.run(words, cwd=folder, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout[-2000:]
    return result.stdout


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Large ones, under a user's settings that would spoil them."""
    folder, rng = tmp_path_factory.mktemp("reports"), np.random.default_rng(0)
    aurocs = {name: rng.uniform(0.55, 0.99, 3).tolist() for name in [*NAMES, *(f"detector_{x}" for x in range(12))]}
    last = analyses.benchmark(folder / "benchmark", aurocs, names=[f"set {x}" for x in range(9)])
    analyses.shift(folder / "shift", seeds=50)
    points = [({"train.learning_rate": x}, benchmark.headline(last)) for x in ("0.1", "a/long/path/mine.py:focal", "")]
    with matplotlib.rc_context({"pdf.fonttype": 3, "savefig.dpi": 50, "savefig.bbox": "tight", "text.usetex": True}):
        benchmark.write_report(folder / "benchmark")
        shift.write_report(folder / "shift")
        sweep.write_sweep(folder / "sweep", points, [], last)
        sweep.plot_sigma_search(folder / "search/figures", pd.Series([0.8, 0.9], pd.Index([0, 1], name="sigma")), "A")
        assert matplotlib.rcParams["pdf.fonttype"] == 3
    return folder


def test_figures_have_a_columns_or_a_pages_width_at_300_dpi_and_truetype_inside(reports):
    files = list(reports.glob("*/figures/*.png"))
    assert len(files) == 9
    for file in files:
        with Image.open(file) as image:
            assert image.width in (975, 2025) and image.info["dpi"] == pytest.approx((300, 300), abs=0.01)
            pixels = np.asarray(image.convert("L"))
        assert min(pixels[[0, -1]].min(), pixels[:, [0, -1]].min()) == 255, f"{file} is cut at an edge"
        pdf = file.with_suffix(".pdf").read_bytes()
        assert b"/FontFile2" in pdf and b"/Type3" not in pdf
        assert float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)[1]) == 72 * pixels.shape[1] / 300


def test_series_differ_in_more_than_colour():
    assert len({plotting.points(x)["marker"] for x in range(8)}) == 8
    assert len({plotting.line(x)["linestyle"] for x in range(5)}) == 5
    assert len({str(plotting.line(x)) for x in range(35)}) == 35


def test_the_area_under_the_drawn_roc_curve_is_the_seeds_mean_auroc(tmp_path):
    rng = np.random.default_rng(0)
    known, unknown = rng.integers(20, size=(3, 30)), rng.integers(5, 25, size=(3, 41))  # with ties
    saved = analyses.open_set(tmp_path, {"x": [0.9] * 3})
    [curve] = open_set_figures.roc_curves(saved, {"x/known": known, "x/unknown": unknown}).figure.axes[0].lines
    expected = np.mean([roc_auc_score(np.arange(71) >= 30, row) for row in np.hstack([known, unknown])])
    assert trapezoid(curve.get_ydata(), curve.get_xdata()) / 100**2 == pytest.approx(expected)


def test_long_names_fit_and_stay_distinct():
    assert plotting.fitted("MSTAR 15°, moved 6 pixels", 1.3, lines=2) == "MSTAR 15°,\nmoved 6 pixels"
    first, second = (plotting.fitted("a very long name " * 9 + end, 1, lines=2) for end in "12")
    assert first != second and first.count("\n") == 1 and max(map(len, first.splitlines())) <= 16


def test_pages_open_with_findings_and_keep_names_as_text(reports):
    for name in ("benchmark", "shift", "sweep"):
        page = (reports / name / "report.html").read_text("utf-8")
        assert re.search("<h2[^>]*>(.*?)<", page)[1] == "What was found" and "<b>" not in page and "<script" not in page
        assert not re.search(r"\bnan\b", re.sub('src="[^"]*"', "", page))
        assert name == "shift" or all(x in html.unescape(page) for x in NAMES)


def test_accuracy_is_in_percent_beside_the_papers(reports):
    [row] = re.findall(r"^target.*", (reports / "shift/tables/table3.tex").read_text(), re.MULTILINE)
    results = pd.read_csv(reports / "shift/results.csv")
    ours = 100 * results.query("dataset == 'target_clean' and metric == 'mean_class_accuracy'").value
    expected = [*ours.agg(["min", "mean", "std", "max"]).round(1), 69.9, 78.9, 86.5]
    assert list(map(float, re.findall(r"\d+\.\d+", row))) == pytest.approx(expected)


def test_bold_marks_the_best_in_each_metrics_own_direction(tmp_path):
    analyses.benchmark(tmp_path, {"poor": [0.6, 0.62], "good": [0.9, 0.92], "fair": [0.8, 0.8]})
    benchmark.write_report(tmp_path)
    for name in ("benchmark", "metrics", "flagged"):
        rows = re.findall(r"^(poor|good|fair) & (.*)", (tmp_path / f"tables/{name}.tex").read_text(), re.MULTILINE)
        for method, cells in rows:  # all have the same false alarms
            bold = [x.startswith(r"\textbf") for x in cells.split(" & ")[name == "flagged" :]]
            assert set(bold) == {method == "good"}
    assert r"\textbf{91.00}\,$\pm$\,1.41" in (text := (tmp_path / "tables/benchmark.tex").read_text())
    assert r"\textbf{9.00}\,$\pm$\,1.41" in text


def test_all_that_are_printed_alike_are_bold_alike():
    cells = frame({"a": {"x": "9.5 ± 1.0", "y": "1.0"}, "b": {"x": "9.5 ± 2.0", "y": "1.0"}, "c": {"x": "−10.0"}})
    assert best(cells, "abc", "x", max) == [("a", "x"), ("b", "x")] and best(cells, "abc", "x", min) == [("c", "x")]
    assert best(cells, "abc", "y", max) == []


def test_a_wide_table_is_cut_between_groups_and_loses_no_column():
    columns = [(group, f"set {x}") for group in ("AUROC", "FPR95") for x in range(6)]
    parts = blocks(Table("t", "T", "", frame({"knn": dict.fromkeys(columns, "12.34 ± 5.67")})))
    assert [part.groups for part in parts] == [[("AUROC", 6)], [("FPR95", 6)]]


@needs("pdflatex")
def test_every_table_compiles_and_fits_its_page(reports):
    tables = [file.relative_to(reports).as_posix() for file in reports.glob("*/tables/*.tex")]
    log = compiled(reports, tables, r"\usepackage{graphicx}")
    assert len(tables) == 13 and not re.search("Overfull|too large|multiply", log)


def test_any_name_is_text_in_latex(tmp_path):
    text = latex.source(Table("t", "T", " ".join(NAMES), frame({(x, x): {(x, x): x} for x in NAMES})))
    assert not re.search(r"^\s*[\[*]|\n\n", text, re.MULTILINE)
    if shutil.which("pdflatex"):
        (tmp_path / "t.tex").write_text(text, "utf-8")
        compiled(tmp_path, ["t"])


@needs("pdflatex", "pdftotext")
def test_decimal_points_line_up_in_the_compiled_table(tmp_path):
    texts = ["11.1 ± 2.2", "33.3 ± 44.4", "55.5", "66.6 ± 7.7"]
    table = Table("t", "T", "", frame({x: {"figure": text} for x, text in zip("abcd", texts, strict=True)}))
    (tmp_path / "t.tex").write_text(latex.source(table._replace(bold=[("d", "figure")])))
    compiled(tmp_path, ["t"])
    boxes = subprocess.check_output(["pdftotext", "-bbox", "paper.pdf", "-"], cwd=tmp_path, text=True)
    starts = [float(re.search(rf'xMin="([\d.]+)"[^>]*>{text[:4]}', boxes)[1]) for text in texts]
    assert np.ptp(starts) < 1  # points; a digit is over 4 wide
