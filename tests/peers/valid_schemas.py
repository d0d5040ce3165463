"""Checks schemas with Python's `jsonschema`, whose messages are those in OpenAI's refusals. It also compiles patterns.

Usage: valid_schemas.py FILE, where FILE has a list of schemas.
"""

import json
import sys
from pathlib import Path

from jsonschema import Draft202012Validator

schemas = json.loads(Path(sys.argv[1]).read_bytes())
assert schemas
for schema in schemas:
    Draft202012Validator.check_schema(schema)
print("checked")
