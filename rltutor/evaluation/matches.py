"""Play the episodes of an env with several agents, who may act at once or in turn."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rltutor.errors import MAX_EPISODE_STEPS, EndlessEpisode, InputError
from rltutor.evaluation.playing import Choice, PolicyLike
from rltutor.inference.agent import Agent
from rltutor.inference.policy import Memory, Policy

# One policy for everybody, which takes and returns dicts by agent; or, by agent, who plays it.
Players = PolicyLike | Mapping[Any, PolicyLike]


class Match:
    """One episode.

    Attributes:
        rewards: What each step paid, by agent.
        to_act: The observations of the agents that act next.
    """

    def __init__(self, env: MultiAgentEnv, seed: int) -> None:
        self.env, self.over = env, False
        self.rewards: list[Mapping[Any, float]] = []
        self.memories: dict[Any, Memory] = {}
        self.to_act = env.reset(seed=seed)[0]

    def step(self, actions: Mapping[Any, Any]) -> None:
        obs, rewards, terminated, truncated, _ = self.env.step(actions)
        self.rewards.append(dict(rewards))
        for agent in rewards.keys() & self.memories.keys():  # Rewards paid off-turn add up.
            self.memories[agent].prev_reward = (self.memories[agent].prev_reward or 0.0) + float(
                rewards[agent]
            )
        self.to_act = {a: seen for a, seen in obs.items() if not (terminated.get(a) or truncated.get(a))}
        self.over = bool(terminated.get("__all__") or truncated.get("__all__"))


def play_matches(
    players: Players,
    envs: Sequence[MultiAgentEnv],
    seed: int,
    explore: bool,
    max_steps: int = MAX_EPISODE_STEPS,
) -> list[Match]:
    """One whole episode in each of `envs`, side by side."""
    for player in players.values() if isinstance(players, Mapping) else [players]:
        if not isinstance(player, Agent) and hasattr(player, "reset"):
            player.reset()
    matches = [Match(env, seed + i) for i, env in enumerate(envs)]
    if isinstance(players, Agent | Mapping):
        seats = {agent: _seat(players, agent, envs[0]) for agent in envs[0].possible_agents}
    while live := [match for match in matches if not match.over]:
        if len(live[0].rewards) >= max_steps:
            raise EndlessEpisode(max_steps)
        if isinstance(players, Agent | Mapping):
            actions = _choose(seats, live, explore)
        else:
            actions = [_team_choice(players, match) for match in live]
        for match, chosen in zip(live, actions, strict=True):
            match.step(chosen)
    return matches


def _seat(players: Agent | Mapping[Any, PolicyLike], agent: Any, env: MultiAgentEnv) -> Policy | Callable:
    player = players.get(agent) if isinstance(players, Mapping) else players
    if not isinstance(player, Agent):
        if not callable(player):
            raise InputError(
                f"Nobody plays {agent!r}. Give an Agent or a function for each of {env.possible_agents}."
            )
        return player
    policy = player.policy_of(agent)
    if policy.action_space != env.get_action_space(agent):
        raise InputError(
            f"The policy for {agent!r} acts in {policy.action_space}, but this env takes "
            f"{env.get_action_space(agent)}. Use its own env, or another policy_mapping."
        )
    return policy


def _choose(seats: Mapping[Any, Policy | Callable], matches: Sequence[Match], explore: bool) -> list[dict]:
    actions: list[dict] = [{} for _ in matches]
    rows = defaultdict(list)
    for row, match in enumerate(matches):
        for agent in match.to_act:
            rows[agent].append(row)
    for agent in rows:
        seat, observations = seats[agent], [matches[row].to_act[agent] for row in rows[agent]]
        if isinstance(seat, Policy):
            memories = [matches[row].memories.setdefault(agent, seat.new_memory()) for row in rows[agent]]
            chosen = seat.step(observations, memories, explore)[0]
        else:
            chosen = [_action(seat(obs)) for obs in observations]
        for row, action in zip(rows[agent], chosen, strict=True):
            actions[row][agent] = action
    return actions


def _team_choice(team: Callable, match: Match) -> dict[Any, Any]:
    chosen = team(match.to_act)
    if not isinstance(chosen, Mapping) or chosen.keys() != match.to_act.keys():
        raise InputError(
            f"One function for a whole env must return a dict of actions for {list(match.to_act)}, not "
            f"{chosen!r:.60}. To have it play one agent, pass {{agent id: function, ...}} as the policy."
        )
    return {agent: _action(choice) for agent, choice in chosen.items()}


def _action(choice: Any) -> Any:
    return choice.action if isinstance(choice, Choice) else choice
