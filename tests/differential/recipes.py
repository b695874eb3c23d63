"""The steps that random models are made of. A new rewrite or kernel gets a recipe here."""


class Writer:
    """A recipe returns lines of code: $a is the input, $b another value and $v the result."""

    def __init__(self, rng, traced):
        self.rng, self.traced, self.parts, self.count = rng, traced, [], 0

    def pick(self, *choices):
        return self.rng.choice(choices)

    def part(self, expression):
        self.count += 1
        name = f"self.m{self.count}"
        self.parts.append(f"{name} = made({self.rng.randrange(10**6)}, lambda: {expression})")
        return name

    def width(self):
        return self.pick(1, 3, 4, 5, 8, 12, 16, 16, 17, 24, 32, 33, 48, 65)

    def activated(self, value):
        inplace = self.pick("", ", inplace=True")
        return self.pick(
            value,
            value,
            f"F.relu({value}{inplace})",
            f"F.relu6({value}{inplace})",
            f"F.silu({value}{inplace})",
            f"F.hardswish({value}{inplace})",
            f"F.gelu({value})",
            f"F.gelu({value}, approximate='tanh')",
            f"F.hardtanh({value}, -0.5, 2.0{inplace})",
            f"F.leaky_relu({value}, {self.pick(0.01, -0.5, 2.0, 0.0)}{inplace})",
        )

    def tail(self, layer, same_shape):
        """An epilogue that the passes can fuse: a residual add and an activation."""
        other = self.pick("$a", "$a", "$b", "$a[:1]", "$a.mean(-1, keepdim=True)", "$a.double()")
        other = other if same_shape else self.pick("$a.mean()", "$b")
        sums = self.pick(
            [],
            [],
            [f"$v = $v + {other}"],
            [f"$v = {other} + $v"],
            [f"$v += {other}"],
            [f"$v = torch.add($v, {other}, alpha=2)"],
            ["$w = $a * 1", "$w += $v", "$v = $w"],
            ["$a.mul_(0.5)", f"$v = $v + {other}"],
        )
        cast = ["$v = $v.to($a.dtype)"] if "double" in other and sums else []
        return [f"$v = {layer}", *sums, f"$v = {self.activated('$v')}", *cast]

    # Layers with kernels of jitney's own.

    def conv(self, a):
        rank, channels = a.dim() - 2, a.size(1)

        def size(*choices):
            return tuple(self.pick(*choices) for _ in range(rank))

        groups = self.pick(1, 1, channels, self.pick(*divisors(channels)))
        outputs = self.width() if groups == 1 else groups * self.pick(1, 1, 2, 4, 5, 17)
        kernel = self.pick((1,) * rank, (3,) * rank, size(1, 2, 3, 4, 5, 7))
        padding = self.pick(size(0, 1, 2, 3), size(0, 1, 6), "same", "valid")
        stride = 1 if padding == "same" else self.pick(1, 2, size(1, 2, 3))
        mode = self.pick("zeros", "zeros", "zeros", "reflect", "replicate", "circular")
        layout = self.pick("", "", ".to(memory_format=torch.channels_last)") if rank == 2 else ""
        layer = self.part(
            f"nn.Conv{rank}d({channels}, {outputs}, {kernel}, {stride}, {padding!r}, "
            f"{self.pick(1, 1, 2, size(1, 2, 3))}, {groups}, {self.pick(True, False)}, "
            f"{mode!r}){layout}"
        )
        call = f"{layer}($a)"
        if self.pick(True, False):
            call = f"{self.part(f'nn.BatchNorm{rank}d({outputs})')}({call})"
        return self.tail(call, False)

    def block(self, a):
        rank, channels = a.dim() - 2, a.size(1)
        groups, kernel = self.pick(1, 1, 1, *divisors(channels)[-2:]), self.pick(1, 3, 3, 3, 5)
        call = self.part(
            f"nn.Conv{rank}d({channels}, {channels}, {kernel}, padding={kernel // 2}, "
            f"groups={groups}, bias={self.pick(True, False)})"
        )
        norm = self.part(f"nn.BatchNorm{rank}d({channels})") if self.pick(True, False) else ""
        return self.tail(f"{norm}({call}($a))", True)

    def linear(self, a):
        depth = a.size(-1)
        outputs = self.pick(depth, depth, self.width())

        def weight():
            return self.part(f"torch.randn({depth}, {outputs}) / {depth**0.5:.2f}")

        def bias():
            return self.part(f"torch.randn({self.pick(outputs, f'1, {outputs}', 1)})")

        call = self.pick(
            lambda: f"{self.part(f'nn.Linear({depth}, {outputs}, {self.pick(True, False)})')}($a)",
            lambda: f"$a @ {weight()}",
            lambda: f"F.linear($a, {weight()}.t(), {bias()})",
            lambda: (
                f"torch.addmm({bias()}, $a, {weight()})" if a.dim() == 2 else f"$a @ {weight()}"
            ),
        )()
        return self.tail(call, outputs == depth)

    def max_pool(self, a):
        rank = a.dim() - 2
        kernel = tuple(self.pick(1, 2, 3, 3, 5) for _ in range(rank))
        padding = tuple(self.rng.randint(0, k // 2) for k in kernel)
        return [
            f"$v = F.max_pool{rank}d($a, {list(kernel)}, {self.pick(1, 2, 3, 4)}, {list(padding)}, "
            f"{self.pick(1, 1, 2)}, {self.pick(True, False)})"
        ]

    def attention(self, a):
        width = a.size(-1)
        heads = self.pick(*divisors(width)[:3])
        shared = self.pick(heads, heads, 1)
        depth = width // heads

        def project(n):
            return (
                f"{self.part(f'nn.Linear({width}, {n * depth})')}($a)"
                f".view($a.size(0), $a.size(1), {n}, {depth}).transpose(1, 2)"
            )

        keep = self.pick(":", ":", "::2", "1:")
        flags = self.pick(
            # Some rows have no key.
            "(torch.arange($q.size(2))[:, None] - 2 >= torch.arange($k.size(2)))",
            "(torch.arange($k.size(2)) < 3 * torch.arange($q.size(0))[:, None])[:, None, None]",
            "(torch.arange($k.size(2)) % 3 != 1)[None]",
        )
        fill = self.pick("float('-inf')", "-1e4", "-1e9", "-3.4028234e38")
        added = f"torch.zeros_like({flags}, dtype=$q.dtype).masked_fill(~{flags}, {fill})"
        option = self.pick("", ", is_causal=True", f", {flags}", f", {added}", ", scale=-2.5")
        return [
            f"$q = {project(heads)}",
            f"$k = {project(shared)}[:, :, {keep}]",
            f"$u = {project(shared)}[:, :, {keep}]",
            f"$w = F.scaled_dot_product_attention($q, $k, $u{option}, "
            f"enable_gqa={shared != heads})",
            f"$v = $w.transpose(1, 2).reshape($a.size(0), $a.size(1), {width})",
        ]

    def lltm(self, a):
        width = a.size(1)
        return [
            f"$w = {self.part(f'nn.Linear({2 * width}, {3 * width})')}(torch.cat([$a, $a * 2], 1))",
            "$q, $k, $u = $w.chunk(3, 1)",
            f"$c = {self.pick('$a', '$a[:1]', '$b')} + F.elu($u) * torch.sigmoid($q)",
            "$v = torch.tanh($c) * torch.sigmoid($k) + $c",
        ]

    def shared(self, a):
        depth = a.size(-1)
        weight = self.part(f"torch.randn({depth}, {depth}) / {depth**0.5:.2f}")
        returned = self.pick(f"{weight}", f"{weight}[1:]", f"{weight}.t() * 2", "$w")
        return [
            f"$w = F.linear(F.linear($a, {weight}).relu() @ {weight}, {weight})",
            f"$v = {returned}",
        ]

    def mask_growth(self, a):
        """A convolution that counts, whose zeros are exact in torch."""
        ones = self.part(f"torch.ones({a.size(1)}, {a.size(1)}, 3, 3)")
        return [f"$v = $a * (F.conv2d((y > 0).to($a.dtype), {ones}, padding=1) > 0)"]

    # Layers that torch still runs, possibly on other strides than in the original.

    def image(self, a):
        c = a.size(1)
        layer = self.pick(
            f"nn.GroupNorm({self.pick(*divisors(c))}, {c})",
            f"nn.InstanceNorm2d({c})",
            "nn.LocalResponseNorm(3)",
            "nn.PixelShuffle(2)",
            "nn.PixelUnshuffle(2)",
            f"nn.PReLU({c})",
            "nn.Softmax(1)",
            f"nn.BatchNorm2d({c})",
            "nn.Dropout2d()",
            f"nn.AvgPool2d(3, 2, 1, {self.pick(True, False)}, {self.pick(True, False)})",
            f"nn.AdaptiveAvgPool2d({self.pick(1, 3, (2, 5))})",
            f"nn.AdaptiveMaxPool2d({self.pick(1, 3)})",
            f"nn.ConvTranspose2d({c}, {self.width()}, 3, 2, 1, {self.pick(0, 1)})",
            f"nn.Upsample(scale_factor={self.pick(2.0, 1.5, 0.7)}, "
            f"mode={self.pick('nearest', 'bilinear', 'bicubic', 'area', 'nearest-exact')!r})",
            f"nn.Upsample((7, 10), mode='bilinear', align_corners={self.pick(True, False)})",
            "nn.ReflectionPad2d((1, 2, 0, 1))",
            "nn.ZeroPad2d((2, -1, 0, 1))",
            "nn.Unfold(2, stride=2)",
            "nn.ChannelShuffle(2)",
            "nn.LPPool2d(2.0, 2)",
        )
        return [f"$v = {self.part(layer)}($a)"]

    def sequence(self, a):
        d = a.size(-1)
        heads = self.pick(*divisors(d)[:3])
        layer, call = self.pick(
            (f"nn.LayerNorm({d})", "($a)"),
            (
                f"nn.LSTM({d}, 8, batch_first=True, bidirectional={self.pick(True, False)})",
                "($a)[0]",
            ),
            (f"nn.GRU({d}, 8, 2, batch_first=True)", "($a)[0]"),
            (f"nn.MultiheadAttention({d}, {heads}, batch_first=True)", "($a, $a, $a)[0]"),
            (f"nn.MultiheadAttention({d}, {heads})", "($a, $a, $a, need_weights=False)[0]"),
            (f"nn.TransformerEncoderLayer({d}, {heads}, 16, batch_first=True)", "($a)"),
        )
        return [f"$v = {self.part(layer)}{call}"]

    def function(self, a):
        d = self.rng.randrange(-a.dim(), a.dim())
        return [
            "$v = "
            + self.pick(
                "$a * $b",
                "$a - $b",
                "torch.maximum($a, $b)",
                "$a.sigmoid()",
                "$a.tanh()",
                "F.elu($a)",
                "F.softplus($a)",
                "F.mish($a)",
                "F.logsigmoid($a)",
                "F.hardsigmoid($a)",
                "$a.abs().log1p()",
                "$a.clamp(-1, 1).expm1()",
                "torch.atan2($a, $a.abs() + 1)",
                "$a.nan_to_num(0.0, 1.0, -1.0)",
                f"$a.softmax({d})",
                f"$a.log_softmax({d})",
                f"$a.logsumexp({d}, True)",
                f"$a.cumsum({d})",
                f"$a.amax({d}, True)",
                f"$a.min({d}, True)[0]",
                f"$a.mean({d}, True)",
                f"$a.std({d}, False, True)",
                f"F.normalize($a, dim={d})",
                f"$a.sort({d})[0]",
                f"$a.topk(2, {d})[0]",
                f"$a.flip({d})",
                f"$a.roll({self.pick(1, -2, 7)}, {d})",
                f"torch.cat([$a, $b], {d})",
                f"$a.chunk(2, {d})[-1]",
                f"$a.split(3, {d})[-1]",
                "$a.tril(1)",
                "torch.where(y > 0, $a, $b)",
                "$a * $a.size(-1) ** -0.5",
                "$a.masked_fill(y > 1, float('-inf')).softmax(-1).nan_to_num(0.0, 0.0, 0.0)",
                "$a / ($a.flatten(1).norm(2, 1).mean() + 1)",
                f"$a - $a.var({d}, False, True)",
                "$a.narrow(-1, ($a.size(-1) - 3) // 2, 3)",
                "F.pad($a, [0, -$a.size(-1) % 4])",
            )
        ]

    def view(self, a):
        return [
            "$v = "
            + self.pick(
                "$a.view($a.size(0), -1)",
                "$a.view($a.size(0), $a.size(1), -1)",
                "$a.flatten(1)",
                "$a.flatten(2).transpose(1, 2)",
                "$a.transpose(1, -1)",
                "$a.transpose(-1, -2).contiguous()",
                "$a.permute(0, 2, 3, 1)",
                "$a.permute(0, 2, 3, 1).contiguous().view(-1, $a.size(1))",
                "$a.view($a.size(0), 2, -1, $a.size(2), $a.size(3)).transpose(1, 2).flatten(1, 2)",
                "$a[..., 1:]",
                "$a[..., ::2]",
                "$a[:, 1:]",
                "$a[..., -20:-1]",
                "$a.unsqueeze(2)",
                "$a[:, :, 0]",
                "$a[:1].expand_as($a)",
                "$a.view_as($a)",
                "$a.detach()",
                "$a.squeeze(-1)",
                "$a.mean(-1)",
                "$a.contiguous(memory_format=torch.channels_last)",
                "$a.float()",
                "F.dropout($a, 0.5, False)",
            )
        ]

    def write(self, a):
        alias = self.pick(
            "$a",
            "$a[:, 0]",
            "$a[..., ::2]",
            "$a.view(-1)[1::3]",
            "$a.reshape($a.size(0), -1)[:, :5]",
            "$a.flatten(1)[:, 2:]",
            "$a.contiguous()",
            "$a.transpose(1, -1)[:, 0]",
            "$a.detach()",
            "$a.transpose(1, -1).reshape(-1)[:7]",
            "$a.chunk(2, 1)[0]",
            "F.dropout($a, 0.5, False)",
            "$a.type_as($a)",
            "$a.unbind(1)[-1]",
            "$a.to($a.dtype)",
            "$a.data",
            "$a.diagonal(0, -1, -2)",
        )
        write = self.pick(
            "mul_(-2)", "add_(1)", "zero_()", "relu_()", "clamp_(max=0.25)", "sigmoid_()"
        )
        return [f"{alias}.{write}", "$v = $a"]

    def constant(self, a):
        """A value that freezing folds to a constant, although each call needs a new copy."""
        weight = self.part(f"torch.randn({a.size(-1)})")
        fresh = self.pick(f"{weight} * 2", f"{weight}.clone()", f"torch.ones({a.size(-1)})")
        alias = self.pick(
            "$w", "$w[1:]", "F.dropout($w, 0.1, False)", "$w.type_as($w)", "[$w, $w][1]"
        )
        return [f"$w = {fresh}", f"{alias}.add_($a.mean())", "$v = $a + $w"]

    def state(self, a):
        self.count += 1
        name = f"s{self.count}"
        self.parts.append(f"self.register_buffer({name!r}, torch.zeros(1))")
        return [f"self.{name}.mul_(0.5).add_(1)", f"$v = $a * self.{name}"]

    def rounding(self, a):
        dtype = self.pick("half", "bfloat16", "double", "int")
        return [f"$v = $a + y.to(torch.{dtype}).to($a.dtype).mean()"]

    def hook(self, a):
        return [f"$v = {self.part(f'hooked(nn.Linear({a.size(-1)}, {self.width()}))')}($a)"]

    def root_hook(self, a):
        self.parts.append("self._forward_pre_hooks or self.register_forward_pre_hook(negated)")
        return ["$v = $a + y.mean()"]

    # Code that can be scripted but not traced.

    def device(self, a):
        return ["$v = $a * 2 if $a.device == torch.device('cuda') else $a + 1"]

    def size_after_write(self, a):
        layer = self.part(f"nn.Linear({a.size(-1)}, {self.width()})")
        return [f"$w = {layer}($a)", "$v = $w.relu().unsqueeze_(0)[0] * $w.size(0)"]

    def strides(self, a):
        return [
            self.pick(
                "$v = $a + float($a.is_contiguous())",
                "$v = $a + $a.stride(1) % 7",
                "$v = $a + float($a.is_contiguous(memory_format=torch.channels_last))",
                "$v = $a.as_strided([2, 3], [1, 2])",
                "$v = $a + $a[:, 1:].storage_offset() % 5",
            )
        ]

    def reshaped_in_place(self, a):
        layer = self.part(f"nn.Linear({a.size(-1)}, {self.width()})")
        return [
            f"$w = {layer}($a)",
            "$v = $w.relu()",
            "$v.transpose_(0, 1)",
            "$v = $v * $w.size(0)",
        ]

    def control(self, a):
        layer = self.part(f"nn.Linear({a.size(-1)}, {a.size(-1)})")
        return self.pick(
            [f"$v = {layer}($a)", "if $a.size(0) > 2:", "    $v = $v + $a", "$v = $v.relu()"],
            [f"$v = {layer}($a)", "if bool(y.flatten()[0] > 0):", "    $v.relu_()"],
            [
                "$v = $a",
                "for _ in range($a.size(0) % 3 + 1):",
                f"    $v = F.silu({layer}($v) + $v)",
            ],
            [
                f"$w = {layer}($a)",
                "$v = $a",
                "for _ in range(3):",
                "    $v = $v + $w.relu_()",
                "    $w -= 0.25",
            ],
            [
                "$l: List[Tensor] = []",
                "for _ in range(2):",
                f"    $l.append({layer}($a))",
                "$l[0].mul_(2)",
                "$v = $l[0] + $l[1]",
            ],
            [f"$f = torch.jit.fork({layer}, $a)", f"$v = {layer}($a) + torch.jit.wait($f)"],
        )

    def gradient(self, a):
        layer = self.part(f"nn.Linear({a.size(-1)}, {a.size(-1)})")
        return [
            "torch.set_grad_enabled(True)",
            "$w = $a.detach().clone().requires_grad_(True)",
            f"$g = torch.autograd.grad([({layer}($w).tanh() * $w).sum()], [$w])[0]",
            "torch.set_grad_enabled(False)",
            "assert $g is not None",
            "$v = $g.detach()",
        ]

    def autocast(self, a):
        layer = self.part(f"nn.Linear({a.size(-1)}, {self.width()})")
        return [
            "with torch.autocast('cpu'):",
            f"    $w = {layer}(y.mean() + torch.ones_like($a))",
            "$v = $w.float()",
        ]

    def recipes(self, rank):
        """The recipes' names, and how often each is chosen."""
        weights = {
            "linear": 8,
            "function": 8,
            "view": 8,
            "write": 6,
            "shared": 1,
            "constant": 1,
            "rounding": 0.5,
        }
        weights |= {"hook": 0.3, "root_hook": 0.3}
        weights |= {
            2: {"linear": 20, "lltm": 4},
            3: {"conv": 6, "block": 4, "max_pool": 1, "attention": 14, "sequence": 5},
            4: {
                "conv": 18,
                "block": 18,
                "max_pool": 7,
                "image": 12,
                "linear": 2,
                "mask_growth": 0.5,
            },
        }.get(rank, {})
        if not self.traced:
            weights |= {"strides": 3, "control": 4, "state": 1, "gradient": 0.4, "autocast": 0.3}
            weights |= {"reshaped_in_place": 0.2, "size_after_write": 0.2, "device": 0.2}
        return weights


def divisors(number):
    return [n for n in range(1, number + 1) if number % n == 0]
