from collections.abc import Mapping
from pathlib import Path


def own_or_example(path: Path, name: str, examples: Mapping[str, Path]) -> Path:
    """The user's code at `path` wins over the example `name`, but a folder of data called mnist does not."""
    return examples[name] if name in examples and not (path.is_file() or any(path.rglob("*.py"))) else path
