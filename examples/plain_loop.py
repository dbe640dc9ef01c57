"""The smallest whole program: step 8 envs with random actions, and report their episodes."""

import vecenv

with vecenv.make("CartPole-v1", 8) as envs:  # Or "doom/basic", with frame_skip=4.
    observations, infos = envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(1000):
        actions = envs.action_space.sample()
        observations, rewards, terminated, truncated, infos = envs.step(actions)
    stats = envs.log()

print(f"{stats.episodes} episodes, mean return {stats.mean_return:.1f}")
