set positional-arguments
set shell := ["bash", "-euo", "pipefail", "-c"]

venv := justfile_directory() / ".venv"
export PATH := venv / "bin:" + justfile_directory() / ".tools/bin:" + env_var("PATH")
# Half of the tests wait for a server to import sglang, which uses one core.
in_parallel := "OMP_NUM_THREADS=1 pytest -q --dist loadgroup -n auto --maxprocesses 4"

_recipes:
    @just --justfile {{ quote(justfile()) }} --list --unsorted

# Install the pinned environment into .venv, and patch its sglang
setup:
    #!/usr/bin/env bash
    set -euo pipefail
    wanted=$({ pwd; cat pyproject.toml requirements*.lock patches/*.patch; } | sha256sum)
    if [[ $(cat .venv/installed 2>/dev/null) != "$wanted" ]]; then
        command -v uv >/dev/null || { echo "uv is missing; run ./bootstrap setup" >&2; exit 2; }
        # A distribution's Python imports sglang a fifth faster than pyenv's. Triton needs its headers.
        first=; [[ ! -x /usr/bin/python3-config ]] || first=/usr/bin:
        [[ -x .venv/bin/python ]] || PATH=$first$PATH uv venv --clear --python '>=3.11,<3.13' .venv
        # A fresh sglang, since the one that is there may have an earlier release's patches.
        uv pip sync --python .venv --require-hashes --compile-bytecode --reinstall-package sglang requirements*.lock
        uv pip install --python .venv --no-deps --editable .
        glm-server patch apply
        echo "$wanted" > .venv/installed
    fi

# Serve a model in the foreground; with none, the built-in demo
[no-cd]
serve *arguments: setup
    @exec glm-server serve "$@"

# Show the service's status, through the inventory
status *arguments:
    @ansible-playbook playbooks/show.yml "$@"

# Show the last lines of the service's log, through the inventory; -f follows it
logs *arguments:
    #!/usr/bin/env bash
    set -euo pipefail
    lines=200 script= rest=()
    for word; do
        if [[ $word =~ ^(-f|--follow|follow)$ ]]; then script=$(mktemp)
        elif [[ $word =~ ^([0-9]+|all)$ && ${#rest[@]} = 0 ]]; then lines=$word
        else rest+=("$word"); fi
    done
    [[ $script ]] || exec ansible-playbook playbooks/show.yml -e lines="$lines" ${rest[@]+"${rest[@]}"}
    trap 'rm -f "$script"' EXIT
    said=$(ansible-playbook playbooks/follow.yml -e lines="$lines" -e script="$script" ${rest[@]+"${rest[@]}"}) || true
    [[ -s $script ]] || { echo "$said" >&2; exit 2; }
    sh "$script"

# Return the service to the generation that served before this one, through the inventory
rollback *arguments:
    @ansible-playbook playbooks/rollback.yml "$@"

# Run the tests; they need no GPU
test: setup
    just simulate env {{ in_parallel }} tests/kernels
    {{ in_parallel }} --ignore tests/kernels

# Run the slow tests: installs, deliberate faults, a browser, Prometheus, more kernels, SM120 builds
test-slow: _slow-kernels _slow-others

_slow-kernels: setup
    just simulate env {{ in_parallel }} -m slow tests/kernels

_slow-others: setup
    {{ in_parallel }} -m slow --ignore tests/kernels

# Run a command on simulated cards; SIMCARD_COUNT says how many
[no-cd]
simulate *command: setup
    @PYTHONPATH={{ quote(justfile_directory()) }}${PYTHONPATH:+:$PYTHONPATH} exec python -P -m tests.simulator "$@"

# Run the GPU path on simulated cards, with one model's kernels compiled
test-gpu-path *arguments: setup
    just simulate env {{ in_parallel }} -m 'gpu_path and not gpu_path_full' tests/gpu_path tests/simulator "$@"

# Run the rest of it: the whole self-check, NaN through every op, and the tuner's tiles
test-gpu-path-full: setup
    just simulate env {{ in_parallel }} -m gpu_path_full tests/gpu_path

# Build every kernel for SM90 and SM86 too, and check that each fits those cards
test-cards: setup
    pytest -q -m cards tests/kernels

# Run Claude Code, Codex and OpenCode against a scripted model, with only loopback (as root)
test-agents *arguments: setup
    mkdir -p .tools/agents && cp tests/agents/package.json .tools/agents
    npm install --prefix .tools/agents --ignore-scripts --no-audit --no-fund --no-package-lock
    unshare --net sh -c 'ip link set lo up && pytest -q -m agents tests/agents "$@"' - "$@"

# Run the playbook against a rig of nested containers (as root)
test-provision *arguments: setup
    python -m tests.provision "$@"

# Check style, types and the direction of imports
lint: setup
    ruff check
    ruff format --check
    mypy
    lint-imports
    ansible-lint site.yml playbooks inventory </dev/null

# Prepare dist/gpu-kit, which checks and times the model on a borrowed GPU
gpu-kit *arguments: setup
    python -m benchmarks.kit.build "$@"

# Resolve pyproject.toml into the hashed locks
lock:
    uv lock
    uv export -q --no-header --no-annotate --no-emit-project --no-dev -o requirements.lock
    uv export -q --no-header --no-annotate --only-dev -o requirements-dev.lock

# Train the built-in demo again (about six minutes on one core)
train-demo: setup
    python -m demo.train
