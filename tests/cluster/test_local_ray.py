"""The Ray that vecenv starts when the user has none."""

import os

from tests.support import ROOT, run_script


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
        assert not ray.is_initialized()
        assert eventually(lambda: not any(alive(process.pid) for process in started), 20)
        assert dict(os.environ) == environment, set(os.environ.items()) ^ set(environment.items())
        print("ok")
    """
    environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
    assert run_script(script, env=environment, cwd=ROOT).split()[-1] == "ok"
