"""Reading a YAML file of settings."""

from pathlib import Path
from typing import Any

import yaml

from prunery.runs.settings.schema import setting_name
from prunery_runtime.errors import PruneryError
from prunery_runtime.paths import user_path

MAX_BYTES = 1 << 20


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema: YAML 1.1 reads `no` as false and `010` as 8."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if setting_name(key.value) in seen:
                problem = f"{key.value} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(setting_name(key.value))
        return super().construct_mapping(node, deep)


for _tag in ("bool", "int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def read_yaml(path: str | Path) -> dict[str, Any]:
    path = user_path(path)
    if not path.is_file():
        raise PruneryError(f"There is no settings file at {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise PruneryError(f"{path} is over 1 MiB, the limit for a settings file.")
    content = path.read_bytes()
    try:
        values = yaml.load(content, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        pasted = " It has no-break spaces: retype them." if "\xa0".encode() in content else ""
        raise PruneryError(f"{path}{line} is not valid YAML: {error.problem}.{pasted}") from None
    except (yaml.YAMLError, RecursionError) as error:
        cause = str(error).splitlines()[0]
        raise PruneryError(f"{path} is not YAML text in UTF-8: {cause}.") from None
    if not isinstance(values, dict):
        raise PruneryError(f"{path} must hold lines of the form `name: value`.")
    return {setting_name(key): value for key, value in values.items()}
