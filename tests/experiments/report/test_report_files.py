"""The page, tables and figures that a report writes."""

import csv
import re
import shutil
import subprocess

import matplotlib
import numpy as np
import pytest
from markdown_it import MarkdownIt

from agl_env import store
from agl_env.errors import AGLError
from agl_env.plugins import BUILT_IN
from agl_experiments import report
from agl_experiments.artifacts.results import write_results
from agl_experiments.cli.main import main
from agl_experiments.report import charts, comparison, plots
from result_fixtures import ParsedPage, load_summary, make_row, write_run, write_seeds, write_sweep

HOSTILE_NAME = r"=1+1 <script>x</script> $\nope{ & 50% #1 a_b|c [l](u) *e* ~^ $"


@pytest.fixture(scope="module")
def hostile_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hostile")
    scores = {HOSTILE_NAME: 0.4, "[b]\nc": 0.6, "_private": 0.5}
    write_sweep(directory, [(k, {}, make_row(sr, data=HOSTILE_NAME)) for k, sr in scores.items()])
    report.write_report(directory, directory, baseline=HOSTILE_NAME)
    return directory


def write_comparison_runs(directory):
    """Two methods on two datasets with two budgets. `b` wins only on the coast with B=8."""
    for agent, sr in (("a", 0.7), ("b", 0.6)):
        rows = [
            make_row(0.8 if (agent, data, budget) == ("b", "coast", 8) else sr, agent=agent)
            | {"data": data, "budget": budget}
            for data in ("city", "coast")
            for budget in (8, 10)
        ]
        write_run(directory / agent, *rows, eval={"data": ["/data/city", "/data/coast"]})


def format_table(directory):
    return comparison.format_comparison_table(load_summary(directory).reset_index(), "tab:x")


def test_datasets_by_budgets_form_one_table_with_the_best_in_bold(tmp_path):
    write_comparison_runs(tmp_path)
    lines = format_table(tmp_path).splitlines()
    assert lines.count(r"\end{table}") == 1 and lines[1].endswith(r"\label{tab:x}")
    for expected in [
        r" & \multicolumn{2}{c}{city (test)} & \multicolumn{2}{c}{coast (test)} \\",
        r"Method & B=8 & B=10 & B=8 & B=10 \\",
        r"\emph{blind optimum} & 0.500 & 0.500 & 0.500 & 0.500 \\",
        r"a & \textbf{0.700} & \textbf{0.700} & 0.700 & \textbf{0.700} \\[-2pt]",
        r"b & 0.600 & 0.600 & \textbf{0.800} & 0.600 \\[-2pt]",
    ]:
        assert expected in lines
    assert r"{\scriptsize {[}0.780, 0.810{]}}" in lines[-4]


def test_a_score_on_seen_scenes_is_marked_and_never_bold(tmp_path):
    write_run(tmp_path / "a", make_row(0.9, agent="a", seen_scenes=2))
    write_run(tmp_path / "b", make_row(0.6, agent="b"), make_row(0.6, agent="b", grid=8))
    table = format_table(tmp_path)
    assert r"a & 0.900$^\dagger$ & -- \\" in table and r"b & \textbf{0.600}" in table


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_with_any_names_and_sizes(hostile_report, tmp_path):
    write_run(tmp_path / "wide", *(make_row(0.5, budget=budget) for budget in range(1, 41)))
    rows = [{"variant": f"v{i}", **make_row(0.5, seen_scenes=i or None)} for i in range(20)]
    write_results(tmp_path / "long", rows)
    report.write_report([tmp_path, hostile_report], tmp_path, label="tab:main_1")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        r"\input{report-table}\clearpage\includegraphics[width=5cm]{report-figures/sr-by-budget-1}"
        r"\input{report}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL)
    assert process.returncode == 0, process.stdout
    assert not re.search(b"Overfull|too large", process.stdout)
    assert r"\newlabel{tab:main_1}{{1}" in (tmp_path / "paper.aux").read_text()


def test_names_stay_text_in_every_format(hostile_report):
    page = ParsedPage(hostile_report / "report.html")
    assert "script" not in page.tags
    assert page.text.count(HOSTILE_NAME) > 5
    assert all(link.startswith(("data:", "#")) for link in page.links)
    figure = ParsedPage(hostile_report / "report-figures/sr-by-distance-1.svg")
    assert HOSTILE_NAME in figure.text and "_private" in figure.text

    with (hostile_report / "report.csv").open(encoding="utf-8", newline="") as file:
        first = next(csv.DictReader(file))
    assert (first["variant"], first["data"], first["sr"]) == (*["'" + HOSTILE_NAME] * 2, "0.4")

    tokens = MarkdownIt().enable("table").parse((hostile_report / "report.md").read_text("utf-8"))
    inline = [token.children for token in tokens if token.children]
    assert {child.type for children in inline for child in children} == {"text"}
    assert HOSTILE_NAME in [children[0].content for children in inline]

    escaped = r"\$\textbackslash{}nope\{ \& 50\% \#1 a\_b\textbar{}c {[}l{]}(u) {*}e{*}"
    for name in ("report.tex", "report-table.tex"):
        assert escaped in (hostile_report / name).read_text("utf-8")


def test_each_chart_is_stored_as_svg_and_as_pdf_with_truetype_fonts(hostile_report):
    directory = hostile_report / "report-figures"
    expected = {f"{m}-by-distance-1.{suffix}" for m in ("sr", "sg") for suffix in ("pdf", "svg")}
    assert {path.name for path in directory.iterdir()} == expected
    pdf = (directory / "sg-by-distance-1.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf


def test_the_sg_chart_shows_the_blind_routes(tmp_path):
    rows = load_summary(write_run(tmp_path, make_row(0.6))).reset_index().to_dict("records")
    chart = charts.build_distance_chart(rows, "sg", 0)
    assert chart.points[["x", "y", "blind"]].values.tolist() == [[4, 0.4, 0.75], [5, 0.4, 0.75]]
    rendered = plots.render_chart(chart, plots.assign_line_styles(["dyncur"]), "test")
    assert b"blind routes" in rendered.files["svg"] and b"dasharray" in rendered.files["svg"]


def test_an_agent_has_one_colour_on_every_chart(tmp_path):
    write_run(tmp_path / "a", make_row(0.7, agent="ppo"))
    write_run(tmp_path / "b", make_row(0.6), make_row(0.5, budget=8))
    report.write_report(tmp_path, tmp_path)
    styles = plots.assign_line_styles(list(BUILT_IN["agent"]))
    for name, agents in [
        ("sr-by-distance-1", ["dyncur"]),
        ("sg-by-distance-2", ["dyncur", "ppo"]),
        ("sr-by-budget-1", ["dyncur", "ppo"]),
    ]:
        svg = (tmp_path / "report-figures" / f"{name}.svg").read_text("utf-8")
        assert {c for c in plots.COLOURS if c in svg} == {styles[agent].colour for agent in agents}


def test_variants_get_distinct_styles():
    styles = list(plots.assign_line_styles([f"v{index}" for index in range(30)]).values())
    assert len({style.colour for style in styles[: len(plots.COLOURS)]}) == len(plots.COLOURS)
    assert len(set(styles)) == 30


def test_qualifications_reach_every_format(tmp_path):
    row = make_row(0.7, data="synthetic", blind_exact=False, seen_scenes=3, sampled=True)
    write_run(tmp_path, row, row | {"budget": 8, "seen_scenes": None}, data=["synthetic"])
    report.write_report(tmp_path, tmp_path)
    for suffix in ("html", "md", "tex"):
        text = (tmp_path / f"report.{suffix}").read_text("utf-8")
        for note in ("at least 0.500", "at most +0.200", "NOT HELD OUT: 3 ", "unknown", "sampled"):
            assert note in text
    assert "on synthetic scenes" in ParsedPage(tmp_path / "report.html").text
    table = (tmp_path / "report-table.tex").read_text("utf-8")
    for note in (r"$\geq$0.500", "Not held out", "unknown", "sampled", "synthetic scenes"):
        assert note in table


def test_learning_curves_are_means_over_seeds_beside_the_blind_line(tmp_path):
    write_seeds(tmp_path, "dyncur", [0.5, 0.6])
    for seed in range(2):
        rounds = [{"step": step, "sr": step / 100 + seed / 10} for step in (10, 20)]
        training = {"curves": {"pretrain": [{"step": 1}], "ppo": rounds}}
        training["val"] = {"blind_sr": 0.8, "blind_exact": True}
        store.write_json(tmp_path / f"dyncur-{seed}" / "training.json", training)
    (chart,) = charts.build_learning_curves(report.load(tmp_path), ["dyncur"])
    assert chart.title == "Val SR during ppo"
    assert np.allclose(chart.points[["x", "y", "blind"]], [[10, 0.15, 0.8], [20, 0.25, 0.8]])


def test_the_users_matplotlib_settings_are_neither_used_nor_changed(tmp_path, monkeypatch):
    monkeypatch.setitem(matplotlib.rcParams, "text.usetex", True)
    monkeypatch.setitem(matplotlib.rcParams, "backend", "pdf")
    page = ParsedPage(report.write_report(write_run(tmp_path, make_row(0.6)), tmp_path))
    assert "distance C" in page.text
    assert (matplotlib.rcParams["text.usetex"], matplotlib.get_backend()) == (True, "pdf")


def test_a_large_sweep_has_a_short_page_and_a_complete_csv(tmp_path):
    rows = [
        {"variant": f"v{i}.", **make_row(0.1 + i / 500, seed)}
        for i in range(200)
        for seed in (0, 1)
    ]
    write_results(tmp_path, rows)
    page = ParsedPage(report.write_report(tmp_path, tmp_path, baseline="v3."))
    assert all(text in page.text for text in ("v199.", "v3.", "30 of 200 rows"))
    assert "v100." not in page.text
    assert len((tmp_path / "report.csv").read_text("utf-8").splitlines()) == 201


@pytest.mark.parametrize(
    "name", ["report.html", "report.csv", "report.gif", "report-figures/sr-by-distance-1.pdf"]
)
def test_a_file_that_no_report_wrote_is_never_replaced(tmp_path, name):
    source, path = write_run(tmp_path / "run", make_row(0.6)), tmp_path / "paper" / name
    store.write_text(path, "my own")
    with pytest.raises(AGLError, match="is not from agl report"):
        report.write_report(source, tmp_path / "paper")
    assert path.read_text() == "my own" and not (tmp_path / "paper/report.md").exists()


def test_a_new_report_deletes_outdated_figures_but_not_copies(tmp_path):
    report.write_report(write_run(tmp_path, make_row(0.6), make_row(0.5, budget=8)), tmp_path)
    outdated = tmp_path / "report-figures/sr-by-budget-1.pdf"
    copy = shutil.copy(outdated, outdated.with_stem("figure-2"))
    report.write_report(write_run(tmp_path, make_row(0.6)), tmp_path)
    assert copy.exists() and not outdated.exists()


def test_the_command_writes_several_directories_to_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_seeds(tmp_path, "a", [0.5, 0.7])
    assert main(["report", "a-0", "a-1", "--baseline", "a"]) == 0
    assert "| a | 2 | 0.600 [0.000, 1.000] |" in (tmp_path / "report/report.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no directory was given"),
        (["nowhere"], "is not a directory"),
        (["empty"], "no finished search results"),
        (["a-0", "a-1", "--out", "a-0"], "belongs to one run"),
        (["a-0", "--label", "a}b"], "label must consist of"),
    ],
)
def test_the_command_refuses_invalid_arguments(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_seeds(tmp_path, "a", [0.5, 0.7])
    (tmp_path / "empty").mkdir()
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err
