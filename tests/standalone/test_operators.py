"""The operators of .jitney files, against torch. See engine/formulas.py for the notation."""

import jitney
import jitney_engine
import pytest
import torch
from corpus.reference import assert_same
from engine import test_operators as hosted
from engine.formulas import SIZES, Formula
from standalone.calls import as_tensors

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:Using padding='same'"
)

# What jitney.load leaves to torch.
OWN = [
    "torch.add(x, y, alpha=2), torch.sub(ids, count, alpha=3), torch.minimum(x, row), x.min(y)",
    "ids // 2, (ids - 3) // -2, x // 0.3, (ids - 2) % 3, x % -0.7, (ids - 9) % count",
    "torch.div(ids - 3, 2, rounding_mode='trunc'), torch.div(x, y, rounding_mode='floor')",
    "x.abs() ** 1.7, 2 ** x, x.abs() ** y, x.double() ** 2, x.double().exp(), ids.sqrt()",
    "x.sin(), ids.cos(), x.abs().log(), x.abs().log1p(), x.abs().log10(), F.softplus(x * 15)",
    "(x * 3).floor(), (x * 3).ceil(), (ids / 2).round(), ids.floor(), (x * 9).long()",
    "x.sum(), y.mean(), x.max(), ids.min(), mask.any(), mask.all(), (x > 0).all(1), ids.any(-1)",
    "x.cumsum(1), ids.cumsum(-1), mask.cumsum(0), x.tril(), y.triu(1), band.tril(-1)",
    "torch.outer(row, column[:, 0]), x.index_select(1, ids[0, :, 0]), w(5, 3)[ids - 5]",
    "x[:, ids[0]], image[:, ids[0, 0], ids[0, 1]], torch.meshgrid(row, matrix[0], indexing='xy')",
    "F.pad(x, [2, 3], 'reflect'), F.pad(image, [1, 0, 2, 1], 'replicate'), F.pad(x, [1, 2])",
    "torch.cat([torch.zeros(0), x, y], 1), torch.stack(x.unbind(-1)), torch.eye(x.size(-1))",
    "torch.zeros(x.size(0), 2), torch.ones([3], dtype=torch.int64), torch.full([2], 0.5) + number",
    "torch.zeros_like(ids), torch.full_like(x, 3), x.new_ones([2, 2]), ids.new_full([1], 7)",
    "torch.arange(x.size(-1)), torch.arange(2, 9, 3), torch.arange(0.5, 2.0, 0.25) * number",
    "torch.tensor([x.size(0), 3]), torch.tensor([[1.5], [x.size(-1) / 2]]), torch.tensor(True)",
    "x * int(count), x + float(number), x if bool(number > 0) else -x",
    "row * int(ids[0, 0, 0].item())",
    "x * (x.size(-1) // -2 + x.size(-1) % -3 + max(x.size(0), 2) - min(x.shape) + abs(-len(x)))",
    "x * (x.size(-1) ** 0.5 + int(x.size(-1) / 2) - float(x.size(0) in [1, 7]))",
    "x.view(x.shape[:1] + [-1]), torch.stack([x, y, x * y][1:]), {'a': x, 'b': y}['b'] * 2",
    "x.clone().copy_(row), (x + 1).fill_(2), (ids + 1).zero_(), (x * 2)[:, 1:3].mul_(3)",
    "x.log2(), x.expm1(), x.tanh().tan(), x.tanh().asin(), x.tanh().acos(), x.atan(), x.sinh()",
    "x.cosh(), F.selu(x), F.logsigmoid(x * 30), torch.atan2(x, ids), x.sign(), (x * 3).trunc()",
    "x.var(), x.var(1), y.std([0, 2], False, True), torch.var(x, 1, correction=2), x.std(False)",
    "x.norm(), x.norm(2), x.logsumexp(1), x.relu().log().logsumexp([0, 2], True)",
    "x.log().isnan(), (x / ids).isinf(), x.log().isfinite(), F.cosine_similarity(x, y[:1])",
    "torch.addcmul(x, y, row, value=2), torch.addcdiv(x, y, row), F.one_hot(ids, 7), matrix.T",
    "x.repeat_interleave(2, 1), ids.repeat_interleave(3), F.pixel_unshuffle(q[:, :, :2], 2)",
    "x @ row, column[:, 0] @ x, row @ row, w(6) @ w(6, 2), x.swapaxes(0, 2)",
    "torch.einsum('bhid,bhjd->bhij', q, k), torch.einsum('...i,ij->j...', x, matrix)",
    "torch.einsum('bcn,n,cz->zb', x, row, w(6, 2)), torch.einsum('bcn, bdm -> mc', x, y)",
    "x.topk(2, 1), ids.topk(3, 1, False), ids.repeat(1, 40, 1).topk(3, 1), ids.topk(6, 1)",
    "x.log().sort(1)[0], x.sort(-1, True), huge.argsort(1), torch.sort(ids, stable=True, dim=1)",
    "(x * 1).index_put_([x[:, :, 0] > 0], number), ids.clone().index_put_([ids > 2], count)",
]
# A result that is a list of a free length cannot have fixed outputs.
HOSTED = [
    case
    for name, cases in vars(hosted).items()
    if name.isupper() and isinstance(cases, list)
    for entry in cases
    for case in ([(entry, False)] if isinstance(entry, str) else entry)
    if "row.unbind" not in case[0]
]


@pytest.mark.parametrize(
    ("expression", "is_traced"),
    [(expression, False) for expression in OWN]
    + [pytest.param(*case, marks=pytest.mark.full) for case in HOSTED],
)
def test_an_operator_gives_torchs_answer(expression, is_traced, tmp_path):
    formula = Formula(expression, tmp_path, is_traced)
    small, large = formula.inputs(SIZES[0]), formula.inputs(SIZES[1])
    names = [*formula.names, "side"]
    dynamic = {
        name: [axis for axis in range(x.dim()) if x.size(axis) != y.size(axis)]
        for name, x, y in zip(names, small, large, strict=True)
    }
    jitney.compile(formula.path, tmp_path / "m.jitney", small, dynamic=dynamic)
    model = jitney_engine.load(tmp_path / "m.jitney")
    for inputs in (small, large):
        assert_same(as_tensors(model(*map(torch.Tensor.numpy, inputs))), formula.original(*inputs))


class Dispersion(torch.nn.Module):
    def forward(self, x):
        return x.std(1), x.var(1), x.std(), x.norm(2, 1)


def test_deviations_whose_squares_leave_the_range_of_floats(tmp_path):
    x = torch.randn(9, 16, generator=torch.Generator().manual_seed(0))
    jitney.compile(Dispersion(), tmp_path / "m.jitney", x)
    x *= torch.tensor([1e-30, 1e-20, 1e-10, 1, 1e13, 1e14, 1e19, 1e30, 5e37])[:, None]
    x[3, 0] = 2e19
    actual = as_tensors(jitney_engine.load(tmp_path / "m.jitney")(x.numpy()))
    torch.testing.assert_close(tuple(actual), Dispersion()(x), rtol=1e-5, atol=1e-44)
