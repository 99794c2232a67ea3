import ast
import subprocess
import sys
from pathlib import Path

import zen_cot

# A package may import from earlier lines only.
LAYERS = [
    {"errors"},
    {"json_limits", "user_code"},
    {"config", "packing", "runtime", "sharding"},
    {"text"},
    {"kernels"},
    {"losses"},
    {"models"},
    {"tasks"},
    {"rewards"},
    {"data"},
    {"training"},
    {"inference"},
    {"attribution"},
    {"labelling"},
    {"evaluation"},
    {"reporting"},
    {"stages"},
    {"pipeline"},
    {"cloud"},
    {"planning"},
    {"commands"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def find_imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "zen_cot")


def test_packages_import_only_from_earlier_layers():
    root = Path(zen_cot.__file__).parent
    for path in set(root.rglob("*.py")) - {root / "__init__.py"}:
        package = Path(path.relative_to(root).parts[0]).stem
        for imported in set(find_imported_packages(path)) - {package}:
            assert DEPTH[imported] < DEPTH[package], f"{path} imports {imported}"


def test_text_modules_and_launchers_do_not_import_jax():
    modules = "zen_cot.text.tokens, zen_cot.tasks.registry, zen_cot.config, zen_cot.launch.solve"
    modules += (
        ", zen_cot.commands.verifying, zen_cot.commands.labelling, zen_cot.commands.extracting"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", f"import sys, {modules}; print('jax' in sys.modules)"]
    )
    assert output.strip() == b"False"
