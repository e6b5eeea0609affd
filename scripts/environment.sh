# Sourced by the other scripts: moves to the checkout's root, and makes virtual environments.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# use_venv FOLDER INSTALL: activates FOLDER, running the function INSTALL first if the
# environment is new or the project's requirements have changed.
use_venv() {
    local wanted
    wanted=$(cat pyproject.toml setup.py constraints.txt scripts/environment.sh | cksum)
    if [ ! -x "$1/bin/python" ]; then
        "${PYTHON:-python3}" -m venv "$1"
    fi
    PATH="$PWD/$1/bin:$PATH"
    if [ "$(cat "$1/.installed" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing into $1 ..." >&2
        "$2"
        echo "$wanted" >"$1/.installed"
    fi
    # The kernels are built in the checkout, and a build of older sources is not used.
    if [[ $(ptree --version) != *compiled* ]]; then
        python -m pip install --quiet --no-deps --editable .
    fi
    # As in an installed wheel, so that no command pays for compiling.
    python -m compileall -q ptreecli
}

install_product() {
    python -m pip install --quiet --editable .
}

install_everything() {
    # First and by its version, so that nothing that depends on it chooses another build.
    python -m pip install --quiet --constraint constraints.txt torch==2.13.0
    python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
    # phasic declares a notebook stack and C++ headers, none of which its cache needs.
    python -m pip install --quiet --constraint constraints.txt --no-deps phasic
}
