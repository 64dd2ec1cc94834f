"""tools/check_private_names.py, on a made-up package."""

import shutil
import sys
from pathlib import Path

import pytest

from servers import run_command

TOOL = Path(__file__).resolve().parents[3] / "tools" / "check_private_names.py"
BACKGROUND = {
    "_compat/overrides.py": 'OVERRIDES = {"other:Trainer": {"_save": "self"}}',
    "_compat/modules.py": "def table(module):\n  module.__class__ = int\n  return module._buffers",
    "_job/run.py": "class Run:\n  def _buffers(self):\n    self._closed = self._buffers()",
}


def findings(root, text, name="new.py"):
    for path, source in {**BACKGROUND, name: text}.items():
        file = root / "client/python/farstep" / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source)
    (root / "tools").mkdir()
    result = run_command(shutil.copy(TOOL, root / "tools"), program=(sys.executable,))
    assert bool(result.returncode) == bool(result.stderr)
    return result.stderr.splitlines()


def method(body, name="train"):
    return f"class Mine(other.Trainer):\n  def {name}(self):\n    {body}"


@pytest.mark.parametrize(
    "text",
    [
        "from ._job.run import Run\nfrom . import _native\nfrom __future__ import annotations",
        "done = run._closed or getattr(run, '_closed')",
        "_T = TypeVar('_T')\nmark = '_farstep_rounded'\nmodule = 'farstep._job'",
        "pair._replace(kind=value.__class__)\ntorch.stack(tensors)",
        method("self._count = self._count + self.__hidden"),
        method("super()._save()", name="_save"),
        method("self._helper()", name="_helper")
        + "\nclass Sub(Mine):\n  f = lambda self: self._helper",
    ],
)
def test_the_packages_own_names_and_listed_overrides_pass(tmp_path, text):
    assert findings(tmp_path, text) == []


@pytest.mark.parametrize(
    ("text", "finding"),
    [
        ("torch._C.Anything()", "1: _C is not Farstep's"),
        ("module._buffers", "1: _buffers is not"),  # Although Run has one too.
        ("import torch._dynamo", "1: _dynamo is not"),
        ("from torch.utils._pytree import tree_leaves", "1: _pytree is not"),
        ("from torch.nn.modules.batchnorm import _NormBase", "1: _NormBase is not"),
        ("getattr(model, '_no_split', None)", "1: _no_split is not"),
        ("name.replace('_orig_mod.', '')", "1: _orig_mod is not"),
        ("vars(strategy).update(_model=None)", "1: _model is not"),
        (method("return self._models"), "3: _models is not"),
        (method("return self._closed"), "3: _closed is not"),
        (method("self._is_overflow = True"), "3: _is_overflow is not"),
        (method("super()._load()"), "3: _load is not"),
        (method("pass", name="_load"), "2: list the override of _load"),
        (method("pass") + "\nclass Sub(Mine):\n  _flag = True", "5: list the override of _flag"),
        ("old, tensor.__class__ = 1, Tensor", "1: swap a class"),
        ("setattr(tensor, '__class__', Tensor)", "1: swap a class"),
        ("sys._getframe(1)", "1: walk the stack"),
        ("inspect.stack()", "1: walk the stack"),
        ("from traceback import walk_stack", "1: walk the stack"),
        ("frame = frame.f_back", "1: walk the stack"),
    ],
)
def test_anything_else_is_named_with_its_line(tmp_path, text, finding):
    (found,) = findings(tmp_path, text)
    assert found.startswith(f"new.py:{finding}")


def test_an_exemption_covers_only_its_definition(tmp_path):
    text = "def warn():\n  sys._getframe()\ndef other():\n  sys._getframe()"
    assert findings(tmp_path, text, "_errors.py") == ["_errors.py:4: walk the stack in _compat"]
