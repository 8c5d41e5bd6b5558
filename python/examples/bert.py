"""BERT with a BCE head, on texts of varying length. A rank with longer texts holds the others up.

torchrun --nproc-per-node 2 bert.py [--frozen] [--balanced] [--stock]
"""

import argparse
import itertools
import random
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from harness import Run

OPINIONS = ["the film was dull and far too long .", "the film was clever and a joy to watch ."]


class Classifier(nn.Module):
    def __init__(self, name: str, *, is_frozen: bool) -> None:
        super().__init__()
        self.bert = (
            AutoModel.from_pretrained(name).requires_grad_(not is_frozen).train(not is_frozen)
        )
        self.head = nn.Linear(self.bert.config.hidden_size, 1)

    def forward(self, **tokens: Tensor) -> Tensor:
        scores: Tensor = self.head(self.bert(**tokens).pooler_output)
        return scores.squeeze(1)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="google-bert/bert-base-uncased", help="a name or a folder")
parser.add_argument("--batch", type=int, default=4, help="for each rank")
parser.add_argument("--frozen", action="store_true", help="train the head alone")
parser.add_argument("--balanced", action="store_true", help="give all ranks like lengths: the cure")
run = Run(parser)

tokenizer = AutoTokenizer.from_pretrained(run.args.model)
model = run.wrap(Classifier(run.args.model, is_frozen=run.args.frozen))
optimizer = run.adam(model, lr=1e-3 if run.args.frozen else 2e-5)


def batches() -> Iterator[tuple[list[str], list[int]]]:
    """Reviews that are stored by length, so each rank's stretch has longer ones than the last's."""
    dice = random.Random(run.rank)
    for number in itertools.count():
        place = (number if run.args.balanced else run.rank) % run.ranks / max(run.ranks - 1, 1)
        labels = [dice.randrange(2) for _ in range(run.args.batch)]
        sentences = [dice.randint(1, 2) + round(10 * place) for _ in labels]
        yield (
            [" ".join([OPINIONS[it]] * n) for it, n in zip(labels, sentences, strict=True)],
            labels,
        )


def step(_: int, batch: tuple[list[str], list[int]]) -> Tensor:
    tokens = tokenizer(batch[0], padding=True, return_tensors="pt").to(run.device)
    optimizer.zero_grad()
    labels = torch.tensor(batch[1], dtype=torch.float32, device=run.device)
    loss = F.binary_cross_entropy_with_logits(model(**tokens), labels)
    loss.backward()
    optimizer.step()
    return loss


run.train(batches(), step, model=model)
