import inspect
import pkgutil
import re
import subprocess
import sys

import pytest

import ray_torchsource as rts
from devtools.loopback import ROOT
from ray_torchsource.lightning import Fabric


def test_every_public_name_loads_and_is_in_the_reference():
    reference = (ROOT / "docs" / "reference.md").read_text()
    for name in rts.__all__:
        assert getattr(rts, name).__name__ == name
        assert f"| `{name}` |" in reference


def test_the_loader_and_our_datasets_import_no_ray_and_no_framework_unasked():
    script = """if True:
        import sys, torch
        from ray_torchsource import Nanoset, ParquetDataset, SampleError, setup_dataloader, to_device
        from ray_torchsource import AudioFolder, Files, Packed, VideoFolder
        heavy = {"accelerate", "av", "lightning", "ray", "transformers"}
        list(setup_dataloader(torch.utils.data.DataLoader(range(2)), mode="eval"))
        print(sorted(heavy & set(sys.modules)))
        from ray_torchsource.huggingface import Accelerator
        print(sorted(heavy & set(sys.modules)))
    """
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.splitlines() == ["[]", "['accelerate']"]


@pytest.mark.release
def test_without_what_windows_lacks_the_loader_works_and_the_rest_names_the_systems():
    script = """if True:
        import os, sys, filelock, pyarrow, torch
        for name in "fork", "register_at_fork", "pread", "sched_getaffinity", "O_PATH", "O_DIRECT":
            vars(os).pop(name, None)
        sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp"]))
        from ray_torchsource import Files, ParquetDataset, TarDataset, VideoFolder, export, setup_dataloader
        print(torch.cat(list(setup_dataloader(torch.utils.data.DataLoader(range(3)), device=None))).tolist())
        sys.platform = "win32"
        for call in lambda: export([1], "out"), lambda: TarDataset("a.tar"), lambda: VideoFolder("videos"):
            try:
                call()
            except OSError as error:
                print(error)
    """
    printed = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    refusal = "Windows cannot run {}, which needs Linux or macOS. Run it inside WSL 2."
    assert printed == ["[0, 1, 2]", *map(refusal.format, ["export", "TarDataset", "VideoFolder"])]


def test_the_front_doors_are_the_only_public_modules():
    names = {module.name for module in pkgutil.iter_modules(rts.__path__)}
    assert {name for name in names if not name.startswith("_")} == {"cli", "huggingface", "lightning"}


def test_the_command_imports_neither_torch_nor_ray_to_start():
    script = "import sys, ray_torchsource.cli; print({'ray', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize("name", [*rts.__all__, "Fabric"])
def test_help_explains_each_argument_and_an_object_has_a_repr(name):
    public = Fabric if name == "Fabric" else getattr(rts, name)
    members = [name for name in vars(public) if not name.startswith("_")] if inspect.isclass(public) else []
    for target in [public, *filter(inspect.isroutine, (getattr(public, member) for member in members))]:
        # What overrides a method of Ray's is explained there, and so is Lightning's constructor.
        bases = [base for base in getattr(public, "__mro__", ()) if base.__module__.startswith("ray.")]
        if target is Fabric or any(hasattr(base, target.__name__) for base in bases):
            continue
        function = target.__init__ if inspect.isclass(target) else target
        arguments = set(inspect.signature(function).parameters) - {"self", "args", "kwargs"}
        explained = re.findall(r"(?m)^ +([*\w, ]+):", (inspect.getdoc(target) or "").partition("Args:")[2])
        assert arguments <= set(re.findall(r"\w+", " ".join(explained))), target
    if inspect.isclass(public) and public is not Fabric:
        assert public.__repr__ is not object.__repr__
