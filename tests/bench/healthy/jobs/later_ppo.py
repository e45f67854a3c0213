"""PPO with GAE on a batch of point masses, with a Gaussian thrust and a categorical gear."""

import os

import torch
from torch import nn
from torch.distributions import Categorical, Independent, Normal
from torch.nn import functional as F

device = os.environ["DEV"]
torch.manual_seed(0)
STEPS, ENVS = 8, 16


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
        self.thrust, self.gear, self.value = nn.Linear(64, 2), nn.Linear(64, 3), nn.Linear(64, 1)
        self.log_std = nn.Parameter(torch.zeros(2))
        for layer, gain in [(self.body[0], 2**0.5), (self.body[2], 2**0.5), (self.thrust, 0.01), (self.gear, 0.01)]:
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)

    def forward(self, state):
        hidden = self.body(state)
        thrust = Independent(Normal(self.thrust(hidden), self.log_std.exp()), 1)
        return thrust, Categorical(logits=self.gear(hidden)), self.value(hidden).squeeze(-1)


def move(state, thrust, gear):
    position, velocity = state.chunk(2, dim=-1)
    velocity = 0.9 * velocity + 0.1 * (gear[:, None] + 1) * thrust.clamp(-1, 1)
    position = position + 0.2 * velocity
    distance = position.norm(dim=-1)
    done = distance > 2
    state = torch.cat([position, velocity], dim=-1)
    state[done] = torch.randn(int(done.sum()), 4, device=device) * 0.5
    return state, -distance, done


agent = Agent().to(device)
optimizer = torch.optim.Adam(agent.parameters(), lr=3e-4, eps=1e-5)
state = torch.randn(ENVS, 4, device=device)

for update in range(2):
    rollout = []
    with torch.no_grad():
        for _ in range(STEPS):
            thrust_policy, gear_policy, value = agent(state)
            thrust, gear = thrust_policy.sample(), gear_policy.sample()
            log_prob = thrust_policy.log_prob(thrust) + gear_policy.log_prob(gear)
            following, reward, done = move(state, thrust, gear)
            rollout.append((state, thrust, gear, log_prob, value, reward, done))
            state = following
        states, thrusts, gears, log_probs, values, rewards, dones = map(torch.stack, zip(*rollout, strict=True))
        advantages, advantage, next_value = torch.empty_like(rewards), 0, agent(state)[2]
        for t in reversed(range(STEPS)):
            alive = 1 - dones[t].float()
            delta = rewards[t] + 0.99 * next_value * alive - values[t]
            advantages[t] = advantage = delta + 0.99 * 0.95 * alive * advantage
            next_value = values[t]

    data = [tensor.flatten(0, 1) for tensor in (states, thrusts, gears, log_probs, advantages, advantages + values)]
    for indices in torch.randperm(STEPS * ENVS, device=device).chunk(2):
        seen, thrust, gear, old_log_prob, advantage, target = (tensor[indices] for tensor in data)
        thrust_policy, gear_policy, value = agent(seen)
        ratio = (thrust_policy.log_prob(thrust) + gear_policy.log_prob(gear) - old_log_prob).exp()
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        policy_loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        entropy = (thrust_policy.entropy() + gear_policy.entropy()).mean()
        loss = policy_loss + 0.5 * F.smooth_l1_loss(value, target) - 0.01 * entropy
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        optimizer.step()
    print(f"update {update} reward {rewards.mean().item():.3g} loss {loss.item():.3g}")
