"""One compiled training step, with the fault in $PLANT put in by a graph pass. With none, it lists the places."""

import json
import os
import re

import torch
import torch._inductor.config
from torch import nn
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.nn import functional as F

aten = torch.ops.aten
PLANT = json.loads(os.environ.get("PLANT", "null"))
TARGETS = "add sub mul div exp tanh sigmoid erf rsqrt relu sum mm addmm bmm convolution where"


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.out = nn.Embedding(80, 48), nn.Linear(48, 144), nn.Linear(48, 48)
        self.norm, self.up, self.head = nn.LayerNorm(48), nn.Linear(48, 112), nn.Linear(112, 80)
        self.register_buffer("tokens", torch.randint(80, (4, 25)))

    def forward(self):
        x = self.embed(self.tokens[:, :-1])
        normed = self.norm(x)
        query, key, value = self.mix(normed).unflatten(-1, (3, 3, 16)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        hidden = self.up(x)
        hidden = F.gelu(hidden)
        hidden = F.dropout(hidden, 0.1)
        logits = self.head(hidden)
        return F.cross_entropy(logits.flatten(0, 1), self.tokens[:, 1:].flatten())


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 12, 3, padding=1), nn.Conv2d(12, 20, 3, stride=2)
        self.norm, self.gate, self.head = nn.BatchNorm2d(12), nn.Linear(20, 20), nn.Linear(20, 7)
        self.register_buffer("images", torch.randn(6, 3, 17, 17))
        self.register_buffer("labels", torch.randint(7, (6,)))

    def forward(self):
        x = self.first(self.images)
        x = self.norm(x)
        x = F.relu(x)
        x = self.second(x)
        x = F.silu(x)
        gate = self.gate(x.mean((2, 3)))
        gate = gate.sigmoid()
        pooled = (x * gate[..., None, None]).amax((2, 3))
        logits = self.head(pooled)
        return F.cross_entropy(logits, self.labels)


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.query, self.key = nn.Parameter(torch.ones(40)), nn.Linear(40, 32), nn.Linear(40, 32)
        self.gate, self.down = nn.Linear(40, 176), nn.Linear(88, 40)
        self.register_buffer("x", torch.randn(3, 20, 40))
        self.register_buffer("angles", torch.arange(20)[:, None] * torch.logspace(0, -3, 16))

    def rotated(self, x):
        left, right = x.chunk(2, -1)
        cos, sin = self.angles.cos(), self.angles.sin()
        return torch.cat([left * cos - right * sin, left * sin + right * cos], -1)

    def forward(self):
        scale = (self.x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        normed = self.x * scale * self.gain
        query, key = self.rotated(self.query(normed)), self.rotated(self.key(normed))
        scores = query @ key.mT
        scores = 10 * torch.tanh(scores / 40)
        x = self.x + scores.softmax(-1) @ normed
        gate, value = self.gate(x).chunk(2, -1)
        hidden = F.silu(gate) * value
        x = self.down(hidden)
        return F.smooth_l1_loss(x, self.x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates, self.candidate, self.head = nn.Linear(42, 56), nn.Linear(42, 28), nn.Linear(28, 5)
        self.register_buffer("inputs", torch.randn(3, 9, 14))
        self.register_buffer("targets", torch.rand(9, 5))

    def forward(self):
        state = self.inputs.new_full((9, 28), 0.1)
        for x in self.inputs:
            gates = self.gates(torch.cat([x, state], 1))
            reset, update = gates.sigmoid().chunk(2, 1)
            candidate = self.candidate(torch.cat([x, reset * state], 1))
            candidate = candidate.tanh()
            state = state + update * (candidate - state)
        logits = self.head(state)
        return F.binary_cross_entropy_with_logits(logits, self.targets)


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.message, self.head = nn.Linear(10, 24), nn.Linear(48, 36), nn.Linear(36, 18)
        self.register_buffer("nodes", torch.randn(30, 10))
        self.register_buffer("edges", torch.randint(30, (2, 70)))

    def forward(self):
        x = self.encode(self.nodes)
        x = F.elu(x)
        messages = self.message(torch.cat([x[self.edges[0]], x[self.edges[1]]], 1))
        messages = messages.tanh()
        gathered = messages.new_zeros(30, 36).index_add(0, self.edges[1], messages)
        embedded = self.head(gathered)
        embedded = F.normalize(embedded.float(), dim=1)
        similarity = embedded @ embedded.t()
        return (similarity * 5).logsumexp(1).mean()


MODELS = {model.__name__: model for model in (Transformer, ConvNet, Llama, Recurrent, GraphNetwork)}
# Each makes a node's result wrong, as a bad index, constant or mask in a generated kernel would.
FAULTS = {
    "scaled": lambda graph, node, shape: graph.call_function(aten.mul.Tensor, (node, 1.5)),
    "negated": lambda graph, node, shape: graph.call_function(aten.neg.default, (node,)),
    "reversed": lambda graph, node, shape: graph.call_function(torch.ops.prims.rev.default, (node, [longest(shape)])),
    "clipped": lambda graph, node, shape: graph.call_function(aten.clamp_min.default, (node, 0.0)),
}


def longest(shape):
    return shape.index(max(shape))


def key_of(node):
    value = node.meta.get("val")
    is_target = getattr(node.target, "__name__", "").partition(".")[0] in TARGETS.split()
    if is_target and torch.is_tensor(value) and value.is_floating_point() and value.numel() >= 16:
        return [str(node.target), list(value.shape)]
    return None


class Planting(CustomGraphPass):
    """Like a real fault of the compiler, it goes by what a node is, and not by where it stands."""

    def __call__(self, graph):
        for node in list(graph.nodes):
            if PLANT is None and key_of(node):
                lines = re.findall(r'program\.py", line (\d+)', node.meta.get("stack_trace") or "")
                print("site", json.dumps([key_of(node), int(lines[-1]) if lines else None]))
            elif PLANT and key_of(node) == PLANT["node"]:
                with graph.inserting_after(node):
                    wrong = FAULTS[PLANT["fault"]](graph, node, PLANT["node"][1])
                wrong.meta.update(node.meta)
                node.replace_all_uses_with(wrong, lambda user, wrong=wrong: user is not wrong)

    def uuid(self):
        return json.dumps(PLANT) if PLANT else None


torch._inductor.config.post_grad_custom_post_pass = Planting()

if __name__ == "__main__":
    torch.manual_seed(0)
    device, model = os.environ["DEV"], MODELS[os.environ["MODEL"]]()
    with torch.autocast(device, torch.bfloat16, enabled=os.environ["DTYPE"] == "bfloat16"):
        loss = torch.compile(model.to(device))()
    loss.backward()
    torch.save([loss, *(one.grad for one in model.parameters())], "results.pt")
