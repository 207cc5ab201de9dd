import ast
import re
import sys

import pytest
from conftest import ROOT, python

# A module may import from its own row and from those below it.
LAYERS = [
    ["__main__"],
    ["experiments", "fitting", "listing", "quickstart"],
    ["train", "commands", "evaluate", "preview", "export", "released"],
    ["prompts"],
    ["loaded", "run", "page"],
    ["storage"],
    ["tasks"],
    ["training", "inference", "monitor"],
    ["options"],
    ["settings"],
    ["architectures", "corpus"],
    ["parity"],
    ["model", "sample", "cli", "files", "ownership", "limits"],
    ["errors", "checkout", "startup", "__init__"],
]
DEPTH = {name: depth for depth, row in enumerate(LAYERS) for name in row}
FROM_ANYWHERE = ("chargpt.__version__", "chargpt.released.aliases")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    owners = {
        path: path.relative_to(ROOT / "chargpt").parts[0] for path in ROOT.glob("chargpt/**/*.py")
    }
    owners |= {path: path.name for path in ROOT.glob("*.py")}
    upward = [
        f"{path} imports {name}"
        for path, owner in owners.items()
        if owner != "__init__.py"  # it imports on first use
        for name in imports(path)
        if name.startswith("chargpt.") and not name.startswith(FROM_ANYWHERE)
        if (path.name, name) != ("sample.py", "chargpt.commands.sample.main")  # run as a script
        if DEPTH[name.split(".")[1]] < DEPTH[owner.removesuffix(".py")]
    ]
    assert len(owners) > 40 and not upward


def test_the_model_imports_only_torch():
    assert {
        name.split(".")[0] for name in imports(ROOT / "model.py")
    } - sys.stdlib_module_names == {"torch"}


def test_every_class_of_the_model_says_what_it_is():
    nodes = ast.parse((ROOT / "model.py").read_text()).body
    documented = [ast.get_docstring(node) for node in nodes if isinstance(node, ast.ClassDef)]
    assert documented and all(documented)


def test_heavy_imports_wait_until_they_are_needed():
    code = (
        "import sys, chargpt; assert 'torch' not in sys.modules; import train, sample;"
        "from model import GPT, GPTConfig; assert GPT is chargpt.GPT;"
        "assert not {'matplotlib', 'chardet', 'torch._dynamo'} & set(sys.modules)"
    )
    process = python("-c", code, cwd=ROOT)
    _, err = process.communicate()
    assert process.returncode == 0, err


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_in_the_docs_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
