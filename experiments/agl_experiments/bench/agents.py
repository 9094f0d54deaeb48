"""Training and evaluation rates. Scenes are synthetic and weights random, which changes no cost."""

from dataclasses import replace

import numpy as np
import torch

from agl_agents.belief.agent import Belief
from agl_agents.common.rollout import run_episodes
from agl_agents.dyncur import DynCur
from agl_agents.history.pretraining import create_pretraining_loop
from agl_agents.ppo.algorithm import StackedPPO
from agl_env.core.feature_tables import FeatureTables
from agl_env.core.simulator import SearchSimulator
from agl_env.data.datasets.catalog import open_dataset
from agl_env.data.scene import ArrayImage, Scene
from agl_env.data.synthetic import Synthetic
from agl_env.features.extractor import FeatureExtractor
from agl_env.training.capture import CapturedFunction
from agl_env.training.cohort import Cohort
from agl_env.training.stage import TrainingStage
from agl_experiments.bench.case import Case, Setup, Work, create_counted_work
from agl_experiments.bench.envs import create_minigrid_baseline
from agl_experiments.config import Config
from agl_experiments.sweep.spec import SweepSpec

UNBATCHED_BASELINE = "one episode at a time, fp32, no cache"
PAPER_FEATURE_SIZE = 512
UPDATES_PER_CALL = 4
build_feature_extractor = FeatureExtractor.build_feature_extractor


def _create_simulator(
    config: Config, device: torch.device, feature_size: int = 0
) -> SearchSimulator:
    """With `feature_size`, the features are random vectors of that width."""
    scenes = open_dataset("synthetic").scenes("train", config.grid)
    if feature_size:
        rows = np.random.default_rng(0).standard_normal((config.grid**2, feature_size), np.float32)
        scenes = [replace(scene, features=lambda layer: rows) for scene in scenes]
    tables = FeatureTables(scenes, config.grid, "aerial", build_feature_extractor()).to(device)
    return SearchSimulator(tables, config.train_protocol, config.budget)


def _create_agent(config: Config, simulator: SearchSimulator) -> DynCur:
    torch.manual_seed(config.seed)
    tables = simulator.tables
    sizes = {"patch": tables.patches.shape[1], "cue": tables.cues.shape[1]}
    return DynCur(config, sizes).to(tables.goal.device)


class _PPOWork:
    """Iterations of PPO with every epoch of every update, as no trial stops early."""

    def __init__(self, algorithm: StackedPPO, cuda_graphs: bool, update_count: int) -> None:
        self.algorithm, self.update_count = algorithm, update_count
        self.iterate = CapturedFunction(algorithm.run_iteration, algorithm.device, cuda_graphs)
        algorithm.coefficients["target_kl"].fill_(torch.inf)
        rngs = map(np.random.default_rng, range(algorithm.trial_count))
        algorithm.uniform.seed_streams(dict(enumerate(rngs)))
        algorithm.uniform.draw_values()
        algorithm.start_episodes()

    def __call__(self) -> int:
        for _ in range(self.update_count):
            self.algorithm.uniform.draw_values()
            self.iterate()
        return self.update_count * self.algorithm.sample_count * self.algorithm.trial_count

    def get_details(self) -> dict[str, float]:
        return {"capture_seconds": self.iterate.capture_seconds} if self.iterate.enabled else {}


def _create_unbatched_work(
    agent: DynCur, simulator: SearchSimulator, episode_count: int, count_steps: bool
) -> Work:
    """As the published code acts, with the whole history at each step. It makes no update."""
    rng, model = np.random.default_rng(0), agent.history

    @torch.no_grad()
    def work() -> int:
        step_count = 0
        for _ in range(episode_count):
            state = simulator.sample_state(rng, 1)
            features: list[torch.Tensor] = []
            actions = state.cell.new_zeros(1, simulator.budget)
            while state.left:
                observations, t = simulator.get_observation(state), len(features)
                features.append(model.encode_features(observations))
                tokens = model.embed_trajectories(
                    observations["cue"], torch.stack(features, 1), actions[:, : t + 1]
                )
                logits = agent.compute_logits(model.transformer(tokens[:, :-1])[:, -1])
                probabilities = logits.softmax(-1) * observations["action_mask"]
                actions[:, t] = torch.multinomial(probabilities, 1)[:, 0]
                state = simulator.step(state, actions[:, t])
            step_count += len(features)
        return step_count if count_steps else episode_count

    return work


def build_ppo_case(setup: Setup) -> Case:
    simulator = _create_simulator(setup.config, setup.device)
    algorithm = DynCur.create_algorithm([_create_agent(setup.config, simulator)], simulator)
    work = _PPOWork(algorithm, setup.config.cuda_graphs, UPDATES_PER_CALL)
    return Case("steps/s", work, *create_minigrid_baseline(), work.get_details)


def build_stacked_ppo_case(setup: Setup, trial_count: int) -> Case:
    """Trials of the reward ablation, from its last variant on, beside one trial in eager mode."""
    simulator = _create_simulator(setup.config, setup.device)
    rewards = [each.config.reward for each in SweepSpec.load("reward-ablation").expand_variants()]
    configs = [
        setup.config.model_copy(update={"seed": seed, "reward": rewards[-1 - seed % len(rewards)]})
        for seed in range(trial_count)
    ]

    def create_work(trials: list[Config], cuda_graphs: bool) -> _PPOWork:
        agents = [_create_agent(config, simulator) for config in trials]
        return _PPOWork(DynCur.create_algorithm(agents, simulator), cuda_graphs, UPDATES_PER_CALL)

    work, eager = create_work(configs, setup.config.cuda_graphs), create_work(configs[:1], False)
    return Case("steps/s", work, "one trial, eager", eager, work.get_details)


def build_paper_ppo_case(setup: Setup) -> Case:
    is_cuda = setup.device.type == "cuda"
    # The published rollout of 640 steps would leave a GPU idle.
    config = Config.load("paper", **{"ppo": setup.config.ppo.model_dump()} if is_cuda else {})
    simulator = _create_simulator(config, setup.device, PAPER_FEATURE_SIZE)
    agent = _create_agent(config, simulator)
    algorithm = DynCur.create_algorithm([agent], simulator)
    work = _PPOWork(algorithm, setup.config.cuda_graphs, UPDATES_PER_CALL if is_cuda else 1)
    baseline = _create_unbatched_work(agent, simulator, 2, count_steps=True)
    return Case("steps/s", work, UNBATCHED_BASELINE, baseline, work.get_details)


def _create_evaluation_work(agent: DynCur | Belief, simulator: SearchSimulator, limit: int) -> Work:
    tasks = simulator.tasks.enumerate_tasks(limit)
    return create_counted_work(lambda: run_episodes(agent, simulator, tasks), len(tasks.start))


def build_evaluation_case(setup: Setup) -> Case:
    config = setup.config
    tables = _create_simulator(config, setup.device).tables
    simulator = SearchSimulator(tables, config.protocol, config.budget)
    agent = _create_agent(config, simulator)
    work = _create_evaluation_work(agent, simulator, 100_000 if tables.goal.is_cuda else 8000)
    baseline = _create_unbatched_work(agent, simulator, 30, count_steps=False)
    return Case("episodes/s", work, UNBATCHED_BASELINE, baseline)


def build_pretraining_case(setup: Setup) -> Case:
    simulator = _create_simulator(setup.config, setup.device)
    models = [_create_agent(setup.config, simulator).history]
    stage = TrainingStage(device=setup.device, cuda_graphs=setup.config.cuda_graphs)

    def create_work(batch: int) -> Work:
        settings = setup.config.pretrain.model_copy(update={"batch": batch, "steps": 30})
        loop = create_pretraining_loop(models, [simulator], simulator, settings)
        loop.validate = lambda: [{}]
        return create_counted_work(
            lambda: loop.train(Cohort([0], [stage]), models), settings.steps * batch
        )

    batch = setup.config.pretrain.batch
    return Case("sequences/s", create_work(batch), "a batch of one", create_work(1))


def build_belief_case(setup: Setup, grid_size: int) -> Case:
    scenes = Synthetic(train=2).scenes("train", grid_size)
    tables = FeatureTables(scenes, grid_size, "aerial", build_feature_extractor(matcher="texture"))
    simulator = SearchSimulator(tables.to(setup.device), "uniform")
    example = simulator.get_observation(simulator.sample_state(np.random.default_rng(0), 1))
    agent = Belief(setup.config, {"match": example["match"].shape[1]}).to(setup.device)
    return Case("episodes/s", _create_evaluation_work(agent, simulator, 200_000 // grid_size**2))


def build_episode_scaling_case(setup: Setup) -> Case:
    simulator = _create_simulator(setup.config, setup.device)
    agent = _create_agent(setup.config, simulator)
    large, small = (_create_evaluation_work(agent, simulator, limit) for limit in (60_000, 6000))
    return Case("episodes/s", large, "a tenth of the episodes", small)


def build_scene_scaling_case(setup: Setup) -> Case:
    """From scenes with cached features to a simulator."""
    rng = np.random.default_rng(0)
    scenes = [
        Scene(str(index), (5, 5), ArrayImage(rng.integers(256, size=(20, 20, 3), dtype=np.uint8)))
        for index in range(2000)
    ]

    def create_work(count: int) -> Work:
        def build_simulator() -> None:
            tables = FeatureTables(scenes[:count], 5, "aerial", build_feature_extractor())
            SearchSimulator(tables, "train")

        return create_counted_work(build_simulator, count)

    return Case("scenes/s", create_work(2000), "a tenth of the scenes", create_work(200))
