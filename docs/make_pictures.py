"""Run each page that has pictures, and save each picture from the variable of the same name."""

import re
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

DOCS = Path(__file__).resolve().parent
for path in sorted(DOCS.glob("*.md")):
    page, namespace = path.read_text(encoding="utf-8"), {}
    if not (picture_names := re.findall(r"\(pictures/(\w+)\.png\)", page)):
        continue
    with TemporaryDirectory() as directory, chdir(directory):
        for example in re.findall(r"^```python\n(.*?)^```", page, re.S | re.M):
            exec(example, namespace)
    for name in picture_names:
        namespace[name].savefig(DOCS / "pictures" / f"{name}.png", dpi=72)
