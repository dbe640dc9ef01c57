"""What the script has changed in the user's own modules reaches the workers, and nothing else."""

import importlib
import multiprocessing
import os
import pickle
import sys
import textwrap
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.envs import Counter
from tests.interruptions import kill
from tests.support import run_python
from vecenv._core.imports import is_installed
from vecenv._engine.worker.module_settings import ModuleSettings

pytestmark = pytest.mark.usefixtures("preloaded_workers")

ENV = """
import gymnasium

class Mine(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    difficulty = 1

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 0.0, False, False, {}

    def read(self, expression):
        return eval(expression)
"""


@pytest.fixture
def write(monkeypatch):
    """Writes a module of the user's own into the working folder."""
    monkeypatch.syspath_prepend(os.getcwd())
    names = []

    def write(name, *sources, load=True):
        Path(f"{name}.py").write_text("\n".join(map(textwrap.dedent, sources)))
        importlib.invalidate_caches()
        names.append(name)
        return importlib.import_module(name) if load else None

    yield write
    for name in names:
        sys.modules.pop(name, None)


def differences(mine, *expressions):
    """Those that an env in a worker reads otherwise than one in this process."""
    with vecenv.make(mine.Mine, 1) as envs:
        theirs = {each: envs.call("read", f"repr({each})")[0] for each in expressions}
    return {each: got for each, got in theirs.items() if got != repr(mine.Mine().read(each))}


def warned(caplog):
    """The variables that warnings have named."""
    return {record.getMessage().split()[0] for record in caplog.records}


def test_every_way_of_changing_a_setting(write, caplog):
    write(
        "config",
        """
        import argparse, dataclasses, enum, json, os, pathlib
        import numpy as np

        class Mode(enum.Enum):
            EASY, HARD = 1, 2

        @dataclasses.dataclass(frozen=True, slots=True)
        class Size:
            width: int = 3

        @dataclasses.dataclass
        class Options:
            speed: float = 1.0
            sizes: list = dataclasses.field(default_factory=lambda: [Size()])

        SETTINGS = {"x": 0, "inner": {"y": [1, 2]}, "gone": Size(), Mode.EASY: 1}
        OPTIONS, ARGUMENTS, PARSED = Options(), argparse.Namespace(rate=1), None
        MODE, SIZE, GRID, TAGS, SHAPE, SHAPING = Mode.EASY, Size(), np.zeros(3), {"a"}, (1, 2), abs
        FROM_FILE = json.loads((pathlib.Path(__file__).parent / "c.json").read_text())
        FROM_VARIABLE = int(os.getenv("NOT_SET", 3))
        FOUND = sorted(os.listdir("/"))[:1]
        BONUS, EARLY, RNG = 0, 1, np.random.default_rng(0)

        def set_bonus(bonus):
            global BONUS
            if bonus != BONUS:
                BONUS = bonus
        """,
        load=False,
    )
    Path("c.json").write_text('{"lives": 3}')
    config = importlib.import_module("config")
    config.EARLY = 4
    mine = write(
        "mine",
        """
        import config, gymnasium
        from config import EARLY, MODE, OPTIONS, SETTINGS
        PAY, TWICE, SPACE = 1, 2 * EARLY, gymnasium.spaces.Discrete(EARLY)
        def scaled(by=EARLY): return by
        """,
        ENV,
    )
    lazy = write("lazy", "import os; LEVEL = int(os.getenv('NOT_SET', 1))")
    for name, value in {"LEVEL": 2}.items():
        setattr(lazy, name, value)
    mine.PAY, mine.Mine.difficulty, mine.ADDED = 5, 3, {"new": [(1, 2)]}
    config.FOUND.append("more")
    mine.Mine.action_space = gymnasium.spaces.Discrete(7)
    config.SETTINGS["x"] = config.SETTINGS[config.Mode.HARD] = 1.5
    config.SETTINGS["inner"]["y"].append(3)
    del config.SETTINGS["gone"]
    config.OPTIONS.speed = 2.0
    config.OPTIONS.sizes.append(config.Size(9))
    vars(config.ARGUMENTS).update(rate=2)
    config.PARSED = config.argparse.Namespace(folder=Path("runs"))
    config.MODE, config.SIZE, config.SHAPE = config.Mode.HARD, config.Size(5), (1, 2, 3)
    config.SHAPING, config.RNG = np.tanh, np.random.default_rng(1)
    config.GRID[1] = 1
    config.TAGS.clear()
    config.FROM_FILE.update({"lives": 1})
    config.FROM_VARIABLE = 4
    config.set_bonus(6)
    in_config = "MODE SIZE GRID TAGS SHAPE SHAPING FROM_FILE FROM_VARIABLE BONUS ARGUMENTS PARSED"
    assert not differences(
        mine,
        *("PAY", "ADDED", "MODE", "EARLY", "TWICE", "SPACE", "scaled()", "OPTIONS", "SETTINGS"),
        "config.FOUND",
        *("self.difficulty", "self.action_space", "__import__('lazy').LEVEL"),
        *("config.RNG.bit_generator.state", *(f"config.{name}" for name in in_config.split())),
    )
    assert not caplog.records


def test_what_is_one_object_stays_one_and_what_is_two_stays_two(write):
    config = write(
        "config",
        """
        import numpy as np
        class Level:
            def __init__(self, walls): self.walls = walls
        EASY, HARD, UNSET = Level(1), Level(9), object()
        LEVEL, LIMIT, SHARED, REPLACED, GRID = EASY, 3, {"x": 0}, {"x": 0}, np.zeros(2)
        def shared(_=None, table=SHARED): return table
        get_grid = (lambda grid: lambda: grid)(GRID)
        """,
    )
    mine = write("mine", "import config; from config import REPLACED, SHARED", ENV)
    config.LEVEL, config.LIMIT, config.REPLACED = config.HARD, config.UNSET, {"x": 2}
    config.SHARED["x"] = config.GRID[0] = 1
    assert not differences(
        mine,
        "(config.LEVEL is config.HARD, config.EASY.walls, config.LIMIT is config.UNSET)",
        "(SHARED is config.SHARED is config.shared(), SHARED, config.get_grid())",
        "(REPLACED, config.REPLACED)",
    )


def test_what_belongs_to_a_process_stays_its_own(write):
    write("ids", "import os\nPID = os.getpid()\ndef name(): return f'run-{os.getpid()}'")
    mine = write(
        "mine",
        """
        import dataclasses, os, threading
        import ids
        from os import getpid

        @dataclasses.dataclass
        class Run:
            process: int = dataclasses.field(default_factory=os.getpid)
            pay: int = 1
            @classmethod
            def load(cls): return cls()

        class Simulator:
            def __init__(self):
                self.native, self.time = threading.Lock(), 0
            def advance(self):
                self.time += 1

        class Owner:
            def __init__(self):
                self.who, self.pay = getpid(), 1

        pid, COPIED, NAME, LISTED = getpid(), ids.PID + 0, ids.name(), [os.getpid()]
        INFO, RUN = {"process": getpid(), "pay": 1}, Run.load()
        OWNER, SIMULATOR = Owner(), Simulator()
        LATE, READY, _opened, HANDLE = None, False, set(), None
        if getpid() == PARENT:
            IS_PARENT = True
        else:
            IS_PARENT = False

        def _set_up():
            global LATE
            LATE = getpid()
        _set_up()

        def start(name):
            global READY, HANDLE
            HANDLE = HANDLE or getpid()
            if not READY:
                READY = True
            if name not in _opened:
                _opened.add(name)
        """.replace("PARENT:", f"{os.getpid()}:"),
        ENV,
        "Mine.made_in = getpid()",
    )
    mine.INFO.update(pay=5)
    mine.RUN.pay = mine.OWNER.pay = 5
    mine.start("library")
    mine.SIMULATOR.advance()
    unrelated = threading.local()
    unrelated.pid = 0
    pids = "pid, COPIED, int(NAME[4:]), *LISTED, INFO['process'], RUN.process, OWNER.who, LATE"
    with vecenv.make(mine.Mine, 1) as envs:
        assert envs.call("read", f"[{pids}, self.made_in]") == ([*envs.worker_pids] * 9,)
        assert envs.call("read", "INFO['pay'], RUN.pay, OWNER.pay") == ((5, 5, 5),)
        assert envs.call("read", "IS_PARENT, READY, _opened, HANDLE, SIMULATOR.time") == (
            (False, False, set(), None, 0),
        )


ONCE = {
    "flag": "def start():\n global _ready\n if not _ready: set_up(); _ready = True",
    "early return": "def start():\n global _ready\n if _ready: return\n set_up(); _ready = True",
    "helper": "def mark():\n global _ready; _ready = True\n"
    "def start():\n if not _ready: set_up(); mark()",
    "count": "def start():\n global _ready\n if _ready == 0: set_up()\n _ready += 1",
    "entry": "def start():\n if not STATE.get('up'): set_up(); STATE['up'] = True",
    "class": "class Engine:\n up = False\n def __init__(self):\n"
    "  if not Engine.up: set_up(); type(self).up = True\nstart = Engine",
    "object": "class Engine:\n up = False\n def start(self):\n"
    "  if not self.up: set_up(); self.up = True\nENGINE = Engine(); start = ENGINE.start",
    "other module": "def start():\n if not flags.up: set_up(); flags.up = True",
}


def test_a_worker_does_not_skip_the_set_up_that_the_scripts_own_env_has_done(write, caplog):
    write("flags", "up = False")
    common = "import flags, os\n_ready, STATE, LOG = False, {}, []\n"
    common += "def set_up(): LOG.append(os.getpid())"
    names = [write(f"once{n}", common, source).__name__ for n, source in enumerate(ONCE.values())]
    build = f"""
        import {", ".join(names)}
        PAY, MODULES = 1, [{", ".join(names)}]
        Mine.__init__ = lambda self: [module.start() for module in MODULES] and None
        """
    mine = write("mine", ENV, build)
    mine.Mine()
    mine.PAY = 5
    with vecenv.make(mine.Mine, 1) as envs:
        pay, logs = envs.call("read", "PAY, [module.LOG for module in MODULES]")[0]
        assert dict(zip(ONCE, logs, strict=True)) == {key: [*envs.worker_pids] for key in ONCE}
    assert pay == 5 and not caplog.records


def test_a_setter_may_check_its_argument_or_choose_among_objects(write, caplog):
    config = write(
        "config",
        """
        import time
        LEVELS = {"easy": {"walls": 1}, "hard": {"walls": 9}}
        LEVEL, SETTINGS, SEED = LEVELS["easy"], {"lives": 3}, time.time_ns()

        def set_level(name):
            global LEVEL
            LEVEL = LEVELS[name]

        def set_seed(seed):
            global SEED
            SEED = seed

        def configure(**settings):
            for name, value in settings.items():
                if name not in SETTINGS:
                    raise KeyError(name)
                SETTINGS[name] = value
        """,
    )
    mine = write("mine", "from config import *; import config", ENV)
    config.set_level("hard")
    config.set_seed(4)
    config.configure(lives=1)
    assert not differences(mine, "LEVELS", "LEVEL", "config.LEVEL", "config.SEED", "SETTINGS")
    assert not caplog.records


def test_a_warning_names_what_the_rule_cannot_decide(write, caplog):
    tools = write("tools", "def override(table, **entries): table.update(entries)")
    config = write(
        "config",
        """
        import threading, time
        RUN, LEVELS, GUARD = {"seed": time.time_ns()}, {}, threading.Lock()
        STARTED = time.time_ns()
        def register(name, level):
            if name in LEVELS:
                raise KeyError(name)
            LEVELS[name] = level
        """,
    )
    defaulting = """
        class Level:
            size = None
            def build(self):
                if self.size is None:
                    self.size = 3
        """
    mine = write("mine", "import config", defaulting, ENV)
    for name, value in {"size": 5}.items():
        setattr(mine.Level, name, value)
    tools.override(config.RUN, seed=1)
    config.register("hard", 9)
    config.GUARD = threading.RLock()
    assert differences(mine, "config.RUN", "config.LEVELS", "config.STARTED")
    in_config = {"config.RUN.seed", "config.LEVELS.hard", "config.GUARD"}
    assert warned(caplog) == {*in_config, "mine.Level.size"}


def test_what_an_import_does_to_another_module_happens_once(write):
    write(
        "config",
        """
        NAMES, LEVELS, PAY = [], {}, 1
        def register(name):
            if name in LEVELS:
                raise KeyError(name)
            LEVELS[name] = len(LEVELS)
        """,
    )
    mine = write("mine", "import config", ENV)
    write(
        "hard", "import config\nconfig.NAMES.append('hard'); config.register('x'); config.PAY = 7"
    )
    mine.config.PAY = 9
    assert not differences(mine, "(__import__('hard') and config.NAMES, config.LEVELS, config.PAY)")


def test_a_module_that_only_the_workers_import_sees_the_changes(write):
    config = write("config", "SIZE = 2")
    source = "import config; SIZE = config.SIZE; gymnasium.register('Sized-v0', Mine)"
    write("mine", ENV, source, load=False)
    config.SIZE = 6
    with vecenv.make("mine:Sized-v0", 1) as envs:
        assert envs.call("read", "SIZE") == (6,)


@pytest.mark.parametrize("context", [None, "fork"])
def test_a_rebuilt_worker_has_the_values_from_when_the_envs_were_made(context, write):
    mine = write("mine", "PAY, TABLE = 1, {}", ENV)
    mine.PAY = 5
    with vecenv.make(mine.Mine, 1, context=context, max_restarts=1, threads=2) as envs:
        envs.reset()
        mine.PAY = mine.TABLE["late"] = mine.Mine.difficulty = 6
        kill(envs, 0)
        assert envs.call("read", "PAY, TABLE, self.difficulty") == ((5, {}, 1),)
        assert envs.restart_count == 1


def test_large_data_travels_only_if_it_is_changed(write, caplog):
    source = "import numpy as np; TERRAIN = np.ones(10**6); WORLD = {'map': TERRAIN, 'pay': 1}"
    mine = write("mine", source, "ROWS, LOADED = [[0] * 500] * 500, None", ENV)
    mine.WORLD["pay"] = 2
    assert len(pickle.dumps(ModuleSettings.here().modules["mine"])) < 100_000
    mine.LOADED = np.arange(10**5)
    assert not differences(mine, "WORLD['pay']", "LOADED.sum()")
    assert not caplog.records
    np.negative(vars(mine)["TERRAIN"], out=vars(mine)["TERRAIN"])
    assert differences(mine, "TERRAIN[0]") and "mine.TERRAIN has another value" in caplog.text


def test_a_forks_shared_memory_stays_shared(write):
    mine = write("mine", "FLAGS = None", ENV)
    mine.FLAGS = np.frombuffer(multiprocessing.RawArray("d", 1))
    with vecenv.make(mine.Mine, 1, context="fork", max_restarts=1, threads=2) as envs:
        envs.reset()
        mine.FLAGS[0] = 1
        kill(envs, 0)
        assert envs.call("read", "FLAGS[0]") == (1,)


def test_no_setting_makes_a_worker_import_a_module(write, caplog):
    heavy = write("heavy", "class Network: pass")
    mine = write("mine", "import sys; NETWORK = GUARD = None", ENV)
    mine.NETWORK, mine.GUARD = heavy.Network, threading.Lock()
    assert differences(mine, "'heavy' in sys.modules") == {"'heavy' in sys.modules": "False"}
    assert "mine.NETWORK" in caplog.text and "needs the module heavy" in caplog.text
    assert warned(caplog) == {"mine.NETWORK", "mine.GUARD"}


SCRIPT = """
import dataclasses, sys, xml.dom.minidom
import gymnasium, vecenv
import mine as settings

WIDTH = 7

@dataclasses.dataclass
class Options:
    lives: int

def factory():
    class Local(settings.Mine):
        action_space = gymnasium.spaces.Discrete(WIDTH)
        found = xml.dom.minidom.Node.ELEMENT_NODE, settings.SEED, settings.OPTIONS.lives
    return Local()

if __name__ == "__main__":
    settings.SEED, settings.OPTIONS, settings.pay = 3, Options(2), lambda: WIDTH
    with vecenv.VecEnv([factory], context=eval(sys.argv[1])) as envs:
        print(envs.single_action_space, *envs.get_attr("found"), *envs.call("read", "pay()"))
"""


@pytest.mark.parametrize(
    "context", [None, *(pytest.param(c, marks=pytest.mark.matrix) for c in ("spawn", "fork"))]
)
def test_a_script_with_a_class_inside_its_factory(context, write):
    write("mine", "import time; SEED, OPTIONS = time.time_ns(), None; pay = int", ENV, load=False)
    write("script", SCRIPT, load=False)
    result = run_python("script.py", repr(context))
    assert (result.stdout, result.stderr) == ("Discrete(7) (1, 3, 2) 7\n", "")


def test_a_class_inside_a_factory_leaves_a_global_of_the_same_name_behind(monkeypatch):
    monkeypatch.setitem(globals(), "width", threading.Lock())

    def factory():
        class Local(Counter):
            width = 4
            zeros = np.zeros(width)

        return Local()

    with vecenv.VecEnv([factory]) as envs:
        assert envs.get_attr("zeros")[0].tolist() == [0] * 4


def test_a_package_from_pip_install_target_is_a_library(tmp_path):
    (tmp_path / "Lib_Name-1.0.dist-info").mkdir()
    (tmp_path / "Lib_Name-1.0.dist-info/RECORD").write_text("lib/lib/a.py,,\nsingle.py,,\n")
    assert is_installed("lib.lib.a", str(tmp_path / "lib/lib/a.py"))
    assert is_installed("single", str(tmp_path / "single.py"))
    assert not is_installed("mine.lib", str(tmp_path / "mine/lib.py"))
