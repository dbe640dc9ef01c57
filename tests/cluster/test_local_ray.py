"""The Ray that vecenv starts when the user has none."""

import json
import os

import pytest
import ray

from tests.envs import cartpole
from tests.support import ROOT, run_script
from vecenv import VecEnvError
from vecenv.cluster import RayVecEnv
from vecenv.cluster._runtime import loopback_only


@pytest.fixture
def no_start(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(ray, "init", lambda *args, **kwargs: pytest.fail("Ray was started."))


def test_it_keeps_to_this_machine_and_ends_with_the_envs():
    script = """
        import ipaddress, os
        import gymnasium, psutil, ray
        from tests.support import alive, eventually
        from vecenv.cluster import RayVecEnv

        def family():
            children = psutil.Process().children(recursive=True)
            return [child for child in children if child.status() != psutil.STATUS_ZOMBIE]

        environment = dict(os.environ)
        with RayVecEnv([lambda: gymnasium.make("CartPole-v1")]) as envs:
            assert envs.reset(seed=0)[0].shape == (1, 4)
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
            assert psutil.Process(envs.worker_pids[0]).environ()["RAY_USAGE_STATS_ENABLED"] == "0"
            ends = []
            for process in [psutil.Process(), *family()]:
                try:
                    assert not any(word.endswith("/dashboard.py") for word in process.cmdline())
                    ends += [e for c in process.net_connections() for e in (c.laddr, c.raddr) if e]
                except psutil.NoSuchProcess:
                    pass
            addresses = {ipaddress.ip_address(end.ip.removeprefix("::ffff:")) for end in ends}
            assert addresses and all(address.is_loopback for address in addresses), addresses
            started = family()
        assert envs._pool.transport.pids() == ()
        assert not ray.is_initialized()
        assert ray._private.node.Node.start_api_server.__name__ == "start_api_server"
        assert eventually(lambda: not any(alive(process.pid) for process in started), 20)
        assert dict(os.environ) == environment, set(os.environ.items()) ^ set(environment.items())
        print("ok")
    """
    environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
    environment["RAY_ENABLE_AUTO_CONNECT"] = "0"  # A stray call fails, and starts no open Ray.
    assert run_script(script, env=environment, cwd=ROOT).split()[-1] == "ok"


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("ray_constants.ENABLE_RAY_CLUSTER", None),
        ("ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR", "RAY_RENAMED"),
        ("services.get_node_ip_address", lambda: "127.0.0.1"),
        ("node.Node.start_api_server", None),
        ("node.Node.start_head_processes", lambda self: self.start_renamed_server()),
        ("accelerators.tpu.TPUAcceleratorManager.get_resource_name", lambda: "renamed"),
        ("state.available_resources_per_node", None),
    ],
)
def test_it_does_not_start_if_rays_internals_have_moved(no_start, monkeypatch, name, changed):
    if changed:
        monkeypatch.setattr(f"ray._private.{name}", changed)
    else:
        monkeypatch.delattr(f"ray._private.{name}")
    with pytest.raises(VecEnvError, match=f"{name} has changed.*Upgrade vecenv"):
        RayVecEnv([cartpole])


def test_ray_client_is_refused_by_name(no_start, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:10001")
    with pytest.raises(VecEnvError, match=r"RAY_ADDRESS is ray://127.*RAY_ADDRESS=auto"):
        RayVecEnv([cartpole])
    monkeypatch.setattr(ray.util.client.ray, "is_connected", lambda: True)
    with pytest.raises(VecEnvError, match="has a ray:// connection"):
        RayVecEnv([cartpole])


def test_overridden_resources_do_not_bring_tpu_detection_back(monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", theirs := '{"TPU": 4, "disk": 1}')
    with loopback_only():
        assert json.loads(os.environ["RAY_OVERRIDE_RESOURCES"]) == {"TPU": 0, "disk": 1}
    assert os.environ["RAY_OVERRIDE_RESOURCES"] == theirs
