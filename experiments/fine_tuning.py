"""Bias and variance of a fine-tuned language model, by epoch.

The task needs no download of data: tell which of four packages of Python's standard library a sentence of
documentation comes from. The model is MiniLM (23 million parameters), with all but its last layer frozen.
Needs ``pip install transformers``.
"""

import argparse
import ast
import sysconfig
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

import bvd_torch as bvd

PACKAGES = ["asyncio", "email", "logging", "unittest"]


def sentences() -> dict[str, str]:
    """Map the first paragraph of each docstring to its package."""
    found = {}
    for package in PACKAGES:
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
                    found[" ".join(text.partition("\n\n")[0].split())] = package
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a BERT, by name or folder")
    parser.add_argument("--members", type=int, default=5)
    parser.add_argument("--out", type=Path, default="runs/fine_tuning")
    arguments = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()

    labelled = sentences()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(list(labelled), padding=True, truncation=True, max_length=24, return_tensors="pt")
    data = bvd.Data.split(tokens, list(labelled.values()), pool=len(labelled) - 200)

    def model() -> torch.nn.Module:
        module: Any = AutoModelForSequenceClassification.from_pretrained(arguments.model, num_labels=len(PACKAGES))
        module.bert.embeddings.requires_grad_(False)
        module.bert.encoder.layer[:-1].requires_grad_(False)
        return module

    def groups(module: Any) -> list[dict[str, Any]]:
        return [
            {"params": module.bert.parameters(), "lr": 3e-4},
            {"params": module.classifier.parameters(), "lr": 1e-2},
        ]

    def setup(size: int) -> tuple[bvd.Net, bvd.Data, bvd.Disjoint]:
        net = bvd.Net(
            model, epochs=4, batch_size=16, optimizer=torch.optim.AdamW, param_groups=groups, checkpoints=[1, 2]
        )
        return net, data, bvd.Disjoint(arguments.members, size)

    result = bvd.sweep(setup, {"size": [128]}, out=arguments.out)
    print(result.run(size=128), result.table("zero_one").to_string(index=False), sep="\n")
    result.plot("zero_one", x="epoch").savefig(arguments.out / "fine_tuning.png")


if __name__ == "__main__":
    main()
