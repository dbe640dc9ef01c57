"""The public surface, what importing costs, and which way imports point."""

import ast
import dataclasses
import graphlib
import importlib
import inspect
import pkgutil
import re

import pytest

import vecenv
from tests.support import ROOT, run_script

MODULES = [
    *("", ".atari", ".cluster", ".doom", ".multiagent", ".multiagent.sb3"),
    *(".sampling", ".sb3", ".torch", ".train"),
]
PINNED = ROOT / "tests/public-api.txt"

ENGINE = ["_rollouts", "_engine.worker", "_engine.transport", "_engine.pool"]
RECOVERY = ["_recovery.state", "_migrations", "_recovery.worker", "_recovery"]
BELOW_ADAPTERS = [*ENGINE, *RECOVERY]
TRAINER = [f"train.{part}" for part in ("_setup", "_networks", "_runs", "_self_play", "_learning")]
BELOW_TRAINER = ["", "_migrations", "_run_json", "atari", "doom", "multiagent", "sampling", "torch"]
MAY_IMPORT = {
    "_core": [],
    **{layer: BELOW_ADAPTERS[:level] for level, layer in enumerate(BELOW_ADAPTERS)},
    "_run_json": ["_migrations"],
    "_media": [],
    "atari": [],
    "doom": [],
    "_vector": [*BELOW_ADAPTERS, "_media", "atari", "doom"],
    "sb3": [*BELOW_ADAPTERS, "_vector"],
    "sampling": [*BELOW_ADAPTERS, "_vector", "_media", "torch"],
    "_compile": ["_rollouts"],
    "torch": ["_compile", "_rollouts"],
    "multiagent": [*BELOW_ADAPTERS, "_vector", "sampling"],
    "cluster": [*BELOW_ADAPTERS, "_vector", "sampling"],
    "_bench": ["_vector"],
    **{part: [*BELOW_TRAINER, *TRAINER[:level]] for level, part in enumerate([*TRAINER, "train"])},
    "_cli": [
        *("", "_bench", "_media", "_run_json", "_vector"),
        *("doom", "multiagent", "sampling", "train"),
    ],
}
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "vecenv").rglob("*.py")
}


def signature(function):
    bare = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(bare))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if inspect.isfunction(value) else "")
        return
    own = [base for base in value.__mro__ if base.__module__.startswith("vecenv")]
    members = {member for base in own for member in vars(base)}
    yield name + (signature(value) if members & {"__init__", "__new__"} else "")
    if dataclasses.is_dataclass(value):
        members |= {field.name for field in dataclasses.fields(value)}
    for member in sorted(member for member in members if not member.startswith("_")):
        found = getattr(value, member, None)
        yield f"{name}.{member}" + (signature(found) if callable(found) else "")


def public_api():
    for module in (importlib.import_module(f"vecenv{suffix}") for suffix in MODULES):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def test_public_names_and_signatures_are_pinned():
    """Users' programs rely on each line. Add lines and optional arguments, and remove none."""
    assert list(public_api()) == PINNED.read_text().splitlines()


def test_public_docstrings_name_every_argument():
    lacking = {}
    for line in PINNED.read_text().splitlines():
        name = re.match(r"[\w.]+", line)[0]
        owner, _, member = name.rpartition(".")
        value = inspect.getattr_static(pkgutil.resolve_name(owner), member, None)
        value = getattr(value, "fget", None) or getattr(value, "func", value)
        value = value or getattr(pkgutil.resolve_name(owner), member, None)
        if callable(value) and getattr(value, "__module__", "").startswith("vecenv"):
            text = " ".join((value.__doc__ or "").split())
            arguments = set(re.findall(r"(?:\(|, )\**([a-z]\w*)", line)) - {"self"}
            unnamed = [a for a in arguments if not re.search(rf"\b{a}\b", text)]
            if not text or (unnamed and "same arguments as" not in text):
                lacking[name] = unnamed
    assert not lacking


def test_importing_and_stepping_load_nothing_heavy():
    script = """
        import sys
        import vecenv

        def heavy(_=None):
            names = {"cv2", "vizdoom", "torch", "stable_baselines3", "ray", "pettingzoo"}
            return sorted(names & sys.modules.keys())

        for name in vecenv.__all__:
            getattr(vecenv, name)
        with vecenv.make("CartPole-v1", 1) as envs:
            envs.reset()
            envs.set_attr("heavy", heavy)
            print(heavy(), *envs.call("heavy"))
    """
    assert run_script(script).strip() == "[] []"


@pytest.mark.parametrize(
    ("module", "package", "extra"),
    [
        ("atari", "ale_py", "atari"),
        ("cluster", "ray", "ray"),
        ("sb3", "stable_baselines3", "sb3"),
        ("torch", "torch", "torch"),
        ("train", "tensorboard", "train"),
        ("multiagent.sb3", "stable_baselines3", "sb3"),
    ],
)
def test_a_missing_extra_gives_its_install_command(module, package, extra):
    script = f"""
        import sys
        sys.modules["{package}"] = None
        try:
            import vecenv.{module}
        except ModuleNotFoundError as error:
            print(error)
    """
    assert re.search(rf"pip install .*\[{extra}\]", run_script(script))


def layer_of(module):
    parts = module.split(".")[1:]
    return inner if (inner := ".".join(parts[:2])) in MAY_IMPORT else ".".join(parts[:1])


def package_of(module):
    return module.split(".")[1:2]


def imports_of(module):
    """Each imported name in full, so that `from package import module` counts as the module."""
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def own_imports_of(module):
    names = [name for name in imports_of(module) if name.startswith("vecenv")]
    return {name if name in SOURCES else name.rpartition(".")[0] for name in names}


def test_every_layer_has_its_place():
    assert {layer_of(module) for module in SOURCES} - {"", "__main__", "_engine"} == {*MAY_IMPORT}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_down(layer):
    modules = [module for module in SOURCES if layer_of(module) == layer]
    layers = {layer_of(imported) for module in modules for imported in own_imports_of(module)}
    assert layers <= {layer, "_core", *MAY_IMPORT[layer]}
    if layer in BELOW_ADAPTERS:
        packages = {name.partition(".")[0] for module in modules for name in imports_of(module)}
        assert not packages & {"vizdoom", "stable_baselines3", "torch", "ray", "pettingzoo"}


def test_neither_layers_nor_modules_import_in_a_cycle():
    for graph in (MAY_IMPORT, {module: own_imports_of(module) for module in SOURCES}):
        assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(graph)


def test_no_package_imports_the_private_parts_of_another():
    trespasses = [
        (module, name)
        for module in SOURCES
        for name in imports_of(module)
        if name.startswith("vecenv.") and package_of(name) != package_of(module)
        if any(part.startswith("_") for part in name.split(".")[2:])
    ]
    assert not trespasses


def test_no_two_classes_share_a_name():
    trees = [ast.parse(path.read_text()) for path in SOURCES.values()]
    names = [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    assert not {name for name in names if names.count(name) > 1 and not name.startswith("_")}


def test_the_trainer_needs_only_public_names_of_the_engine():
    pinned = {re.match(r"[\w.]+", line)[0] for line in PINNED.read_text().splitlines()}
    modules = [module for module in SOURCES if package_of(module) == ["train"]]
    used = {name for module in modules for name in imports_of(module) if name.startswith("vecenv.")}
    private = {package_of(name)[0] for name in used - pinned}
    assert used & pinned and private == {"train", "_core", "_migrations", "_run_json"}


def test_the_version_is_the_packages():
    assert f"version = {vecenv.__version__}\n" in (ROOT / "setup.cfg").read_text()
