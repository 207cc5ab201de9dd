import math
import platform

import pytest
import torch
import torch.nn.functional as F
from conftest import EXTRAS, TEXT, TEXTBOOK, random_checkpoint, tiny, train
from torch.overrides import TorchFunctionMode

import chargpt
from chargpt import GPT, GPTConfig, Trainer, defect
from chargpt.model import (
    Attention,
    Context,
    Hashes,
    KVCache,
    NGrams,
    TokenShift,
    apply_rotary,
    attention_weights,
    rotations,
    sinusoids,
)
from chargpt.parity import randomised
from chargpt.tasks import least_parameters
from chargpt.train import get_loss
from chargpt.training.cpu_kernels import onednn_multiplies_faster
from chargpt.training.hardware import Hardware

FORMS = [
    {},
    *({"activation": name} for name in ("relu", "gelu", "gelu_tanh", "swiglu")),
    *({"position": name} for name in ("learned", "sinusoidal")),
    {"norm": "layer"},
    {"bias": True},
    {"tie_head": True},
    {"qk_norm": False},
    {"token_shift": False},
    {"attention_every": 2},
    {"ngram_rows": 50},
    {"ngram_rows": 50, "wide_ngrams": True},
    {"word_rows": 50},
    {"copying": True},
    {"attention_window": 7},
    EXTRAS | {"n_layer": 5},  # enough blocks to reach from the first position to the last
    {"ffn_dim": 7, "dropout": 0.3},
    TEXTBOOK | {"bias": True, "attention_bias": False, "init": "gpt2", "tie_head": True},
]
every_form = pytest.mark.parametrize("form", FORMS, ids=str)


class Operations(TorchFunctionMode):
    """Notes the names of the operations that reach torch."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **kwargs or {})


def config(**values):
    return GPTConfig(**{"vocab_size": 13, "n_layer": 2, "n_embd": 16, "block_size": 12} | values)


@every_form
def test_a_later_character_leaves_earlier_logits_unchanged(form):
    model, ids = randomised(GPT(config(**form))), torch.randint(13, (1, 12)).expand(12, 12)
    changed = (ids + torch.eye(12, dtype=torch.long)) % 13  # each row, at a position of its own
    before, after = model(ids), model(changed)
    for position in range(1, 12):
        assert torch.equal(before[position, :position], after[position, :position])
        assert defect(before[position, -1], after[position, -1]) > 1e-5


@every_form
def test_cached_logits_equal_uncached(form):
    model, ids, cache = randomised(GPT(config(**form))), torch.randint(13, (2, 12)), KVCache(12)
    with torch.no_grad():
        chunks = [model(chunk, cache) for chunk in ids.split([1, 1, 4, 1, 2, 3], dim=1)]
    assert defect(torch.cat(chunks, 1), model(ids)) < 1e-5
    assert defect(chunks[-1], model(ids[:, -3:])) > 1e-3


@pytest.mark.parametrize(
    ("form", "prompt", "cache"),
    [
        ({}, 1, True),
        ({}, 5, False),
        ({}, 11, True),
        (TEXTBOOK, 5, True),
        (TEXTBOOK, 11, False),
        ({"block_size": 1}, 1, True),
        ({"block_size": 1}, 5, False),
    ],
    ids=str,
)
def test_past_the_context_sampling_starts_again_from_its_newer_half(form, prompt, cache):
    model = random_checkpoint(**{"block_size": 8} | form)
    lm, size, seen = chargpt.load("random.safetensors"), model.config.block_size, []
    lm.model.head.register_forward_hook(lambda _, __, logits: seen.append(logits[:, -1]))
    text = lm.generate(TEXT[:prompt], 18, seed=1, cache=cache, echo=True)
    ids, start = torch.tensor([lm.tokenizer.encode(text)]), max(0, prompt - size)
    for end, logits in zip(range(prompt, prompt + 18), seen, strict=True):
        if end - start > size:
            start = end - max(1, size // 2)
        assert defect(logits, model(ids[:, start:end])[:, -1]) < 1e-5


@pytest.mark.parametrize(
    "form",
    [*FORMS, *(form | {"n_embd": 384} for form in FORMS if not form or "tie_head" in form)],
    ids=str,
)
def test_the_loss_starts_at_ln_vocab(form):
    alphabet = sorted(set(TEXT))
    ids = torch.tensor([alphabet.index(c) for c in TEXT[:130]]).view(10, 13)
    model = GPT(config(vocab_size=len(alphabet), **form))
    untrained, even = get_loss(model(ids[:, :-1]), ids[:, 1:]), math.log(len(alphabet))
    assert untrained.item() == pytest.approx(even, abs=0.05 if model.head is None else 1e-5)
    # Zeros all through would score that too. They would learn nothing from the input.
    trainer = Trainer(model, get_loss, lambda _: (ids[:, :-1], ids[:, 1:]), learning_rate=0.01)
    trainer.step()
    assert model.eval()(ids[:, :-1]).std((0, 1)).min() > 1e-4


def test_attention_matches_a_plain_reference():
    layer, x = randomised(Attention(config(**TEXTBOOK, bias=True))), torch.randn(1, 5, 16)
    query, key, value = layer.qkv(x)[0].split(16, dim=1)
    mixed = torch.zeros(5, 16)
    for head in (slice(0, 8), slice(8, 16)):
        for t in range(5):
            scores = torch.stack([query[t, head] @ key[s, head] / 8**0.5 for s in range(t + 1)])
            mixed[t, head] = scores.exp() / scores.exp().sum() @ value[: t + 1, head]
    assert defect(layer(x, Context(causal=True))[0], layer.out(mixed)) < 1e-5
    assert defect(layer(x, Context(causal=False))[0], layer.out(mixed)) > 1e-2

    q, k, v = layer.project(x, Context())
    weights = attention_weights(q, k, torch.ones(5, 5, dtype=torch.bool).triu(1))
    assert defect((weights @ v)[0].transpose(0, 1).flatten(1), mixed) < 1e-5


@pytest.mark.parametrize("causal", [True, False])
def test_masked_attention_in_bfloat16_matches_torchs_in_float32(causal):
    layer, x = randomised(Attention(config(**TEXTBOOK))), torch.randn(2, 9, 16)
    padding = (torch.arange(9) >= torch.tensor([[9], [4]]))[:, None, None]
    allowed = ~padding & (torch.ones(9, 9, dtype=torch.bool).tril() | (not causal))
    mixed = F.scaled_dot_product_attention(*layer.project(x, Context()), allowed)
    expected = layer.out(mixed.transpose(1, 2).flatten(2))
    with Hardware(dtype=torch.bfloat16).autocast():
        masked, unmasked = layer(x, Context(causal, padding)), layer(x, Context(causal))
    assert masked.dtype == torch.bfloat16
    assert defect(masked.float(), expected) < 0.02 < 0.2 < defect(unmasked.float(), expected)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("block_size", [512, 513])
@torch.no_grad()
def test_the_fused_kernel_takes_over_on_long_contexts_and_agrees(block_size, causal):
    plain, ids = random_checkpoint(block_size=block_size, causal=causal), torch.randint(13, (2, 12))
    loaded = chargpt.load("random.safetensors").model

    def logits(model):
        cache = KVCache(12)
        return [model(ids), *(model(chunk, cache) for chunk in ids.split([4, 1, 7], dim=1))]

    with Operations() as seen:
        assert max(map(defect, logits(loaded), logits(plain))) < 1e-5
    assert seen.names.count("scaled_dot_product_attention") == (2 * 4 if block_size > 512 else 0)


def test_a_long_context_trains_with_the_fused_kernel(monkeypatch):
    training, fused = [], F.scaled_dot_product_attention

    def spy(query, *rest, **options):
        training.append(query.requires_grad)
        return fused(query, *rest, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    train(block_size=513, n_layer=1, batch_size=1, max_iters=2, sample_tokens=0)
    assert sum(training) == 2


def test_sinusoids_are_the_papers():
    expected = [
        [(math.cos if i % 2 else math.sin)(place / 10000 ** (i // 2 * 2 / 6)) for i in range(6)]
        for place in range(3, 40)
    ]
    assert defect(sinusoids(3, 37, 6, torch.device("cpu")), torch.tensor(expected)) < 1e-5


def test_rotary_positions_multiply_by_a_complex_number():
    x = torch.randn(1, 2, 12, 8)
    angle = torch.arange(12.0)[:, None] * 1000 ** (-torch.arange(4) / 4)
    turned = torch.complex(x[..., :4], x[..., 4:]) * torch.exp(1j * angle)
    expected = torch.cat((turned.real, turned.imag), -1)
    assert defect(apply_rotary(x, *rotations(config(), 12, x)), expected) < 1e-5


@pytest.mark.parametrize("width", [16, 18])
def test_each_ngram_table_depends_on_its_last_tokens_and_no_others(width):
    ngrams = randomised(NGrams(config(ngram_rows=4096, n_embd=width)))
    ids, quarter = torch.randint(13, (1, 8)), math.ceil(width / 4)
    for back in range(7):
        changed = ids.clone()
        changed[0, -1 - back] += 1
        one, other = (ngrams(Hashes()(text, Context()), Context()) for text in (ids, changed))
        moved = (one != other)[0, -1]
        assert moved.tolist() == [back < 2 + channel // quarter for channel in range(width)]


@pytest.mark.parametrize("length", [1, 5])
def test_token_shift_is_a_weighted_sum_of_three_positions(length):
    shift, x = randomised(TokenShift(config())), torch.randn(2, length, 16)
    history = F.pad(x, (0, 0, 2, 0))
    expected = sum(history[:, at : at + length] * shift.weight[at] for at in range(3))
    assert defect(shift(x, Context()), expected) < 1e-5


def test_hooks_still_fire_while_sampling():
    random_checkpoint()
    lm, seen = chargpt.load("random.safetensors"), []
    lm.model.blocks[1].feed_forward.register_forward_hook(lambda *call: seen.append(call[2].shape))
    lm.generate("the", 2)
    assert seen == [(1, 3, 16), (1, 1, 16)]


def test_too_long_an_input_is_refused():
    with pytest.raises(ValueError, match="block_size"):
        GPT(config())(torch.zeros(1, 13, dtype=torch.long))


@pytest.fixture
def cpu(monkeypatch):
    """The capabilities that torch reports: at first, those of an AMD with AVX-512."""
    if platform.machine() not in ("x86_64", "AMD64") or not torch.backends.mkldnn.is_available():
        pytest.skip("the convolutions need oneDNN on x86")
    capabilities = {"cpu_name": "AMD EPYC", "avx512_f": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)
    monkeypatch.delenv("DNNL_MAX_CPU_ISA", raising=False)
    onednn_multiplies_faster.cache_clear()
    yield capabilities
    onednn_multiplies_faster.cache_clear()


@pytest.mark.parametrize(
    ("dtype", "tolerance", "swapped"),
    [(torch.float32, 1e-4, "linear"), (torch.bfloat16, 0.05, "cross_entropy")],
)
@pytest.mark.parametrize("tie_head", [False, True])
def test_cpu_kernels_give_the_plain_loss_and_gradients(cpu, dtype, tolerance, swapped, tie_head):
    sizes = {"vocab_size": 600, "n_layer": 1, "n_embd": 64, "block_size": 64, "tie_head": tie_head}
    model, ids = randomised(GPT(config(activation="swiglu", **sizes))), torch.randint(600, (8, 65))
    targets = ids[:, 1:].clone()
    targets[0, 20:] = -100
    results, names, streams = [], [], []
    model.blocks[0].register_forward_hook(lambda _, __, x: streams.append(x.dtype))
    for hardware in (Hardware(fast_kernels=False), Hardware(dtype=dtype)):
        with Operations() as seen, hardware.autocast():
            loss = get_loss(model(ids[:, :-1]), targets)
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
        names.append(set(seen.names))
    for plain, fast in zip(*results, strict=True):
        assert (plain - fast).norm() < tolerance * plain.norm()
    assert names[0] - names[1] == {"rms_norm", "conv1d", swapped}
    assert streams == [torch.float32, dtype]


@pytest.mark.parametrize("epsilon", [None, 1e-10, 1e-8, 1e-5, 0.5])
def test_the_norms_kernel_keeps_to_any_epsilon(epsilon):
    for smallest in (0, 1e-6, 1e-3, 1):
        x = torch.randn(4, 3, 16)
        x[2, 1] *= smallest
        with Hardware().autocast():
            fast = F.rms_norm(x, (16,), eps=epsilon)
        assert defect(fast, F.rms_norm(x, (16,), eps=epsilon)) < 2e-5


@every_form
def test_parameters_are_counted_without_being_made(form):
    settings = tiny(**form)
    model = GPT(settings.model_config(GPTConfig, vocab_size=13))
    assert least_parameters(settings, 13) == sum(map(torch.numel, model.parameters()))


@pytest.mark.parametrize(
    ("name", "avx512", "cap", "expected"),
    [
        ("AMD EPYC", True, "ALL", True),
        ("AMD EPYC", True, "AVX2", False),
        ("AMD EPYC", False, "ALL", False),
        ("Intel Xeon", True, "ALL", False),
    ],
)
def test_products_go_to_onednn_only_where_it_wins(cpu, monkeypatch, name, avx512, cap, expected):
    cpu.update(cpu_name=name, avx512_f=avx512)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    # oneDNN reads the cap once for the whole process, so it must not run under this one.
    monkeypatch.setattr(F, "conv2d", lambda image, *_: torch.zeros_like(image))
    with Operations() as seen, Hardware().autocast():
        F.linear(torch.ones(512, 64), torch.ones(64, 64))
    assert ("linear" not in seen.names) == expected


def test_cpu_dropout_drops_its_share_and_keeps_the_mean():
    with Operations() as seen, Hardware().autocast():
        first, second = (F.dropout(torch.ones(50_000), 0.25) for _ in range(2))
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert first.mean() == pytest.approx(1, abs=0.02)
    assert not torch.equal(first, second) and "dropout" not in seen.names
