# Sourced by the other scripts. `prepare EXTRAS` makes .venv, installs the package into it and activates it.
# `prepare EXTRAS FOLDER PIN...` does so in another folder, with these versions.
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

# A .venv of the wrong version would stay, and fail at every later install. The range is that of pyproject.toml.
check_python() {
    local found
    found="$("$1" --version 2>&1)" || found="not a working Python"
    case "$found" in
        "Python 3.11."* | "Python 3.12."* | "Python 3.13."*) ;;
        *)
            echo "batchloom needs Python 3.11 to 3.13, but $1 is $found." >&2
            echo "Name another one with PYTHON, as in: PYTHON=python3.12 $0" >&2
            exit 1
            ;;
    esac
}

prepare() {
    local venv="$root/${2:-.venv}" stamp wanted
    if [ ! -x "$venv/bin/python" ]; then
        check_python "${PYTHON:-python3}"
        "${PYTHON:-python3}" -m venv "$venv"
    fi
    # Python compiles and keeps what it imports. pip would spend a minute on all the rest.
    unset PYTHONDONTWRITEBYTECODE
    stamp="$venv/installed-${1:-base}"
    wanted="$(cat "$root/pyproject.toml" "$root/constraints.txt" "$root/src/batchloom/columns/kernel.c" | cksum)"
    if [ ! -f "$stamp" ] || [ "$(cat "$stamp")" != "$wanted" ]; then
        echo "Installing batchloom into $venv. This takes a few minutes, once." >&2
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile \
            --constraint "$root/constraints.txt" --editable "$root${1:+[$1]}" "${@:3}" >&2
        echo "$wanted" > "$stamp"
    fi
    export PATH="$venv/bin:$PATH"
}

run_tests() {
    cd "$root"
    OMP_NUM_THREADS=1 exec python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
}
