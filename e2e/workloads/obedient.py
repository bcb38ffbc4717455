"""Runs each line of its input, which is Python in a JSON string, and prints the value in JSON."""

import ast
import json
import sys
from typing import Any


def run(source: str, names: dict[str, Any]) -> Any:
    """Gives the value of the last statement, if that is an expression."""
    module = ast.parse(source)
    last = module.body.pop() if isinstance(module.body[-1], ast.Expr) else None
    exec(compile(module, "<input>", "exec"), names)  # noqa: S102
    if isinstance(last, ast.Expr):
        return eval(compile(ast.Expression(last.value), "<input>", "eval"), names)
    return None


if __name__ == "__main__":
    known: dict[str, Any] = {}
    for line in sys.stdin:
        print(json.dumps(run(json.loads(line), known), default=str), flush=True)
