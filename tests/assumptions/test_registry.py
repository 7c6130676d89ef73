import re
import shutil

import yaml
from conftest import ROOT

from mra_torch.assumptions.options import CHOICES


def test_every_option_is_in_the_settings_and_the_manual():
    settings = yaml.safe_load((ROOT / "configs/config.yaml").read_text("utf-8"))["model"]
    manual = (ROOT / "docs/data.md").read_text("utf-8")
    for option, values in CHOICES.items():
        assert settings[option] == "auto"
        assert f"| `{option}` | " + ", ".join(f"`{value}`" for value in values[1:]) in manual


def test_the_manuals_new_assumption_is_one_file_and_one_line(python, tmp_path):
    for folder in ("mra_torch", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    page = (ROOT / "docs/layout.md").read_text("utf-8")
    folder = tmp_path / "mra_torch/assumptions"
    (folder / "ridge.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    registry = (folder / "registry.py").read_text()
    (folder / "registry.py").write_text(registry.replace("\n)", '\n    "ridge:NoRidge",\n)'))
    code = """if True:
        import sys, mra_torch as mra
        from mra_torch.app.main import main
        sys.argv = "train data.d=24 data.n=3000 +model.ridge=on hydra.run.dir=run".split()
        main()
        result = mra.load("run")
        rows = mra.simulate(result.signals[:1], 500, 0.5).observations
        found = [mra.recover(rows[:n], 1).decisions["ridge"] for n in (50, 500)]
        print(type(result.model.prior).__name__, 0.1 < result.model.prior.variance < 2, *found)
    """
    done = python("-c", code, env={"PYTHONPATH": str(tmp_path)})
    assert "a ridge prior" in done.stdout, done.stderr
    assert done.stdout.endswith("RidgePrior True on off\n")
