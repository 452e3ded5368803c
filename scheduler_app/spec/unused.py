"""The settings and parameters that a job's code never uses.

A false alarm is worse than none, so only what is certain from the syntax tree is reported.
"""

import ast
from collections.abc import Iterator, Mapping

SEES_EVERY_ARGUMENT = {"locals", "vars", "eval", "exec", "inspect"}
MAX_RETURNS = 10  # Each `return` that is followed costs a pass over the function.
NO_DATASET = (ast.GeneratorExp, ast.List, ast.ListComp, ast.Tuple)
Function = ast.FunctionDef | ast.Lambda


def unused_by(definitions: Mapping[str, ast.AST]) -> dict[str, str]:
    """Each name with the reason. `definitions` has the statement or value that makes each job function."""
    functions = {name: node for name, node in definitions.items() if isinstance(node, Function)}
    if set(definitions) - set(functions) - {"collate"}:
        return {}  # A function that is made at run time may take anything.
    taken = {
        name: [argument.arg for argument in (*f.args.args, *f.args.kwonlyargs)]
        for name, f in functions.items()
    }
    used = {argument for name, node in functions.items() for argument in _used(node, taken[name])}

    unused = {
        name: f"{function} takes it and never uses it" for function in taken for name in taken[function]
    }
    for name in ("lr", "batch_size", "seed"):  # The built-in loop uses these too.
        unused.pop(name, None)
    if "make_optimizer" in functions:
        unused["lr"] = "make_optimizer sets its own rate. Make it take lr and use it"
    if _makes_batches(functions["make_data"], has_collate="collate" in definitions):
        unused["batch_size"] = "make_data makes its own batches. Make it take batch_size and use it"
        unused["loader_workers"] = "make_data makes its own batches. Give its DataLoader num_workers"
    if "evaluate" not in functions and "output_dir" not in used:
        unused["eval_every"] = "the job has no evaluate"
    return {name: reason for name, reason in unused.items() if name not in used}


def _used(function: Function, arguments: list[str]) -> list[str]:
    mentioned = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
    sees_all = mentioned & SEES_EVERY_ARGUMENT or getattr(function, "decorator_list", None)
    return [name for name in arguments if sees_all or name in mentioned]


def _makes_batches(function: Function, *, has_collate: bool) -> bool:
    """Whether the job makes its own batches, and not a Dataset that we batch."""
    nodes = list(_own_nodes(function))
    if any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes):
        return not has_collate
    results = [node.value for node in nodes if isinstance(node, ast.Return)]
    results = [function.body] if isinstance(function, ast.Lambda) else results
    return 0 < len(results) <= MAX_RETURNS and all(
        (isinstance(value, ast.Call) and _name_of(value.func) == "DataLoader")
        or (isinstance(value, NO_DATASET) and not has_collate)
        for value in (_behind(result, nodes) for result in results)
    )


def _behind(value: ast.expr | None, nodes: list[ast.AST]) -> ast.expr | None:
    """The value of a local variable that is assigned once."""
    if not isinstance(value, ast.Name):
        return value
    stores = [
        n for n in nodes if isinstance(n, ast.Name) and n.id == value.id and isinstance(n.ctx, ast.Store)
    ]
    assigned = (node.value for node in nodes if isinstance(node, ast.Assign) and node.targets == stores)
    return next(assigned, value)


def _own_nodes(parent: ast.AST) -> Iterator[ast.AST]:
    """A function's nodes, without those of the functions and classes that it defines."""
    waiting = [parent]
    while waiting:
        for node in ast.iter_child_nodes(waiting.pop()):
            yield node
            if not isinstance(node, Function | ast.AsyncFunctionDef | ast.ClassDef):
                waiting.append(node)


def _name_of(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None
