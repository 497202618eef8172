#!/usr/bin/env python3
"""Run lm-evaluation-harness through Siskin's server and through transformers, and compare.

    pip install 'lm-eval[api,hf]'
    siskin pull HuggingFaceTB/SmolLM2-135M-Instruct --quantize none
    harness.py ~/.local/share/siskin/models/HuggingFaceTB--SmolLM2-135M-Instruct \
        HuggingFaceTB/SmolLM2-135M-Instruct

The task is made here, from a seed, so that no data set is downloaded: choose how a passage of our
test prose goes on, among four continuations. Fails unless both choose the same for every question,
and their log-likelihoods agree. Anything after the two models goes to `siskin serve`.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import lm_eval  # type: ignore[import-not-found, import-untyped]
import numpy as np
from server import Server
from verify import HERE

TASK = "continuations"
QUESTIONS, CHOICES, CONTEXT_WORDS = 100, 4, 24
# In nats, for a whole continuation.
MEAN_ERROR, WORST_ERROR = 0.02, 0.1


def write_task(folder: Path) -> dict[str, Any]:
    """Write the questions, and return the task's configuration."""
    words = (HERE.parent / "tests/fixtures/prose.txt").read_text().split()
    draw, path = random.Random(1), folder / "questions.jsonl"
    with path.open("w") as file:
        for _ in range(QUESTIONS):
            length, label = draw.randint(1, 4), draw.randrange(CHOICES)
            starts = draw.sample(range(CONTEXT_WORDS, len(words) - length), CHOICES)
            context = " ".join(words[starts[label] - CONTEXT_WORDS : starts[label]])
            choices = [" ".join(words[start : start + length]) for start in starts]
            print(json.dumps({"context": context, "choices": choices, "label": label}), file=file)
    return {
        "task": TASK,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }


def evaluate(task: dict[str, Any], back_end: str, **arguments: Any) -> tuple[Any, Any]:
    """Return each choice's log-likelihood, and whether greedy decoding would have written it."""
    outcome = lm_eval.simple_evaluate(
        model=back_end, model_args=arguments, tasks=[task], batch_size=8, device="cpu"
    )
    scores = outcome["results"][TASK]
    print(f"{back_end}: acc {scores['acc,none']:.3f}, acc_norm {scores['acc_norm,none']:.3f}")
    samples = sorted(outcome["samples"][TASK], key=lambda sample: sample["doc_id"])
    answers = np.array([sample["filtered_resps"] for sample in samples], dtype=float)
    return answers[..., 0], answers[..., 1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="for Siskin")
    parser.add_argument("pretrained", help="the same, for transformers")
    arguments, others = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as name:
        task = write_task(Path(name))
        with Server(arguments.model, Path(name), "--prompt-cache=memory", *others) as server:
            ours, our_greedy = evaluate(
                task,
                "local-completions",
                base_url=f"{server.url}/v1/completions",
                model=arguments.model.name,
                tokenizer=arguments.pretrained,
                tokenizer_backend="huggingface",
            )
        theirs, greedy = evaluate(task, "hf", pretrained=arguments.pretrained, dtype="float32")

    errors, same = abs(ours - theirs), ours.argmax(1) == theirs.argmax(1)
    print(f"the same choice in {same.sum()} of {same.size} questions")
    print(f"the same `is_greedy` for {(our_greedy == greedy).sum()} of {greedy.size} choices")
    print(f"log-likelihoods differ by {errors.mean():.4f} on average, {errors.max():.4f} at most")
    sys.exit(not (same.all() and errors.mean() <= MEAN_ERROR and errors.max() <= WORST_ERROR))
