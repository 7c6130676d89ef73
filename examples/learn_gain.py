"""Learn an instrument's unknown gain per sample, end to end, through `Recover`.

The gain stays put while the signals shift, so it breaks the model. A calibration set whose signals
are known teaches the correction, which then serves for signals that the network has never seen.
"""

import torch

import mra_torch as mra


class Calibrated(torch.nn.Module):
    def __init__(self, d, classes):
        super().__init__()
        self.log_gain = torch.nn.Parameter(torch.zeros(d))
        self.recover = mra.nn.Recover(d, classes)

    def forward(self, rows):
        return self.recover(rows / self.log_gain.exp())


def main(d=16, classes=1, n=1000, sigma=0.2, steps=80):
    torch.manual_seed(0)
    gain = (0.4 * torch.randn(d)).exp()

    def observe(seed):
        signals = torch.randn(classes, d)
        return mra.simulate(signals, n, sigma, seed=seed).observations * gain, signals

    model, loss = Calibrated(d, classes), mra.nn.RhoLoss(relative=True)
    unseen, truth = observe(0)
    before = float(loss(model(unseen).signals.detach(), truth)) ** 0.5
    optimiser = torch.optim.Adam(model.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for step in range(steps):
        rows, signals = observe(1 + step)
        optimiser.zero_grad()
        loss(model(rows).signals, signals).backward()
        optimiser.step()
        schedule.step()
    with torch.no_grad():
        after = float(loss(model(unseen).signals, truth)) ** 0.5
        return {
            "error before": before,
            "error after": after,
            "error of the gain": float((model.log_gain.exp() - gain).norm() / gain.norm()),
        }


if __name__ == "__main__":
    for name, value in main().items():
        print(f"{name}: {value:.1%}")
