#!/usr/bin/env bash
# Set up the environment for every make target, or with the argument `vllm` that of the plugin's
# tests. This does nothing when nothing has changed.
set -euo pipefail
cd "$(dirname "$0")/.."

STAMP=.tools/installed
CHOSEN_TORCH=.venv/chosen-torch
V100_TORCH=2.10.0 # the last PyPI build with code for sm_70
TORCH_FAMILY='^(torch==|triton==|nvidia-|cuda-)'

fail() {
    echo "error: $*" >&2
    exit 2
}

is_suitable() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null
}

# 3.12 comes first because the pinned versions are tested with it.
python_candidates() {
    type -aP python3.12 python3.13 python3 python python3.14 || true
    printf '%s\n' "${PYENV_ROOT:-${HOME:-}/.pyenv}"/versions/3.1[2-9]*/bin/python
    uv python find --system '>=3.12' 2>/dev/null || true
}

create_venv() {
    local candidate found=
    while read -r candidate; do
        is_suitable "$candidate" || continue
        found=$candidate
        # Debian ships the module that puts pip into a venv as a separate package.
        if "$candidate" -c 'import ensurepip' 2>/dev/null; then
            echo "Creating .venv with $("$candidate" --version)"
            "$candidate" -m venv --clear .venv
            return
        fi
    done < <(python_candidates)
    [[ -n $found ]] || fail "found no Python 3.12 or newer on PATH, in pyenv or in uv." \
        "Without root, \`uv python install 3.12\` or \`pyenv install 3.12\` gets one."
    uv venv --clear --seed --python "$found" .venv 2>/dev/null ||
        fail "$found cannot create a venv: install its venv package (python3-venv), or uv."
}

wanted_torch() {
    if [[ -n ${TORCH:-} ]]; then
        echo "$TORCH"
    elif [[ -s $CHOSEN_TORCH ]]; then
        cat "$CHOSEN_TORCH"
    elif [[ $(nvidia-smi --query-gpu=name --format=csv,noheader 2>/dev/null) == *V100* ]]; then
        echo "$V100_TORCH"
    else
        sed -n 's/^torch==//p' constraints.txt
    fi
}

# uv reads none of pip's settings, and clusters often reach only a mirror.
use_pip_settings() {
    local index certificates
    index=${PIP_INDEX_URL:-$("$python" -m pip config get global.index-url 2>/dev/null || true)}
    certificates=${PIP_CERT:-$("$python" -m pip config get global.cert 2>/dev/null || true)}
    [[ -z $index || -n ${UV_INDEX_URL:-} ]] || export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$index}
    [[ -z $certificates ]] || export SSL_CERT_FILE=${SSL_CERT_FILE:-$certificates}
}

install_pinned() {
    local constraints=constraints.txt installed
    echo "Installing torch $torch and the pinned packages, and building the kernels"
    "$python" -m pip --version &>/dev/null || "$python" -m ensurepip --default-pip >/dev/null
    "$python" -m pip install --quiet --disable-pip-version-check "$(grep '^uv==' constraints.txt)"
    use_pip_settings
    if ! grep -qxF "torch==$torch" constraints.txt; then
        constraints=.tools/constraints.txt
        { grep -vE "$TORCH_FAMILY" constraints.txt && echo "torch==$torch"; } >"$constraints"
    fi
    local install=(.venv/bin/uv pip install --python "$python" --editable '.[dev]'
        --constraint "$constraints" --build-constraint "$constraints")
    # Libraries for CUDA 12 and 13 overwrite each other's files, so the old ones have to go first.
    installed=$(.venv/bin/uv pip freeze --quiet --python "$python" | grep -E "$TORCH_FAMILY" || true)
    if [[ -n $installed ]] && ! grep -qE "^torch==$torch(\+|\$)" <<<"$installed"; then
        "${install[@]}" --quiet --dry-run
        cut -d= -f1 <<<"$installed" | xargs .venv/bin/uv pip uninstall --quiet --python "$python"
    fi
    # Without bytecode, each rank of a run takes twice as long to start.
    "${install[@]}" --compile-bytecode --reinstall-package megatron-ext
}

install_offline() {
    local options=(--no-index --no-deps --no-build-isolation --editable .)
    "$python" -c 'import importlib.util as util, sys
names = "torch megatron pybind11 setuptools".split()
sys.exit(", ".join(name for name in names if not util.find_spec(name)) or None)' ||
        fail "$python lacks the packages above. Install them, or run make without PYTHON."
    echo "Building the kernels for $python"
    if "$python" -m pip --version &>/dev/null; then
        "$python" -m pip install --quiet --disable-pip-version-check "${options[@]}"
    elif uv --version &>/dev/null; then
        uv pip install --python "$python" --reinstall-package megatron-ext "${options[@]}"
    else
        fail "$python has no pip: run \`$python -m ensurepip\`."
    fi
}

# The fingerprint goes by content, since a checkout changes timestamps at will.
fingerprint() {
    echo "$PWD $torch ${CUDA_HOME:-} $(command -v nvcc)"
    "$python" -P -c 'import importlib.util as util, sys
print(sys.executable, getattr(util.find_spec("megatron_ext"), "origin", None))'
    find megatron_ext/ops -name '*.so' | sort
    find csrc setup.py pyproject.toml constraints.txt -type f -exec cksum {} + | sort
}

# vLLM brings its own torch, so it gets an environment of its own, of about 9 GB.
if [[ ${1:-} == vllm ]]; then
    python=.venv/bin/python
    use_pip_settings
    version=$(sed -n 's/^TESTED_VERSIONS = ("\([^"]*\)".*/\1/p' vllm_plugin/sagpt_vllm.py)
    [[ -x .tools/vllm/bin/python ]] || .venv/bin/uv venv --quiet --python "$python" .tools/vllm
    exec .venv/bin/uv pip install --quiet --python .tools/vllm/bin/python --compile-bytecode \
        --reinstall-package sagpt-vllm "vllm==$version" ./vllm_plugin
fi

if [[ -n ${PYTHON:-} ]]; then
    [[ -z ${TORCH:-} ]] || fail "PYTHON's environment keeps its own torch: leave out TORCH."
    is_suitable "$PYTHON" || fail "PYTHON=$PYTHON is not Python 3.12 or newer."
    python=$PYTHON torch=
else
    if [[ ! -e .venv/bin/python ]]; then
        create_venv
    elif ! is_suitable .venv/bin/python; then
        fail ".venv does not hold Python 3.12 or newer: delete it and run make again."
    fi
    python=.venv/bin/python torch=$(wanted_torch)
fi

if [[ ! -f $STAMP || $(<"$STAMP") != "$(fingerprint)" ]]; then
    read -r compiler _ <<<"${CXX:-c++}"
    command -v "$compiler" >/dev/null || fail "the kernels need a C++ compiler: install g++, or set CXX."
    mkdir -p .tools
    rm -f "$STAMP"
    if [[ -n ${PYTHON:-} ]]; then install_offline; else install_pinned; fi
    fingerprint >"$STAMP"
fi
[[ -z ${TORCH:-} ]] || echo "$TORCH" >"$CHOSEN_TORCH"
