# Sourced by the other scripts. Sets TOOLS, PYTHON and PYTHONPATH.
TOOLS=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

if [[ -z ${PYTHON:-} ]]; then
    PYTHON=python
    # Fall back to the virtual environment from `make` if the active one lacks MMDetection.
    has_mmdet='import importlib.util, sys; sys.exit(not importlib.util.find_spec("mmdet"))'
    if [[ -x $TOOLS/../.venv/bin/python ]] && ! python -c "$has_mmdet" 2>/dev/null; then
        PYTHON=$TOOLS/../.venv/bin/python
    fi
fi
if [[ -d $TOOLS/../irvg_mm ]]; then
    export PYTHONPATH=$TOOLS/..${PYTHONPATH:+:$PYTHONPATH}
fi
