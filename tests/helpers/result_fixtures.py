"""Result rows and directories with chosen scores, for tests of reports."""

from html.parser import HTMLParser

from agl_env import store
from agl_experiments import report
from agl_experiments.artifacts.result_schema import FAILURE_KINDS
from agl_experiments.artifacts.results import write_results
from agl_experiments.config import Config

LOWER_MARGIN, UPPER_MARGIN = 0.02, 0.01


def make_row(sr, seed=0, **fields):
    blind_sr = fields.get("blind_sr", 0.5)
    means = {"sr": sr, "sg": 1 - sr, "lift": sr - blind_sr}
    scores = means | {"blind_sr": blind_sr, "blind_sg": 0.75}
    scores |= {f"{k}_ci": [mean - LOWER_MARGIN, mean + UPPER_MARGIN] for k, mean in means.items()}
    return {
        **{"agent": "dyncur", "data": "city", "split": "test", "cue": "aerial", "grid": 5},
        **{"budget": 10, "protocol": "standard", "control": "none", "gap": 0.0, "seed": seed},
        **{"scenes": 30, "seen_scenes": 0, "sampled": False, "episodes": 7800},
        **scores,
        **{"blind_exact": True, "random_sr": 0.06, "by_distance": {"4": scores, "5": scores}},
        "failures": dict.fromkeys(FAILURE_KINDS, (1 - sr) / 5),
        **{"revisit_rate": 0.1, "excess_steps": None, "sr_residuals": [0.001, -0.001] * 15},
        **fields,
    }


def convert_to_release_row(row):
    """Drop the fields that the first release did not store."""
    added = ("sg_ci", "lift_ci", "blind_sg", "revisit_rate_ci", "excess_steps_ci", "sr_residuals")
    by_distance = {
        distance: {key: scores[key] for key in ("sr", "sg", "blind_sr")}
        for distance, scores in row["by_distance"].items()
    }
    return {key: row[key] for key in row if key not in added} | {"by_distance": by_distance}


def write_run(directory, *rows, job_fields=None, **settings):
    settings = {"data": ["/data/city"], "seed": rows[0]["seed"]} | settings
    job = Config.load(**settings).model_dump(mode="json", exclude={"device"})
    job |= {"command": "run", "imagery": "a"} | (job_fields or {})
    store.write_json(directory / "job.json", job)
    write_results(directory, rows)
    return directory


def write_seeds(parent, agent, scores, first_seed=0):
    for seed, sr in enumerate(scores, first_seed):
        write_run(parent / f"{agent}-{seed}", make_row(sr, seed, agent=agent))


def write_sweep(directory, trials):
    """`trials` holds (label, params, row) triples."""
    rows = []
    for index, (label, params, row) in enumerate(trials):
        write_run(directory / "trials" / str(index), row, **params)
        rows.append({"variant": label, **row, "params": params, "trial": f"trials/{index}"})
    store.write_json(directory / "job.json", {"command": "sweep"})
    write_results(directory, rows)
    return rows


def load_summary(*directories, baseline=None):
    return report.summarise(report.load(*directories), baseline).set_index("variant")


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data
