"""Validates `gateway.json` and `tools.json` in a folder, and generates a Python package from each beside it.

Usage: generate_clients.py FOLDER
"""

import json
import subprocess
import sys
from pathlib import Path

from openapi_spec_validator import OpenAPIV31SpecValidator

folder = Path(sys.argv[1])
for name in ("gateway", "tools"):
    file, package = folder / f"{name}.json", folder / name
    description = json.loads(file.read_bytes())
    OpenAPIV31SpecValidator(description).validate()

    options = ["--path", file, "--output-path", package, "--meta", "none", "--fail-on-warning"]
    subprocess.run([sys.executable, "-m", "openapi_python_client", "generate", *options], check=True, stdout=sys.stderr)
    # Of two operations whose modules have one name, the second overwrites the first without a warning.
    modules = [module for module in package.glob("api/*/*.py") if module.name != "__init__.py"]
    assert len(modules) == sum(len(item) for item in description["paths"].values()), name
    for module in package.rglob("*.py"):
        compile(module.read_bytes(), module, "exec")
print("checked")
