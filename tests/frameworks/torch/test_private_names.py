import ast
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

PACKAGE = Path(find_spec("polykern").origin).parent
PRIVATE = PACKAGE / "torch" / "_private.py"
IMPORTS = [x for x in ast.parse(PRIVATE.read_text()).body if isinstance(x, ast.ImportFrom)]
NAMES = [(node.module, alias.name) for node in IMPORTS for alias in node.names]


@pytest.mark.parametrize(
    ("module", "name"), [*NAMES, ("torch.autograd.forward_ad", "_current_level")]
)
def test_torch_still_has(module, name):
    assert hasattr(import_module(module), name)


def test_no_other_module_names_one():
    private = re.compile(r"(?<![\w.])(torch|forward_ad)(\.\w+)*(\._[A-Za-z]| import \(?\s*_)")
    users = [path for path in PACKAGE.rglob("*.py") if private.search(path.read_text())]
    assert users == [PRIVATE]
