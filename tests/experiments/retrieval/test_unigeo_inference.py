"""Evaluation, re-ranking and search with one tiny UniGeo model that has learned."""

import numpy as np
import pytest
from PIL import Image

import tiny
from agl_encoders.retrieval.corpora import open_corpus
from agl_encoders.retrieval.ranking import select_top_k
from agl_encoders.unigeo import calibration
from agl_encoders.unigeo.model import UniGeo
from agl_encoders.unigeo.rerank import GalleryIndex, ScoreWeights
from agl_encoders.unigeo.retrievers import CosineRetriever
from agl_encoders.unigeo.settings import RerankingSettings, UniGeoSettings
from agl_encoders.unigeo.training import adaptation
from agl_env import store
from agl_env.data.oblique import Pose
from agl_env.errors import AGLError
from agl_experiments.artifacts.results import read_results
from agl_experiments.cli.main import main
from agl_experiments.config import Config, merge_tables
from agl_experiments.retrieval import unigeo
from agl_experiments.retrieval.reranking import ABLATIONS
from agl_experiments.run import run

LONGER_TRAINING = {
    "train_scenes": 40,
    "describe": {"steps": 60, "examples": 64, "lr": 1e-2, "crop": False},
    "align": {"steps": 150, "batch": 32, "width": 32},
    "generate": {"steps": 12, "pairs": 32},
    "verify": {"steps": 100, "lr": 3e-3},
}
VAL_SIZE = 180


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("unigeo")
    values = merge_tables(tiny.build_unigeo_settings(root).model_dump(), LONGER_TRAINING)
    with pytest.MonkeyPatch.context() as patch:
        schedule = adaptation.ADAPTER_SCHEDULE.model_copy(update={"steps": 30, "batch": 64})
        patch.setattr(adaptation, "ADAPTER_SCHEDULE", schedule)
        return unigeo.train(UniGeoSettings(**values), root / "model", "cpu")


@pytest.fixture(scope="module")
def results(trained, tmp_path_factory):
    """The rows of a full evaluation, by (direction or task, whether adapted, method)."""
    root = tmp_path_factory.mktemp("eval")
    flags = ["--ablation", "--queries", "60", "--samples", "16", "--pool", "400", "--device", "cpu"]
    flags += ["--inception", tiny.write_timm_model(root / "timm"), "--out", str(root / "out")]
    assert main(["unigeo", "eval", str(trained), *flags]) == 0
    assert all(Image.open(root / "out" / name).width > 999 for name in ("matches.png", "views.png"))
    rows = read_results(root / "out")
    assert all(row["held_out"] for row in rows)
    return {
        (
            row.get("direction") or row["task"],
            "adapted" in row.get("retriever", ""),
            row["method"],
        ): row
        for row in rows
    }


@pytest.mark.parametrize("direction", ["text-to-image", "image-to-text"])
def test_reranking_beats_an_uninformative_retriever(results, direction):
    before, after = (results[direction, False, m]["recall@10"] for m in ("retriever", "unigeo"))
    assert after > before + 0.1 and results[direction, False, "unigeo"]["verifier_weight"] > 0


def test_the_adapter_beats_chance(results):
    assert results["text-to-image", True, "retriever"]["recall@10"] > 0.1


def test_the_ablation_has_a_row_for_each_method(results):
    methods = {method for direction, _, method in results if direction == "text-to-image"}
    assert methods == {"retriever", "unigeo", *ABLATIONS}


@pytest.mark.parametrize(
    ("task", "metric", "method", "baseline"),
    [
        ("grounding", "iou", "unigeo", "wrong picture"),
        ("relations", "accuracy", "unigeo", "majority class"),
        ("relations", "accuracy", "no geometry", "majority class"),
        ("regions", "bleu1", "unigeo", "untuned"),
    ],
)
def test_stage_one_beats_its_baseline(results, task, metric, method, baseline):
    assert results[task, False, method][metric] > results[task, False, baseline][metric]


def test_stage_two_improves_on_its_warm_up(results, trained):
    curves = store.read_json(trained / "training.json")["curves"]
    assert curves["generate"][-1]["score"] > curves["pose-warm-up"][-1]["score"]
    assert results["generate drone", False, "real views"]["heading_error"] < 30


@pytest.fixture(scope="module")
def gallery(trained):
    model = UniGeo.load(trained, "cpu")
    return GalleryIndex(model, open_corpus(model.settings, "val"))


def rank_gallery(gallery, weight=0, query="Mostly forest.", **overrides):
    """Return the gallery scores of `query`, and its candidates."""
    retriever = CosineRetriever("tiny", tiny.Aligned(), gallery.corpus)
    settings = RerankingSettings(**{"pool": 40, "shortlist": 5} | overrides)
    (candidates,) = gallery.find_images([query], retriever, settings)
    return gallery.compute_scores(candidates, ScoreWeights(1, weight), settings), candidates


def test_the_verification_head_changes_only_the_shortlist(gallery):
    (matched, _), (corrected, _) = (
        rank_gallery(gallery, hard_negatives=False),
        rank_gallery(gallery),
    )
    assert set(np.flatnonzero(corrected != matched)) == set(select_top_k(matched, 5))


def test_images_outside_the_pool_keep_the_retrievers_order(gallery):
    scores, candidates = rank_gallery(gallery)
    original, is_outside = candidates.retriever_scores, scores < 0
    assert 40 <= (~is_outside).sum() <= 80 and not is_outside[select_top_k(original, 40)].any()
    assert np.array_equal(scores[is_outside].argsort(), original[is_outside].argsort())


def test_beta_interpolates_between_the_original_and_the_refined_query(gallery):
    scores, candidates = rank_gallery(gallery, hard_negatives=False)
    beta = candidates.beta
    assert 0.12 <= beta <= 0.55 and candidates.refined_query.startswith("Mostly forest. ")
    original, refined = (
        rank_gallery(gallery, hard_negatives=False, beta=(b, b))[0] for b in (0, 1)
    )
    assert scores == pytest.approx((1 - beta) * original + beta * refined)


def test_an_indexed_candidate_scores_as_a_single_pair(gallery):
    model, query = gallery.model, "A river runs north to south."
    scores, _ = rank_gallery(gallery, query=query, pool=256, refine=False, hard_negatives=False)
    assert len(scores) == VAL_SIZE and scores.min() >= 0
    pair = (
        model.encode_texts([query]),
        model.encode_images([gallery.corpus.records[7].image.read()]),
    )
    expected = model.heads.matching(model.heads.fuse_pairs(*pair)).sigmoid()
    assert scores[7] == pytest.approx(float(expected), abs=1e-2)


def test_a_large_retriever_weight_restores_the_retrievers_order(gallery):
    def get_top_three(weight, **overrides):
        return select_top_k(rank_gallery(gallery, weight, refine=False, **overrides)[0], 3).tolist()

    assert get_top_three(200) == get_top_three(0, verify=False) != get_top_three(0)


def evaluate_matrix(trained, directory, name, **flags):
    """Return the text-to-image rows of an identity matrix, which errs on repeated captions only."""
    np.save(directory / "scores.npy", np.eye(VAL_SIZE))
    flags |= {"split": "val", "tasks": "retrieval", "queries": 20, "samples": 2, "refine": False}
    path = str(directory / "scores.npy")
    return unigeo.evaluate(trained, retriever=path, out=directory / name, **flags)[:2]


def test_calibration_keeps_a_better_retriever_that_the_papers_rule_harms(trained, tmp_path):
    _, uncalibrated = evaluate_matrix(trained, tmp_path, "paper", retriever_weight=0)
    retriever, calibrated = evaluate_matrix(
        trained, tmp_path, "val", val_scores=tmp_path / "scores.npy"
    )
    assert calibrated["ap"] >= retriever["ap"] > 0.9 and uncalibrated["ap"] < 0.8


def test_a_matrix_without_val_scores_is_not_reranked(trained, tmp_path, caplog):
    retriever, reranked = evaluate_matrix(trained, tmp_path, "out")
    assert reranked["ap"] == retriever["ap"] and reranked["verifier_weight"] == 0
    assert "give --val-scores" in caplog.text


def test_a_matrix_of_another_shape_is_rejected(trained, tmp_path):
    np.save(tmp_path / "scores.npy", np.eye(5))
    with pytest.raises(AGLError, match=r"numbers of shape \(180, 180\)"):
        unigeo.evaluate(trained, split="val", retriever=str(tmp_path / "scores.npy"))


def test_a_second_search_reuses_the_calibrated_weight(trained, tmp_path, monkeypatch):
    first = unigeo.search(trained, "A lake.", split="val", refine=False, out=tmp_path / "first")
    monkeypatch.delattr(calibration, "calibrate_verifier_weight")
    second = unigeo.search(trained, "A road.", split="val", refine=False, out=tmp_path / "second")
    assert first[0]["verifier_weight"] == second[0]["verifier_weight"] > 0


def test_search_prints_the_refined_query_without_interpreting_markup(trained, tmp_path, capsys):
    query = "[bold]a lake[/] <image> \x1b[2J" + "and trees " * 500
    flags = ["--split", "val", "--retriever-weight", "0", "--out", str(tmp_path)]
    assert main(["unigeo", "search", str(trained), query, *flags]) == 0
    printed = capsys.readouterr().out
    assert "refined: [bold]a lake[/] <image>" in printed and "\x1b" not in printed
    assert [row["rank"] for row in read_results(tmp_path)] == [1, 2, 3, 4, 5]


def test_an_empty_query_is_rejected_before_any_output(trained, tmp_path, capsys):
    assert main(["unigeo", "search", str(trained), " ", "--out", str(tmp_path / "out")]) == 2
    assert "is empty" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_caption_describe_and_ground_return_one_result_per_image(gallery):
    model, images = gallery.model, tiny.make_noise_images(2, 50)
    texts = model.caption(images) + model.describe(images, [(0.5, 0.5, 1, 0.2)] * 2)
    assert len(texts) == 4 and all(texts)
    boxes = np.array(model.ground(images, ["A lake.", "Forest."]))
    assert boxes.shape == (2, 4) and ((boxes > 0) & (boxes < 1)).all()
    with pytest.raises(AGLError, match="box must be"):
        model.describe(images, [None, None])


def test_generated_views_depend_on_the_pose_and_are_repeatable(gallery):
    model, images = gallery.model, tiny.make_noise_images(2, 50)
    north, repeat, east = (model.generate(images, [Pose.looking(h, 40, 2)] * 2) for h in (0, 0, 90))
    assert north.shape == (2, 16, 16, 3) and np.array_equal(north, repeat) and (north != east).any()
    assert model.generate(images, [None, None], to="satellite").std() > 0


@pytest.mark.parametrize(("matcher", "evidence_size"), [("unigeo", 29), ("unigeo-score", 1)])
def test_the_verifier_serves_as_an_agents_matcher(matcher, evidence_size, trained, tmp_path):
    config = Config.load(
        agent="belief", cue="text", encoder=f"unigeo:{trained}", matcher=f"{matcher}:{trained}",
        grid=3, protocol="uniform", train_protocol="uniform", budget=4, train_scenes=40, views=1,
        view_gaps=(), matcher_steps=100, belief={"steps": 100, "batch": 64},
        eval={"split": "train"},
    )  # fmt: skip
    (row,) = run(config, tmp_path)
    assert store.read_metadata(tmp_path / "agent.safetensors")["sizes"]["match"] == evidence_size
    assert row["seen_scenes"] == 40 and row["lift"] > -0.01
