"""Each operator that may be compiled agrees with torch, and so does any policy made of them."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tests.matrix import cases, sampled
from vecenv._compile.operators import OPERATORS, name_of
from vecenv.torch import TorchPolicy, compile_policy

EXAMPLE = np.random.default_rng(0).uniform(-0.05, 0.05, (8, 4)).astype(np.float32)

# Expressions in `x`, which is (rows, 4). `i` is its integers, `b` its signs, `y` its columns in
# reverse, `s` a sequence or picture of it, and `n` a number made from it. `m` is the module.
AGREEING = {
    "arithmetic": """
        x.abs(); i.abs(); x + y; i - 3; 2 - x; x * y; -x; x / y; i / 2; 2 / x; x**2; x**3; i**2
        2**x.clip(-9, 9); x.abs() ** 0.5; x.addcmul(x, y); x.lerp(y, 0.25); x.square()
        x.reciprocal(); x.abs().sqrt(); x.abs().rsqrt(); x.sign(); i.sign(); x.ceil(); x.floor()
        (x / 2).round(); i % 3; i % -3; x % 2; x.div(2, rounding_mode='floor')
        i.div(2, rounding_mode='floor'); i.div(2, rounding_mode='trunc'); x.clamp(-1, 2)
        i.clamp(-1, 2); x.clamp_min(0); x.clamp_max(0); x.maximum(y); x.minimum(y)
        (x / y).nan_to_num(0, 1, -1); x.clone().mul_(2).sub_(1); i // 2; i // -3; x // 2
        i.floor_divide(2); x[:, : x.shape[1] // 2]
    """,
    "functions": """
        x.exp(); x.abs().log(); x.abs().log2(); x.abs().log10(); x.abs().log1p(); x.erf(); x.sin()
        x.cos(); x.clamp(-1, 1).tan(); x.atan(); x.clamp(-1, 1).asin(); x.clamp(-1, 1).acos()
        x.tanh(); x.sigmoid(); x.relu(); x.softmax(1); x.log_softmax(1); F.logsigmoid(x); F.celu(x)
        F.elu(x); F.gelu(x); F.gelu(x, approximate='tanh'); F.glu(x); F.hardsigmoid(x)
        F.hardswish(x); F.hardtanh(x); F.leaky_relu(x); F.mish(x); F.prelu(x, m.w[0]); F.relu6(x)
        F.selu(x); F.silu(x); F.softplus(x); F.softplus(x, 2)
    """,
    "logic": """
        b & (y > 0); b | (y >= 1); b ^ (y < 0); ~b; x == y; i != 0; x <= y; (1 / x).isfinite()
        (1 / x).isinf(); (x / y).isnan(); b.logical_and(y > 0); b.logical_or(y > 0); b.logical_not()
        x.masked_fill(b, -torch.inf); torch.where(b, x, 2.0); x.bool(); x.clamp(0, 255).byte()
        x.double(); i.float(); x.int(); i.to(x.dtype); i.type(torch.float32); i.type_as(x)
    """,
    "reductions": """
        b.all(1); b.any(1); x.amax(1); x.amin(1); x.argmax(1); x.argmin(1); i.argmax(1); x.max(1)[1]
        x.min(1)[0]; x - x.max(); x.cumsum(1); x.mean(1); x.sum(1); b.sum(1); x.prod(1); x.std(1)
        x.var(1); x.logsumexp(1); x.norm(dim=1); x.norm(1, 1); torch.linalg.norm(x, dim=1)
        torch.linalg.vector_norm(x, dim=1); F.normalize(x); x @ m.w; x.mm(m.w.t()); x @ m.w.T
        s.bmm(s); torch.einsum('bi,ij->bj', x, m.w); m.w[0].addmm(x, m.w); F.linear(x, m.w)
    """,
    "shapes": """
        torch.broadcast_tensors(x, x[:, :1])[1]; x[:, :1].broadcast_to(x.shape)
        torch.cat([x, y], 1)
        torch.concat([x, y], 1); torch.concatenate([x, y], 1); x.chunk(2, 1)[1]; x.cpu().detach()
        s.transpose(1, 2).contiguous(); x[:, :1].expand(-1, 3); x[:, :1].expand_as(x); s.flatten(1)
        x.gather(1, i % 4); m.w[i % 4]; x[:, 1::2]; x.index_select(1, torch.tensor([2, 0]))
        s.movedim(-1, 1); x.narrow(1, 1, 2); s.permute(0, 2, 1); x.repeat(1, 2); x.roll(1, 1)
        x.repeat_interleave(2, 1); x.reshape(-1, 2, 2).reshape_as(x); x.select(1, 2); s.tril()
        x.scatter(1, i[:, :1] % 4, y[:, :1]); x.unsqueeze(1).squeeze(1); s.triu(1)
        torch.stack(x.unbind(1), 1); x.unflatten(1, (2, 2)); x.view(-1, 2, 2).view_as(x)
        assigned(x, (slice(None), 1), y[:, 0]); assigned(x, b, 1.0)
    """,
    "constants": """
        x + torch.arange(4); x + torch.as_tensor([1, 2, 3, 4]); x @ torch.eye(4)
        torch.empty(x.shape).fill_(2); torch.empty_like(x).zero_(); torch.full(x.shape, 2.0)
        torch.full_like(x, 3); x * torch.linspace(0, 1, 4); x.new_full(x.shape, 2)
        torch.ones_like(x); x.new_ones(x.shape)
        x.new_zeros(x.shape); torch.ones(x.shape); torch.zeros(x.shape); torch.zeros_like(i)
    """,
    "layers": """
        F.adaptive_avg_pool2d(s[:, None], 1); F.avg_pool1d(s, 2); F.avg_pool2d(s[:, None], 3, 1, 1)
        F.max_pool1d(s, 2); F.max_pool2d(s[:, None], 3, 2, 1); F.conv1d(s, m.w[..., None])
        F.conv2d(s[:, None], m.w[None, None], padding=1); F.pad(s, (1, 1), 'reflect')
        F.conv3d(s[:, None, None], m.w[None, None, None]); F.pad(x, (1, 2)); F.one_hot(i % 3, 3)
        F.conv_transpose2d(s[:, None], m.w[None, None]); F.embedding(i % 4, m.w)
        F.dropout(x, training=False); F.dropout2d(s[:, None], training=False)
        F.interpolate(s[:, None], scale_factor=2); F.interpolate(s[:, None], 3, mode='bilinear')
        F.binary_cross_entropy_with_logits(x, b.float(), reduction='none')
        m.batch_norm(x); F.layer_norm(x, (4,)); F.group_norm(s + m.w, 2); F.instance_norm(s + m.w)
    """,
    "others": """
        x + x.new(4).zero_(); x.topk(2)[0]; x.sort(1)[0]; (x + m.w[0]).argsort(1); x.tile(1, 2)
        x * x.new_tensor([1, 2, 3, 4]); i.true_divide(2); F.softsign(x); torch.hstack([x, y])
        s.swapaxes(1, 2); F.hardshrink(x); F.pixel_shuffle(s[..., None], 2); F.softmin(x, 1)
        F.adaptive_max_pool2d(s[:, None], 1); F.adaptive_avg_pool1d(s, 1); F.cosine_similarity(x, y)
        torch.bucketize(x, torch.tensor([0.0, 1.0])); s.short(); s.char(); b.bitwise_not()
        b.logical_xor(y > 0); x[:, 0].outer(m.w[0]); x.mv(m.w[0]); F.unfold(s[:, None], 2)
        x.scatter_add(1, i % 4, y); torch.var_mean(x, 1)[0]; x.new_empty(x.shape).fill_(1)
        torch.atleast_2d(x); x.clamp(0.1, 0.9).logit(); torch.special.expit(x); x.multiply(2)
        x.split(3, 1)[0]; x.negative(); x.greater(0)
    """,
    "single numbers": """
        x + n; x - n; x * n; x.multiply(n); x / n; x.true_divide(n); x.abs().clamp(0, 9) ** n
        x // n; x % n; x.lerp(y, n / 4); x.max(n); x.maximum(n); x.min(n); x.minimum(n)
        x.clip(max=n); x.clamp_min(n); x.clamp_max(n); x == n; x != n; x >= n; x > n; x <= n; x < n
        b & (n > 1); b | (n > 1); b ^ (n > 1); torch.where(b, n, x); x.masked_fill(b, n)
        x.clone().fill_(n); torch.full(x.shape, n); assigned(x, b, n); i.to(n); i.type_as(n)
        torch.broadcast_tensors(x, n)[1]; x.clamp(-n, n)
    """,
    "sequences": """
        m.gru_cell(x, y.tanh()); m.lstm_cell(x, (y.tanh(), x.tanh()))[1]; m.rnn_cell(x, y.tanh())
        m.gru(s)[0]; m.lstm(s)[0]; m.rnn(s)[0]; m.attention(s, s, s)[0]
        F.scaled_dot_product_attention(s[:, None], s[:, None], s[:, None])
    """,
}
# Like those, with (rows, 4) results. Some disagree in ONNX Runtime, or cannot be traced.
STEPS = """
    x @ m.w; x.tanh(); x.relu(); x.round(); x.floor(); x.abs(); x * (y > 1); x.softmax(1); i % 3
    x.clamp(-2, 2); x.cumsum(1); x - x.amax(1, True); torch.where(b, x, y / 2); x.roll(1, 1)
    F.gelu(x); F.softplus(x); x.abs().log1p(); F.one_hot(x.argmax(1), 4); m.gru_cell(x, y.tanh())
    m.batch_norm(x); x.masked_fill(y > 2, 0); assigned(x, x < -2, 1.0); i * i.clamp(-2, 2); x + y
"""
DOUBTFUL = """
    7 // (i | 1); torch.atan2(x.round(), y.round()); x.fmod(2); x.argsort(1); x.topk(4)[1]
    x if torch.allclose(x, x.clamp(-1, 1)) else y; x if torch.equal(b, x > -1) else y; i >> 1; i & 3
    x * max(1, x.max()); x + torch.tensor(x.tolist()).round(); x.data.round(); x.expm1(); ~i
    x.round(decimals=1); x.median(1, True)[0] + x; clamped_through_a_view(x); x.to(torch.int8) * 50
    x + torch.tensor([x.max().round()]); x.log().argmax(1, True) + x; x + (0 in i); x.sinh()
"""


def expressions(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def clamped_through_a_view(x, limit=2):
    x = x.clone()
    x.view(-1, 2).clamp_(-limit, limit)
    return x


class Names(dict):
    """Made when they are asked for, so that a policy calls only what its expression does."""

    def __missing__(self, name):
        x = self["x"]
        makers = {"i": x.long, "b": lambda: x > 0, "y": lambda: x.flip(1)}
        makers["s"] = lambda: torch.stack([x, x.flip(1), -x, x / 2], 1).clamp(-9, 9)
        makers["n"] = lambda: 1 + (x.max() > 5).float()
        return makers[name]()


class Expressions(nn.Module):
    def __init__(self, texts, chained=False):
        super().__init__()
        torch.manual_seed(0)
        self.texts, self.chained, self.w = texts, chained, nn.Parameter(torch.randn(4, 4) / 2)
        self.gru_cell, self.lstm_cell = nn.GRUCell(4, 4), nn.LSTMCell(4, 4)
        self.rnn_cell, self.batch_norm = nn.RNNCell(4, 4), nn.BatchNorm1d(4)
        self.gru, self.lstm = nn.GRU(4, 3, batch_first=True), nn.LSTM(4, 3, batch_first=True)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.rnn = nn.RNN(4, 3, batch_first=True)
        self.eval()

    def forward(self, x):
        results = []
        for text in self.texts:
            results.append(eval(text, globals(), Names(x=x, m=self, F=functional)))
            x = results[-1].float() if self.chained else x
        return tuple(results)


def far_observations():
    rng = np.random.default_rng(1)
    normal = rng.normal(size=(40, 4))
    special = rng.choice([0, 0.5, -0.5, 1, -1, 1.5, 2.5, -3, 20, -100], (200, 4))
    batches = [normal, 30 * normal, 1000 * normal, (2 * normal).round(), special, 0 * normal[:1]]
    return [batch.astype(np.float32) for batch in batches]


def assert_agrees(policy, module, outliers=0.0):
    for batch in far_observations():
        results = zip(module.texts, policy(batch), TorchPolicy(module)(batch), strict=True)
        for text, ours, theirs in results:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), text
            wrong = ~np.isclose(ours, theirs, 1e-3, 1e-3, equal_nan=True)
            assert wrong.mean() <= outliers, (text, ours[wrong][:3], theirs[wrong][:3])


def test_every_operator_that_may_be_compiled_is_tried_here():
    class Note(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            called.add(name_of(func))
            return func(*args, **kwargs or {})

    module, called = Expressions(expressions(";".join(map(str.strip, AGREEING.values())))), set()
    with torch.no_grad(), Note():
        module(torch.from_numpy(EXAMPLE))
    assert OPERATORS - called == set()


@sampled("group", [*AGREEING], ["arithmetic", "functions", "logic", "reductions"])
def test_operators_agree_far_from_the_example(group):
    module = Expressions(expressions(AGREEING[group]))
    assert_agrees(compile_policy(module, EXAMPLE, required=True), module)


@sampled("text", expressions(DOUBTFUL), ["x.fmod(2)", "clamped_through_a_view(x)", "i & 3"])
def test_a_doubtful_operator_agrees_or_is_not_compiled(text):
    module = Expressions([text])
    try:
        policy = compile_policy(module, EXAMPLE, required=True)
    except ValueError:
        return
    assert_agrees(policy, module)


@cases("seed", range(6), range(6, 100))
def test_a_random_policy_agrees_or_is_not_compiled(seed):
    rng = random.Random(seed)
    texts = rng.choices(expressions(STEPS), k=5)
    if is_doubtful := seed % 2:
        texts[rng.randrange(5)] = rng.choice(expressions(DOUBTFUL))
    module = Expressions(texts, chained=True)
    try:
        policy = compile_policy(module, EXAMPLE, required=True)
    except ValueError as error:
        if not is_doubtful:
            pytest.fail(f"{texts}: {error}")
        return
    module.w.data.normal_()
    policy.set_weights(module.state_dict())
    assert_agrees(policy, module, outliers=0.02)  # Rounding may tip a value over a step.
