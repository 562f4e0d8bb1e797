#!/usr/bin/env bash
# Installs a wheel, and then the committed tree through git, and runs `mm-models ask` from another folder with each.
# Then it tries `batch` and `serve`. The argument is a Python that already has the dependencies.
set -euo pipefail
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$python" -m pip wheel --quiet --no-deps --wheel-dir . "$root"
for source in ./*.whl "git+file://$root"; do
    rm -rf site
    "$python" -m pip install --quiet --no-deps --target site "$source"
    PYTHONPATH=$work/site "$python" -c "from importlib.util import find_spec; assert '/site/' in find_spec('mm_models').origin"
    PYTHONPATH=$work/site site/bin/mm-models ask "What is the capital of France?" --max-new-tokens 12 | grep Paris
done

mkdir photos
"$python" -c "from skimage import data, io; io.imsave('photos/1.png', data.chelsea()); io.imsave('photos/2.png', data.coffee())"
PYTHONPATH=$work/site site/bin/mm-models batch photos --output .txt --longest-edge 512 \
    --prompt "Which animal or drink is in this picture?"
grep -i cat photos/1.txt
grep -i coffee photos/2.txt

PYTHONPATH=$work/site site/bin/mm-models serve --port 0 >serve.log &
server=$!
trap 'kill "$server" 2>/dev/null || true; rm -rf "$work"' EXIT
until url=$(grep -o 'http://.*' serve.log); do
    kill -0 "$server"
    sleep 1
done
"$python" - "$url" <<'PYTHON'
import sys
from urllib.request import urlopen

import openai

assert b"<textarea" in urlopen(sys.argv[1]).read()
assert urlopen(f"{sys.argv[1]}/page/page.js").read()  # the package carries the page's files
client = openai.OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="none")
messages = [{"role": "user", "content": "What is the capital of France?"}]
answer = client.chat.completions.create(model=client.models.list().data[0].id, messages=messages, max_tokens=12)
assert "Paris" in answer.choices[0].message.content
PYTHON
kill "$server"
wait "$server"
