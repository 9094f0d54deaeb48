"""Stage I, second phase: instruction-tune the language model's last layers (eq. 1)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agl_encoders.retrieval.datasets.corpus import Corpus
from agl_encoders.unigeo.feature_store import FeatureStore
from agl_encoders.unigeo.model import CHUNK_SIZE, UniGeo
from agl_encoders.unigeo.modules import prompting
from agl_encoders.unigeo.modules.backbone import MultimodalBackbone
from agl_encoders.unigeo.modules.prompting import Prompt
from agl_encoders.unigeo.training.losses import IGNORE_INDEX, compute_answer_loss
from agl_env import store
from agl_env.training.stage import TrainingStage
from agl_env.training.supervised import train_model

STAGE_NAME = "describe"  # stored: it names the checkpoint and seeds the random generators
FINGERPRINT_PREFIX = "lessons"  # part of stored cache keys
VAL_INSTRUCTION_COUNT = 32


class InstructionDataset:
    """Prompts with answers, cached as the states below the last `trained_layer_count` layers."""

    def __init__(self, backbone: MultimodalBackbone, trained_layer_count: int) -> None:
        self.backbone, self.frozen_depth = backbone, backbone.depth - trained_layer_count
        self.state_locations: list[tuple[FeatureStore, int]] = []
        self.answer_ids: list[list[int]] = []

    def __len__(self) -> int:
        return len(self.answer_ids)

    def add_examples(self, examples: Sequence[tuple[Prompt, str]], max_tokens: int) -> None:
        """Append (prompt, answer) `examples`, truncating each answer to `max_tokens`."""
        backbone, keys, examples_by_key = self.backbone, [], {}
        stop_ids = backbone.tokenize(backbone.family.stop, allow_special_tokens=True)
        separator = "" if backbone.family.assistant.endswith("\n") else " "
        for prompt, answer in examples:
            token_ids = backbone.tokenize(separator + answer)[:max_tokens] + stop_ids
            self.answer_ids.append(token_ids)
            digest = store.compute_digest(*map(store.compute_array_digest, prompt.render_images()))
            keys.append(f"{digest} {prompt.text} {token_ids}")
            examples_by_key[keys[-1]] = prompt, token_ids

        def compute(batch: list[str]) -> list[np.ndarray]:
            prompts, answers = zip(*(examples_by_key[key] for key in batch), strict=True)
            sequences = [
                torch.cat([prefix, backbone.embed_tokens(answer[:-1])])
                for prefix, answer in zip(
                    prompting.embed_prompts(backbone, prompts), answers, strict=True
                )
            ]
            states = backbone.compute_hidden_states(sequences, self.frozen_depth)
            return [tensor.cpu().numpy() for tensor in states]

        fingerprint = backbone.compute_image_fingerprint(FINGERPRINT_PREFIX, self.frozen_depth)
        features = FeatureStore(fingerprint, keys, compute)
        self.state_locations += [(features, row) for row in range(len(features))]

    def compute_loss(self, indices: Sequence[int]) -> Tensor:
        """Run the trained layers on the examples at `indices`, and return the answer loss."""
        backbone, locations = self.backbone, (self.state_locations[index] for index in indices)
        sequences = [torch.from_numpy(features.read_rows([row])[0]) for features, row in locations]
        targets = torch.full((len(sequences), max(map(len, sequences))), IGNORE_INDEX)
        for target, sequence, index in zip(targets, sequences, indices, strict=True):
            answer = self.answer_ids[index]
            target[len(sequence) - len(answer) : len(sequence)] = torch.tensor(answer)
        padded = pad_sequence(sequences, batch_first=True).to(backbone.device)
        states = backbone.slice_decoder(self.frozen_depth)(inputs_embeds=padded, use_cache=False)[0]
        output_head = backbone.model.get_output_embeddings()
        return compute_answer_loss(states, targets.to(states.device), output_head)


def train_description(model: UniGeo, train: Corpus, val: Corpus, stage: TrainingStage) -> None:
    """Train `model.tail`, ending with the weights that have the lowest answer loss on `val`."""
    settings = model.settings.describe
    train_set, train_features = _build_instruction_dataset(model, train, settings.examples)
    val_set, val_features = _build_instruction_dataset(model, val, VAL_INSTRUCTION_COUNT)

    def compute_losses(rng: np.random.Generator) -> dict[str, Tensor]:
        indices = rng.integers(len(train_set), size=settings.batch).tolist()
        with model.tail.inject_features(train_features[indices]):
            return {"describe": train_set.compute_loss(indices)}

    def compute_val_metrics() -> dict[str, float]:
        with model.tail.inject_features(val_features):
            return {"score": -float(val_set.compute_loss(range(len(val_set))))}

    tail, stage = model.tail.requires_grad_(), stage.with_name(STAGE_NAME)
    train_model(tail, compute_losses, settings, stage, compute_val_metrics, rounds=4)


def _build_instruction_dataset(
    model: UniGeo, corpus: Corpus, count: int
) -> tuple[InstructionDataset, Tensor]:
    """Return up to `count` instructions, and their shortcut features."""
    dataset, features = InstructionDataset(model.backbone, model.settings.describe.layers), []
    order = list(enumerate(np.random.default_rng(0).permutation(len(corpus.captions))[:count]))
    for start in range(0, len(order), CHUNK_SIZE):
        examples = [
            _build_instruction(model, corpus, number, caption_index)
            for number, caption_index in order[start : start + CHUNK_SIZE]
        ]
        dataset.add_examples(examples, 2 * model.settings.text_length)
        features.append(model.compute_shortcut_features([prompt for prompt, _ in examples]))
    return dataset, torch.cat(features)


def _build_instruction(
    model: UniGeo, corpus: Corpus, number: int, caption_index: int
) -> tuple[Prompt, str]:
    """By `number`, half describe a region, a quarter caption an image, a quarter refine a query."""
    rng, settings = np.random.default_rng(number), model.settings
    row, caption = corpus.captions[caption_index]
    record = corpus.records[row]
    image = record.image.read()
    region = record.regions[int(rng.integers(len(record.regions)))] if record.regions else None
    if region and number % 2:
        return prompting.build_region_prompt(image, region.box, settings.describe.crop), region.text
    if number % 4:
        return Prompt([image], prompting.CAPTION_PROMPT), caption
    if region:
        query, detail = caption, region.text
    else:
        beginning, _, detail = caption.rpartition(". ")
        query = f"{beginning or detail}."
    distractor = corpus.records[int(rng.integers(len(corpus.records)))].image.read()
    prompt = prompting.build_refinement_prompt(
        model.backbone, [image, distractor], query, settings.text_length
    )
    return prompt, detail
