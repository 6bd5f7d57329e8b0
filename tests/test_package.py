import subprocess
import sys

import ray_torchsource as rts
from devtools.loopback import ROOT


def test_every_public_name_loads_and_is_in_the_reference():
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert sorted(rts._HOMES) == sorted(rts.__all__)
    for name in rts.__all__:
        assert getattr(rts, name).__name__ == name
        assert f"| `{name}` |" in reference


def test_the_loader_and_our_datasets_import_no_ray():
    names = "Nanoset, ParquetDataset, SampleError, setup_dataloader, to_device"
    script = f"import sys; from ray_torchsource import {names}; print('ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
