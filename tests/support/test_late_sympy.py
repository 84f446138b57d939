import subprocess
import sys

import pytest

CHECKS = """
import onnx_ir as ir
assert ir.SymbolicDim("max(n, 3) + floor(n / 2)").evaluate({"n": 8}) == 12
import sympy
assert sympy.Max(1, 2) == 2 and isinstance(sympy.Max, type)
"""


@pytest.mark.parametrize(
    "start",
    [
        "import graphtap.model; assert 'sympy' not in sys.modules",
        "import sympy, graphtap.model; assert sys.modules['sympy'] is sympy",
    ],
)
def test_sympy_is_imported_only_when_it_is_used(start):
    subprocess.run([sys.executable, "-c", f"import sys; {start}{CHECKS}"], check=True)
