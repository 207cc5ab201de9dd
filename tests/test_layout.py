import ast
import graphlib
import re
import sys
from collections import Counter

import pytest
from conftest import ROOT, flags, python

import chargpt
from chargpt.__main__ import dispatch

# A module may import from its own row and from those below it. The longest name that fits counts.
LAYERS = [
    ["__main__", "quickstart"],
    ["commands", "lab", "fitting", "trainer"],
    ["experiments", "migrations.comparisons"],
    ["train"],
    ["run"],
    ["page"],
    ["formats"],
    ["loaded"],
    ["formats.hub", "formats.textbook"],
    ["restoring"],
    ["tasks"],
    ["inference"],
    ["monitor"],
    ["storage"],
    ["training"],
    ["options", "migrations.checkpoints", "migrations.corpora", "migrations.format1"],
    ["settings"],
    ["shortcuts"],
    ["parity"],
    ["architectures", "corpus"],
    ["model", "sample", "cli", "files", "ownership", "limits"],
    ["errors", "startup", "migrations", "__version__"],
]
DEPTH = {name: depth for depth, row in enumerate(LAYERS) for name in row}
SOURCES = {
    ".".join(path.relative_to(ROOT / "chargpt").with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for path in ROOT.glob("chargpt/**/*.py")
    if path != ROOT / "chargpt/__init__.py"  # it imports on first use
} | {path.stem: path for path in ROOT.glob("*.py")}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def longest_start(name, known):
    return max((start for start in known if f"{name}.".startswith(f"{start}.")), key=len)


def import_graph():
    known = [*SOURCES, "__version__"]
    return {
        module: {
            longest_start(name.removeprefix("chargpt."), known)
            for name in imports(path)
            if name.startswith("chargpt.")
        }
        for module, path in SOURCES.items()
    }


def test_imports_run_one_way():
    graph = import_graph()
    upward = [
        f"{module} imports {name}"
        for module, imported in graph.items()
        for name in imported
        if DEPTH[longest_start(name, DEPTH)] < DEPTH[longest_start(module, DEPTH)]
    ]
    assert graph["train"] and not upward
    graphlib.TopologicalSorter(graph).prepare()  # which refuses a circle


def test_no_two_files_have_one_name():
    paths = [path for module, path in SOURCES.items() if not module.startswith("commands.")]
    names = Counter(path.name for path in paths if path.name != "__init__.py")
    assert [name for name, count in names.items() if count > 1] == []


def test_nobody_assigns_to_another_objects_settings():
    assigned = {
        ast.unparse(node)
        for path in SOURCES.values()
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if node.attr.endswith("settings")
    }
    assert assigned == {"self.settings"}


def test_earlier_releases_are_only_known_to_migrations():
    knowing = [
        name for name, path in SOURCES.items() if "legacy" in path.read_text("utf-8").lower()
    ]
    assert [name for name in knowing if not name.startswith("migrations")] == ["settings"]


def test_the_help_of_train_opens_with_flags_that_exist(capsys):
    with pytest.raises(SystemExit):
        dispatch(["train", "--help"])
    opening, rest = capsys.readouterr().out.split("\noptions:")
    first = re.findall(r"(?m)^  (--[a-z-]+)", opening)
    assert len(first) == 12 and all(f"\n  {flag} " in rest for flag in first)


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
        "from model import GPT; assert GPT is chargpt.GPT;"
        "assert not {'matplotlib', 'chardet', 'torch._dynamo'} & set(sys.modules)"
    )
    process = python("-c", code, cwd=ROOT)
    _, err = process.communicate()
    assert process.returncode == 0, err


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("d*/*.md")], ids=lambda p: p.name)
def test_links_in_the_docs_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_a_script_runs_under_a_profiler():
    process = python("-m", "cProfile", "-o", "profile", ROOT / "train.py", *flags(out_dir="run"))
    _, err = process.communicate()
    assert chargpt.Run("run").status == "finished", err
