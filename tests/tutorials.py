"""Follows a tutorial as a reader would, by running the page's own code blocks in the current folder.

    python tests/tutorials.py docs/tutorials/images.md

That prints what each step printed, and says where the page shows something else. It takes the `python` and the
`latent-ood` of the PATH. It installs and downloads nothing, so put what `pip` and `curl` would fetch in place first.
"""

import contextlib
import importlib.util
import io
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

NUMBER = r"\d+(?:\.\d+)?(?:e-\d+)?"


class Step(NamedTuple):
    code: str
    printed: str
    shown: str  # by a `text` block that follows the code

    def is_as_shown(self):
        """A line of `...` stands for any lines."""
        parts = (re.escape(part) for part in re.split(r"(?m)^\.\.\.\n", self.shown))
        return not self.shown or bool(re.fullmatch("(?s:.*)".join(parts), self.printed))


def follow(page, env=None):
    """Yields each step. Python that starts with a comment `# NAME.py` is saved, and other Python is one session."""
    blocks, session = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page), {}
    for (language, code), (following, shown) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
        if language == "sh":
            lines = re.sub(r"(?m)^(pip install|curl) .*", "", code)
            result = subprocess.run(["bash", "-ec", lines], env=env, capture_output=True, encoding="utf-8")
            assert result.returncode == 0, f"{code}\n{result.stderr[-3000:]}"
            printed = result.stdout
        elif language != "python":
            continue
        elif name := re.match(r"# (\w+\.py)\n", code):
            Path(name[1]).write_text(code, encoding="utf-8")
            continue
        elif "import torch" in code and not importlib.util.find_spec("torch"):
            return  # the PyTorch variant ends its page
        else:
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(code, session)
            printed = output.getvalue()
        yield Step(code, printed, shown if following == "text" else "")


if __name__ == "__main__":
    differing = 0
    for step in follow(Path(sys.argv[1]).read_text(encoding="utf-8")):
        print(f">>> {step.code.splitlines()[0]}\n{step.printed}", flush=True)
        if not step.is_as_shown():
            print(f"!!! The page shows:\n{step.shown}", flush=True)
            differing += 1
    sys.exit(differing)
