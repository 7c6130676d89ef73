"""Classify shifted, noisy signals: one small network on invariants, and the same on raw rows."""

import torch

import mra_torch as mra


def network(inputs, classes):
    return torch.nn.Sequential(
        torch.nn.Linear(inputs, 64), torch.nn.ReLU(), torch.nn.Linear(64, classes)
    )


def accuracy(model, train, test, steps):
    optimiser = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        batch = torch.randint(len(train.labels), (128,))
        loss = torch.nn.functional.cross_entropy(
            model(train.observations[batch]), train.labels[batch]
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    with torch.no_grad():
        return float((model(test.observations).argmax(1) == test.labels).float().mean())


def main(d=64, classes=10, n=1000, sigma=1.0, steps=400):
    torch.manual_seed(0)
    signals = torch.randn(classes, d)
    train, test = (
        mra.simulate(signals, n, sigma, seed=0),
        mra.simulate(signals, 2000, sigma, seed=1),
    )
    features = mra.nn.Invariants(d)
    models = {
        "invariants": torch.nn.Sequential(features, network(features.output_size, classes)),
        "raw rows": network(d, classes),
    }
    return {name: accuracy(model, train, test, steps) for name, model in models.items()}


if __name__ == "__main__":
    for name, value in main().items():
        print(f"{name:>10}: {value:.1%} of unseen rows")
