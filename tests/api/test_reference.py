import inspect
import re
from operator import attrgetter

from conftest import ROOT

import mra_torch as mra

PAGE = (ROOT / "docs/api.md").read_text("utf-8")


def test_every_public_name_is_listed():
    names = [name for name in mra.__all__ if name not in ("nn", "decomposition")]
    names += [f"{x}.{name}" for x in ("nn", "decomposition") for name in getattr(mra, x).__all__]
    assert not [name for name in names if not re.search(rf"`{name}[`(]", PAGE)]


def test_the_signatures_are_the_real_ones():
    calls = re.findall(r"^\| `([\w.]+)\((.*?)\)` \|", PAGE, re.MULTILINE)
    assert len(calls) > 15
    for name, shown in calls:
        if name.startswith(("Options", "Result.")):
            continue
        parameters = inspect.signature(attrgetter(name)(mra)).parameters.values()
        real = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])
        assert f"({shown})" == str(real).replace("'", '"')
