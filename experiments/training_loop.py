"""Log bias and variance each epoch from a plain training loop, with one tensor function and nothing else of ours."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

from bvd_torch import zero_one


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--members", type=int, default=10)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    x = torch.tensor(pixels).float() / 16
    y = torch.tensor(labels)
    pool, points = torch.randperm(len(x)).tensor_split([1000])

    models = [nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)) for _ in range(arguments.members)]
    optimizers = [torch.optim.Adam(model.parameters(), lr=0.01) for model in models]
    samples = pool.chunk(len(models))  # they share no row, so the variance is that over fresh training sets
    for epoch in range(1, arguments.epochs + 1):
        for model, optimizer, rows in zip(models, optimizers, samples, strict=True):
            for batch in rows[torch.randperm(len(rows))].split(50):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
                optimizer.step()
        with torch.no_grad():
            terms = zero_one(torch.stack([model(x[points]) for model in models]), y[points])
        errors = terms.stderr
        print(
            f"epoch {epoch:3}  loss {terms.loss:.3f}  bias {terms.bias:.3f} ± {errors.bias:.3f}  "
            f"variance {terms.variance:.3f} ± {errors.variance:.3f}"
        )


if __name__ == "__main__":
    main()
