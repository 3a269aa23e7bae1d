# Sourced by the other scripts. `prepare EXTRAS` makes .venv, installs the package into it and activates it.
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

prepare() {
    local venv="$root/.venv" stamp wanted
    stamp="$venv/installed-${1:-base}"
    wanted="$(cat "$root/pyproject.toml" "$root/constraints.txt" "$root/src/batchloom/columns/kernel.c" | cksum)"
    [ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
    if [ ! -f "$stamp" ] || [ "$(cat "$stamp")" != "$wanted" ]; then
        echo "Installing batchloom into $venv. This takes a few minutes, once." >&2
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
            --constraint "$root/constraints.txt" --editable "$root${1:+[$1]}" >&2
        echo "$wanted" > "$stamp"
    fi
    export PATH="$venv/bin:$PATH"
}
