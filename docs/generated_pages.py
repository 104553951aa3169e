"""MkDocs hooks that make pages of the README, the changelog, the examples and the docstrings."""

import importlib
import inspect
import itertools
import pkgutil
import re
import sys
from pathlib import Path

import griffe
from mkdocs.structure.files import File

import autocast
from autocast._numerics.dispatch.value import Value

ROOT = Path(__file__).parent.parent
MODULES = ["autocast"] + [
    x.name for x in pkgutil.walk_packages(autocast.__path__, "autocast.") if "._" not in x.name
]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
PUBLIC = {
    module: {name: vars(found)[name] for name in sorted(found.__all__, key=str.lower)}
    for module in MODULES
    for found in [importlib.import_module(module)]
}
CLASSES = {x for names in PUBLIC.values() for x in names.values() if isinstance(x, type)}


def own_bases(cls):
    """Return a class and those of its bases that have no entry of their own."""
    elsewhere = {base for other in CLASSES & {*cls.__mro__[1:]} for base in other.__mro__}
    return [x for x in cls.__mro__ if x not in elsewhere and x.__module__.startswith("autocast")]


def join_shared_entries(docstring):
    """Keep arguments that share an entry together. Apart, each would get the first one's type."""
    for section in docstring.parsed if docstring else ():
        if isinstance(section, griffe.DocstringSectionParameters):
            groups = [[*x] for _, x in itertools.groupby(section.value, lambda x: x.description)]
            section.value = [
                griffe.DocstringParameter(
                    ", ".join(x.name for x in group), description=group[0].description
                )
                for group in groups
            ]


class Docstrings(griffe.Extension):
    def on_class(self, *, cls, **_):
        """Add the docstrings of the private bases that take a class's arguments."""
        found = getattr(sys.modules.get(cls.module.path), cls.name, None)
        if cls.docstring and found in CLASSES:
            bases = [x for x in own_bases(found)[1:] if "__init__" in vars(x) and x.__doc__]
            texts = [cls.docstring.value, *map(inspect.getdoc, bases)]
            parts = [re.split(r"\n\n(?=.+\n-----)", text, maxsplit=1) for text in texts]
            ordered = [x[0] for x in parts] + [x[1] for x in parts if x[1:]]
            cls.docstring.value = "\n\n".join(ordered)
        join_shared_entries(cls.docstring)

    def on_function(self, *, func, **_):
        join_shared_entries(func.docstring)

    def on_instance(self, *, obj, **_):
        """Fence the examples that have no heading."""
        if obj.docstring:
            example = re.compile(r"(?<=\n\n)>>> .*?(?=\n\n|\Z)", re.DOTALL)
            obj.docstring.value = example.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)


def entry(module, name, value):
    if value.__name__ != name and PUBLIC[module].get(value.__name__) is value:
        return f"## {name}\n\nAnother name for [`{value.__name__}`][{module}.{value.__name__}].\n"
    members = []
    if isinstance(value, type) and value is not autocast.Array:
        members = {x: None for base in own_bases(value)[::-1] for x in vars(base)}
        inherited = {x for base in CLASSES & {*value.__mro__[1:]} for x in dir(base)}
        inherited |= {"rank", *getattr(value, "__dataclass_fields__", ())}
        members = [x for x in members if x[0] != "_" and x not in inherited]
        if issubclass(value, Value):  # whose docstring speaks for all of ndarray's methods
            members = [x for x in members if x in vars(value) or not hasattr(Value, x)]
    options = {"members": members, "inherited_members": members}
    return f"::: {module}.{name}\n    options: {options}\n"


def reference(module):
    summary = inspect.getdoc(importlib.import_module(module)).split("\n>>>")[0]
    entries = [entry(module, *x) for x in PUBLIC[module].items() if not inspect.ismodule(x[1])]
    return "\n".join([f"# {module}\n\n{summary}\n", *entries])


def on_config(config):
    config.nav[4:4] = [
        {"API": [f"api/{module}.md" for module in MODULES]},
        {"Examples": [f"examples/{path.stem}.md" for path in EXAMPLES]},
    ]


def from_root(name):
    text = (ROOT / name).read_text("utf-8")
    return text.replace("](docs/", "](").replace("](CHANGELOG", "](changelog")


def on_files(files, config):
    pages = {
        "index.md": from_root("README.md"),
        "changelog.md": from_root("CHANGELOG.md"),
        **{f"api/{module}.md": reference(module) for module in MODULES},
        **{
            f"examples/{path.stem}.md": f"# {path.name}\n\n```python\n{path.read_text('utf-8')}```"
            for path in EXAMPLES
        },
    }
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\((?:\.\./)?(examples/\w+)\.py\)", r"](\1.md)", markdown)
