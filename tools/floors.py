"""Print the oldest version that tapeless declares of each package, as constraints for pip."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
for requirement in (*project["dependencies"], *project["optional-dependencies"]["pretrained"]):
    print(requirement.replace(">=", "=="))
