from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
ROLES = ROOT / "playbooks/roles"
_SPECIFICATION = yaml.safe_load((ROLES / "glm_server/meta/argument_specs.yml").read_text())
OPTIONS = _SPECIFICATION["argument_specs"]["main"]["options"]
