"""The user's script and machine behave as they do without vecenv."""

import logging
import multiprocessing
import os
import signal
import sys
import textwrap
import threading
import warnings

import gymnasium
import numpy as np
import psutil
import pytest

import vecenv
from tests.envs import Chatty, Counter, Scripted, factories, play
from tests.media.support import environment, x_server
from tests.support import assert_same, run_python, run_script
from vecenv import VecEnv
from vecenv._core import system

PREAMBLE = """
import logging, os, sys
import gymnasium, numpy as np, vecenv
from tests.envs import Counter
"""


def run_file(source, **variables):
    """Run a script from a file, as users do, and return the finished process."""
    with open("script.py", "w") as file:
        file.write(PREAMBLE + textwrap.dedent(source))
    result = run_python("script.py", env=environment(**variables))
    assert result.returncode == 0, result.stderr
    return result


# Classes and functions of the script


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_a_class_of_the_script_stays_as_it_is_on_both_sides(context):
    run_file(f"""
        import enum
        SCALE, SUBCLASSES = 1, []

        class Base:
            def __init_subclass__(cls):
                SUBCLASSES.append(cls)

        class Config(Base):
            rate = 1.0
            def scaled(self):
                return SCALE * self.rate

        class Phase(enum.Enum):
            EARLY = 1

        class Oops(Exception):
            code = 1

        class Mine(Counter):
            config = Config()
            def step(self, action):
                Config.rate += 1
                return *super().step(action)[:4], {{"config": Config(), "phase": Phase.EARLY}}
            def fail(self):
                raise Oops
            def rate_of(self, config):
                return isinstance(config, Config) and config.rate

        if __name__ == "__main__":
            with vecenv.VecEnv([Mine], context={context!r}, journal=True) as envs:
                envs.reset()
                Config.rate, Oops.code = 0.5, 2
                infos = envs.step([0])[4]
                envs.set_attr("config", Config())
                assert envs.call("rate_of", Config()) == (2.0,)
                assert type(envs.get_attr("config")[0]) is type(infos["config"][0]) is Config
                assert infos["phase"][0] is Phase.EARLY
                try:
                    envs.call("fail")
                except Oops:
                    SCALE = 10
            assert (Config().scaled(), Oops.code, SUBCLASSES) == (5.0, 2, [Config])
    """)


def test_each_factory_shares_its_globals_with_its_env():
    printed = run_file("""
        class Ranked(Counter):
            def __init__(self):
                super().__init__(RANK)

        def make(rank):
            global RANK
            RANK = rank
            return Ranked()

        made = [lambda rank=rank: make(rank) for rank in (1, 2, 3)]
        print(vecenv.VecEnv(made, num_workers=1).get_attr("length"))
    """).stdout
    assert printed == "(1, 2, 3)\n"


def test_in_spawned_processes_with_a_long_command_line():
    printed = run_file("""
        import multiprocessing

        class Mine(Counter):
            def arguments(self):
                return len(sys.argv)

        def one_seed(context):
            sys.argv += ["a/long/name/for/a/level.json"] * 20_000
            gymnasium.register("Mine-v0", f"{__name__}:Mine")
            with vecenv.VecEnv([Mine, lambda: gymnasium.make("Mine-v0")], context=context) as envs:
                print(*envs.call("arguments"), flush=True)

        if __name__ == "__main__":
            for method, context in [("spawn", None), ("forkserver", None), ("spawn", "spawn")]:
                child = multiprocessing.get_context(method).Process(target=one_seed, args=[context])
                child.start()
                child.join()
    """).stdout
    assert printed == "20001 20001\n" * 3


def test_a_module_that_was_loaded_by_its_path(tmp_path):
    (tmp_path / "task.py").write_text("from tests.envs import Counter\nclass Task(Counter): pass")
    run_file(f"""
        import importlib.util
        spec = importlib.util.spec_from_file_location("plugin", "{tmp_path}/task.py")
        plugin = sys.modules["plugin"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(plugin)
        with vecenv.VecEnv([plugin.Task, lambda: plugin.Task(5)]) as envs:
            assert envs.get_attr("length") == (3, 5)
    """)


def test_a_managers_objects():
    with multiprocessing.Manager() as manager:
        shared = manager.dict(seen=manager.list())
        with VecEnv([lambda: Counter(shared["seen"].append(7) or 3)] * 2):
            assert list(shared["seen"]) == [7, 7]


def test_stacks_show_the_scripts_lines():
    printed = run_file("""
        import linecache, time

        class Buggy(Counter):
            def step(self, action):
                time.sleep(action)
                return {}["speed"]

        cell = "def in_a_notebook(env):\\n    return 1 / 0\\n"
        linecache.cache["<cell 3>"] = (len(cell), None, cell.splitlines(True), "<cell 3>")
        exec(compile(cell, "<cell 3>", "exec"))

        with vecenv.VecEnv([Buggy], worker_timeout=1) as envs:
            for call, *arguments in [("call", "run", in_a_notebook), ("step", [0]), ("step", [9])]:
                try:
                    envs.reset()
                    getattr(envs, call)(*arguments)
                except Exception as error:
                    print(error.__cause__ or error)
    """).stdout
    script = os.path.abspath("script.py")
    assert '"<cell 3>", line 2, in in_a_notebook\n    return 1 / 0' in printed
    assert f'"{script}", line 11, in step\n    return {{}}["speed"]' in printed
    assert f'"{script}", line 10 in step\n    time.sleep(action)' in printed


# Logs and warnings


@pytest.mark.parametrize("options", [{}, {"context": "fork"}, {"shared_memory": False}])
def test_each_record_arrives_once_and_before_its_call_returns(options, caplog):
    caplog.set_level(logging.INFO, "my_env")
    with VecEnv([Chatty], max_restarts=1, **options) as envs:
        play(envs, 2)
        assert caplog.messages == ["step 0", "step 1"]
        assert (caplog.records[0].at, caplog.records[0].process) == ((1, 2), envs.worker_pids[0])
        os.kill(envs.worker_pids[0], signal.SIGKILL)
        envs.step([0])
    said = [record.getMessage() for record in caplog.records if record.name == "my_env"]
    assert said == ["step 0", "step 1", "step 2", "closing"]
    assert "KeyError: 'port'" in caplog.text


def test_logging_for_ever_is_still_a_hang(caplog):
    caplog.set_level(logging.INFO, "my_env")
    with VecEnv([Chatty], worker_timeout=0.3) as envs:
        envs.reset()
        with pytest.raises(vecenv.WorkerTimeout):
            envs.step([999])


def test_a_thread_that_logs_garbles_no_reply(caplog):
    def chatter(env):
        def talk():
            for number in range(300):
                Chatty.log.warning("%d %s", number, "x" * 9000)

        env.thread = threading.Thread(target=talk)
        env.thread.start()

    with VecEnv([Counter]) as envs:
        envs.call("run", chatter)
        for _ in range(20):
            assert envs.call("run", lambda env: bytes(300_000)) == (bytes(300_000),)
        envs.call("run", lambda env: env.thread.join())
    assert [int(message.split()[0]) for message in caplog.messages] == list(range(300))


@pytest.mark.parametrize("context", [None, "fork"])
def test_handlers_that_a_module_or_a_factory_adds(context):
    with open("noisy.py", "w") as file:
        file.write(
            "import logging\nlog = logging.getLogger('noisy')\n"
            "log.addHandler(logging.StreamHandler())\ndef say(): log.info('hello')"
        )
    result = run_file(f"""
        import noisy
        logging.basicConfig(level=logging.INFO, filename="run.log", format="%(name)s %(message)s")

        def make():
            noisy.log.addHandler(logging.FileHandler("own.log"))
            noisy.say()
            logging.info("built")
            return Counter()

        vecenv.VecEnv([make], context={context!r}).close()
    """)
    with open("run.log") as run, open("own.log") as own:
        logs = result.stderr, run.read(), own.read()
    assert logs == ("hello\n", "noisy hello\nroot built\n", "hello\n")


def test_warning_filters_numpys_errors_and_the_recursion_limit():
    earlier = sys.getrecursionlimit()
    sys.setrecursionlimit(5000)
    try:
        with warnings.catch_warnings(), np.errstate(divide="raise"):
            warnings.filterwarnings("error", "drift")
            envs = VecEnv([Counter])
    finally:
        sys.setrecursionlimit(earlier)
    with envs:
        assert envs.call("run", lambda env: sys.getrecursionlimit()) == (5000,)
        with pytest.raises(UserWarning, match="drift"):
            envs.call("run", lambda env: warnings.warn("drift", stacklevel=1))
        with pytest.raises(FloatingPointError):
            envs.call("run", lambda env: np.ones(1) / 0)


# Gymnasium


def test_edits_to_the_registry_hold_in_every_env():
    with open("games.py", "w") as file:
        file.write("import gymnasium\ngymnasium.register('Game-v0', 'tests.envs:Counter')")
    printed = run_file("""
        import games
        gymnasium.registry["Game-v0"].kwargs["length"] = 7

        def registering():
            gymnasium.register("Game-v0", Counter, kwargs={"length": 9})
            return gymnasium.make("Game-v0")

        made = [lambda: gymnasium.make("games:Game-v0")] * 2 + [registering]
        print(vecenv.VecEnv(made, num_workers=1).get_attr("length"))
    """).stdout
    assert printed == "(7, 7, 9)\n"


@pytest.mark.parametrize("frame_skip", [1, 2])
@pytest.mark.parametrize("reward", [np.array([2.0]), np.array([[2]], np.int8), [2.0]], ids=repr)
def test_a_reward_of_one_element(reward, frame_skip, tmp_path):
    with VecEnv([Scripted], num_workers=0, frame_skip=frame_skip, journal=True) as envs:
        envs.set_attr("reward", [reward])
        envs.reset(seed=0)
        assert_same(envs.step([0])[1], np.array([2.0 * frame_skip]))
        envs.save_state(tmp_path / "state")
        envs.load_state(tmp_path / "state")
        envs.set_attr("reward", [np.ones(2)])
        with pytest.raises(TypeError, match=r"must be one number.*but it is array"):
            envs.step([0])


def test_spec_and_reward_space():
    class Vector(Counter):
        reward_space = gymnasium.spaces.Box(0, 1, (2,))

    with vecenv.make("CartPole-v1", 2, env_kwargs={"max_episode_steps": 7}) as envs:
        assert not hasattr(envs, "reward_space")
    assert (envs.spec.id, envs.spec.max_episode_steps) == ("CartPole-v1", 7)
    with VecEnv([Vector], num_workers=0) as envs:
        assert (envs.spec, envs.reward_space) == (None, Vector.reward_space)


def test_an_unknown_keyword_points_to_env_kwargs():
    with pytest.raises(TypeError, match=r"env_kwargs=\{'g': \.\.\.\}.*num_workers"):
        vecenv.make("Pendulum-v1", 2, g=9.81)


def test_mujoco_envs_draw_their_own_textures():
    pytest.importorskip("mujoco")
    source = """
        def make(shade):
            env = gymnasium.make("Hopper-v5", render_mode="rgb_array", width=48, height=48)
            env.unwrapped.model.tex_data[:] = shade
            return env

        frames = []
        for workers in (1, 2):
            with vecenv.VecEnv([lambda: make(40), lambda: make(220)], num_workers=workers) as envs:
                envs.reset(seed=0)
                envs.render()
                frames.append(envs.render())
        assert np.array_equal(*frames) and frames[0][0].mean() + 20 < frames[0][1].mean()
    """
    with x_server() as server:
        run_file(source, DISPLAY=server.display, MUJOCO_GL="glfw")


# The machine


@pytest.mark.parametrize("context", [None, "fork", "forkserver"])
def test_threads_fit_the_workers_cores(context):
    printed = run_file(
        f"""
        def threads(env):
            import threadpoolctl
            return max(library["num_threads"] for library in threadpoolctl.threadpool_info())

        if __name__ == "__main__":
            for pin, asked in [(True, "2"), (False, "2"), (False, "")]:
                os.environ["OMP_NUM_THREADS"] = asked
                with vecenv.VecEnv([Counter], context={context!r}, pin_workers=pin) as envs:
                    print(*envs.call("run", threads))
        """,
        OMP_NUM_THREADS="2",
    ).stdout
    assert printed.split() == ["1", str(min(system.usable_cores(), 2)), "1"]


@pytest.mark.parametrize(("hard_limit", "workers"), [(4096, range(16, 17)), (64, range(1, 8))])
def test_the_defaults_fit_the_limit_on_descriptors(hard_limit, workers):
    printed = run_file(f"""
        import resource
        from vecenv._core import system
        system.usable_cores = lambda: 16
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, {hard_limit}))
        with vecenv.VecEnv([Counter] * 16, context="fork") as envs:
            envs.reset()
            print(envs.num_workers, envs.step([0] * 16)[1].sum())
    """).stdout.split()
    assert int(printed[0]) in workers and printed[1] == "16.0"


def test_memory_has_no_name_where_python_lacks_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with VecEnv([Counter]) as envs:
        paths = [part.path for part in psutil.Process(envs.worker_pids[0]).memory_maps()]
    assert {path.partition(" ")[0] for path in paths if "vecenv" in os.path.basename(path)} == {
        "/memfd:vecenv"
    }


@pytest.mark.parametrize(("quota", "polls"), [(1, False), (2, True)])
def test_polling_stays_within_a_cpu_quota(quota, polls, monkeypatch):
    monkeypatch.setattr(system, "allowed_cores", lambda: list(range(64)))
    monkeypatch.setattr(system, "cpu_quota", lambda: quota)
    yields = []
    monkeypatch.setattr("vecenv._engine.transport.board.yield_core", yields.clear)
    with VecEnv(factories(Counter, 1), pin_workers=False) as envs:
        envs.reset()
        yields.append("none yet")
        play(envs, 600, reset=False)
    assert (not yields) == polls


def test_make_knows_the_ids_of_the_commands():
    script = """
        import vecenv

        for name in ("MiniGrid-Empty-5x5-v0", "Pong-v4", "gymnasium.envs.toy_text:TaxiEnv"):
            with vecenv.make(name, 1, num_workers=0) as envs:
                print(envs.single_action_space.n)
    """
    assert run_script(script).split()[-3:] == ["7", "6", "6"]
    with pytest.raises(ValueError, match="write doom/basic"):
        vecenv.make("basic", 1)
