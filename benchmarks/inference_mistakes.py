"""What it costs to run a policy without its filter or its action scaling. Lesson 08 draws the result."""

from dataclasses import replace

import pandas as pd
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from study import run_study, seeds

import rltutor
from rltutor.envs.greenhouse import Hothouse


def mistakes(seed: int) -> pd.DataFrame:
    algo = (
        PPOConfig()
        .environment(rltutor.as_rllib(Hothouse))
        .env_runners(
            num_env_runners=0,
            num_envs_per_env_runner=25,
            env_to_module_connector=lambda env, spaces, device: MeanStdFilter(),
        )
        .rl_module(
            model_config={"fcnet_hiddens": [32, 32], "fcnet_activation": "tanh", "vf_share_layers": False}
        )
        .training(train_batch_size_per_learner=1000, minibatch_size=250, num_epochs=5, lr=2e-3, gamma=0.5)
        .training(clip_param=0.3, entropy_coeff=0.0, grad_clip=None, shuffle_batch_per_epoch=True)
        .training(use_critic=True, use_gae=True, lambda_=1.0, vf_loss_coeff=1.0, vf_clip_param=10.0)
        .training(use_kl_loss=True, kl_coeff=0.2, kl_target=0.01)
        .debugging(seed=seed)
        .build_algo()
    )
    table = rltutor.train(algo, steps=30_000, until=32, progress=False)
    policy = rltutor.load_agent(algo).policy_of()
    algo.stop()
    loops = {
        "no mistake": policy,
        "sampled": policy,
        "filter skipped": replace(policy, preprocessing=[]),
        "not rescaled": replace(policy, action_scaling="none"),
    }
    returns = [
        rltutor.evaluate(rltutor.Agent({"": one}), Hothouse, episodes=50, explore=name == "sampled").mean
        for name, one in loops.items()
    ]
    return pd.DataFrame({"steps": table["steps"].iloc[-1], "loop": list(loops), "return": returns})


if __name__ == "__main__":
    rltutor.start()
    run_study(
        "inference_mistakes",
        {"ppo": (mistakes, seeds(10))},
        about="Stock PPO in the greenhouse, then 50 episodes with each step of inference left out.",
    )
