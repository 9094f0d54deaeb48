"""The examples in the README and the docs run as written, from an unrelated directory."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from functools import wraps
from pathlib import Path

import pytest
import tyro

import tiny
from agl_experiments import Config, read_results
from agl_experiments.cli.main import main
from agl_experiments.sweep.spec import SweepSpec
from sweep_toys import write_dataset

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
PAGES_WITH_OWN_TESTS = {"extending", "reports", "piis", "unigeo"}  # their examples need files


def read_code_blocks(page):
    """Return the language and the code of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.M | re.S)


def list_pages_with_examples():
    return [
        page.stem
        for page in sorted(ROOT.glob("docs/*.md"))
        if page.stem not in PAGES_WITH_OWN_TESTS
        and any(language in ("python", "sh") for language, _ in read_code_blocks(page))
    ]


def run_examples(page, directory):
    """Save the blocks that start with a file name, run the others, and return their outputs."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    interpreters, outputs = {"python": [sys.executable], "sh": ["sh", "-e"]}, []
    for language, code in read_code_blocks(page):
        if file_name := re.match(r"# (\w+\.\w+)\n", code):
            (directory / file_name[1]).write_text(code)
        elif language in interpreters:
            (directory / "example").write_text(code)
            command, environment = [*interpreters[language], "example"], os.environ | {"PATH": path}
            output = subprocess.check_output(command, cwd=directory, env=environment, text=True)
            outputs.append(output)
    return outputs


def test_the_readme_example_trains_and_scores_on_the_shipped_matcher(tmp_path, monkeypatch, capsys):
    ((_, code),) = read_code_blocks("README.md")
    data = write_dataset(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    exec(code.replace('"data/masa"', repr(data)).replace("60_000", "4096"), {})
    words = capsys.readouterr().out.replace(",", "").split()
    assert float(words[-1]) == 0.797 and float(words[1]) > 0.1  # a random walk scores 0.062


@pytest.mark.parametrize("page", list_pages_with_examples())
def test_the_examples_of_a_page_run(page, tmp_path):
    assert run_examples(f"docs/{page}.md", tmp_path)


def test_the_example_config_and_sweep_file_are_valid():
    config, sweep = (
        tomllib.loads(dict(reversed(read_code_blocks(f"docs/{page}.md")))["toml"])
        for page in ("runs", "sweeps")
    )
    assert Config.load(**config).reward.gate == "sine"
    assert [variant.label for variant in SweepSpec.load(sweep).expand_variants()] == [
        f"{name}, ppo.lr={lr}" for name in ("full", "plain") for lr in (0.0003, 0.001)
    ]


def test_the_extension_guide_produces_a_sweep_that_can_be_reported(tmp_path):
    run_examples("docs/extending.md", tmp_path)
    assert len(SweepSpec.load(tmp_path / "novelty.toml").expand_variants()) == 3
    assert "revisit" in run_examples("docs/reports.md", tmp_path)[0]  # it reads runs/
    trials = sorted((row["variant"], row["seed"]) for row in read_results(tmp_path / "runs/mine"))
    variants = ["colour", "dyncur", "revisit", "straight"]
    assert trials == [(variant, seed) for variant in variants for seed in (0, 1)]


def test_the_piis_example_scores_the_trained_and_the_frozen_model(tmp_path):
    tiny.write_timm_model(
        tmp_path / "resnet18.a1_in1k"
    )  # a directory of that name needs no download
    (output,) = run_examples("docs/piis.md", tmp_path)
    assert output.count("piis-n") == output.count("frozen") == 2


def test_the_unigeo_example_prints_a_box(tmp_path):
    for directory in ("unigeo", "runs/unigeo"):  # the backbone's path is relative
        shutil.copytree(ROOT / "tests/format1/unigeo", tmp_path / directory)
    (output,) = run_examples("docs/unigeo.md", tmp_path)
    assert "Box(x=" in output


def test_every_command_in_the_docs_parses(tmp_path, monkeypatch):
    """Most need data or minutes, so each stops once it is parsed. Synopses are skipped."""

    class ParsingFinished(BaseException):
        pass

    def parse_and_stop(target, **options):
        parse(
            target if isinstance(target, type) else wraps(target)(lambda *_, **__: None), **options
        )
        raise ParsingFinished

    parse, commands = tyro.cli, []
    monkeypatch.setattr(tyro, "cli", parse_and_stop)
    monkeypatch.chdir(tmp_path)
    for page in PAGES:
        text = page.read_text("utf-8").replace("\\\n", " ")
        text = text.replace(" N ", " 1 ").replace(" FLAGS", "")
        lines = re.findall(r"^ *(?:agl|accelerate launch -m agl_experiments) (.*)", text, re.M)
        commands += [line for line in lines if not re.search(r"[\[|]|\.toml| N$|^--version", line)]
    assert len(commands) > 50
    for command in commands:
        with pytest.raises(ParsingFinished):
            pytest.fail(f"agl {command} returned {main(shlex.split(command, comments=True))}")


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda page: page.name)
def test_links_outside_the_site_resolve(page):
    """`make docs` checks the links of the pages under docs/."""
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8").lower(), re.M)
            slugs = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in slugs, f"{target}#{anchor}"


def test_the_results_page_links_every_topic():
    index = (ROOT / "docs/results.md").read_text("utf-8")
    topics = [page.name for page in ROOT.glob("docs/results/*.md")]
    assert [name for name in topics if f"(results/{name})" not in index] == []
