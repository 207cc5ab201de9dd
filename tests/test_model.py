import math

import pytest
import torch
import torch.nn.functional as F
from conftest import TEXT, TEXTBOOK, tiny

from chargpt import Trainer, defect
from chargpt.inference.generation import Decoder
from chargpt.model import (
    GPT,
    Attention,
    Context,
    GPTConfig,
    KVCache,
    NGrams,
    apply_rotary,
    attention_weights,
    rotations,
    shift_tokens,
    sinusoids,
)
from chargpt.parity import randomised, through_cache
from chargpt.tasks import least_parameters
from chargpt.training import cpu_kernels
from chargpt.training.hardware import Hardware
from chargpt.training.train_state import token_loss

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
    {"ffn_dim": 7, "dropout": 0.3},
    TEXTBOOK | {"bias": True, "attention_bias": False, "init": "gpt2", "tie_head": True},
]
every_form = pytest.mark.parametrize("form", FORMS, ids=str)


def config(**values):
    return GPTConfig(**{"vocab_size": 13, "n_layer": 2, "n_embd": 16, "block_size": 12} | values)


@every_form
def test_a_later_character_leaves_earlier_logits_unchanged(form):
    model, ids = randomised(GPT(config(**form))), torch.randint(13, (2, 12))
    for position in range(1, 12):
        changed = ids.clone()
        changed[:, position] = (ids[:, position] + 1) % 13
        before, after = model(ids), model(changed)
        assert torch.equal(before[:, :position], after[:, :position])
        assert defect(before[:, -1], after[:, -1]) > 1e-5


@every_form
def test_cached_logits_equal_uncached(form):
    model, ids, cache = randomised(GPT(config(**form))), torch.randint(13, (2, 12)), KVCache(12)
    with torch.no_grad():
        pieces = [model(piece, cache) for piece in ids.split([1, 1, 4, 1, 2, 3], dim=1)]
    assert defect(torch.cat(pieces, 1), model(ids)) < 1e-5
    assert defect(pieces[-1], model(ids[:, -3:])) > 1e-3


@pytest.mark.parametrize("form", [{}, TEXTBOOK, {"block_size": 1}], ids=str)
@pytest.mark.parametrize("prompt", [1, 5, 30])
@pytest.mark.parametrize("cache", [True, False])
def test_past_the_context_the_cache_is_refilled_from_its_newer_half(form, prompt, cache):
    model, ids = randomised(GPT(config(**form))), torch.randint(13, (2, 60))
    size, decoder = model.config.block_size, Decoder(model, cache=cache)
    start, logits = max(0, prompt - size), decoder.feed(ids[:, :prompt])
    for end in range(prompt, 60):
        if end - start > size:
            start = end - max(1, size // 2)
        assert defect(logits, model(ids[:, start:end])[:, -1]) < 1e-5
        logits = decoder.feed(ids[:, end : end + 1])


@every_form
@pytest.mark.parametrize("width", [16, 384])
def test_the_loss_starts_at_ln_vocab(form, width):
    alphabet = sorted(set(TEXT))
    ids = torch.tensor([alphabet.index(c) for c in TEXT[:130]]).view(10, 13)
    model = GPT(config(vocab_size=len(alphabet), n_embd=width, **form))
    untrained, even = token_loss(model(ids[:, :-1]), ids[:, 1:]), math.log(len(alphabet))
    assert untrained.item() == pytest.approx(even, abs=0.05 if model.head is None else 1e-5)
    # Zeros all through would score that too. They would learn nothing from the input.
    trainer = Trainer(model, token_loss, lambda _: (ids[:, :-1], ids[:, 1:]), learning_rate=0.01)
    trainer.step()
    assert model.eval()(ids[:, :-1]).std((0, 1)).min() > 1e-4


def test_attention_matches_a_plain_reference():
    layer, x = randomised(Attention(config(qk_norm=False, bias=True))), torch.randn(1, 5, 16)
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
    layer, x = randomised(Attention(config(qk_norm=False))), torch.randn(2, 9, 16)
    padding = (torch.arange(9) >= torch.tensor([[9], [4]]))[:, None, None]
    allowed = ~padding & (torch.ones(9, 9, dtype=torch.bool).tril() | (not causal))
    mixed = F.scaled_dot_product_attention(*layer.project(x, Context()), allowed)
    expected = layer.out(mixed.transpose(1, 2).flatten(2))
    with Hardware(dtype=torch.bfloat16).autocast():
        masked, unmasked = layer(x, Context(causal, padding)), layer(x, Context(causal))
    assert masked.dtype == torch.bfloat16
    assert defect(masked.float(), expected) < 0.02 < 0.2 < defect(unmasked.float(), expected)


@pytest.mark.parametrize("causal", [True, False])
def test_the_fused_kernel_takes_over_on_long_contexts_and_agrees(monkeypatch, causal):
    model, ids = randomised(GPT(config(causal=causal))), torch.randint(13, (2, 12))
    calls, fused = [], F.scaled_dot_product_attention
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or fused(*a, **k)
    )
    with torch.no_grad():
        plain = model(ids), through_cache(model, ids)
        assert not calls
        monkeypatch.setattr("chargpt.model.LONGEST_PLAIN_ATTENTION", 3)
        monkeypatch.setattr("chargpt.model.Attention.fuse", None)
        assert max(map(defect, plain, (model(ids), through_cache(model, ids)))) < 1e-5
    assert len(calls) == 2 * 5


def test_sinusoids_are_the_papers():
    expected = [
        [(math.cos if i % 2 else math.sin)(place / 10000 ** (i // 2 * 2 / 6)) for i in range(6)]
        for place in range(3, 40)
    ]
    assert defect(sinusoids(3, 37, 6, torch.device("cpu")), torch.tensor(expected)) < 1e-5


def test_rotary_positions_multiply_by_a_complex_number():
    x = torch.randn(1, 12, 2, 8)
    angle = torch.arange(12.0)[:, None, None] * 1000 ** (-torch.arange(4) / 4)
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
        moved = (ngrams(ids, Context()) != ngrams(changed, Context()))[0, -1]
        assert moved.tolist() == [back < 2 + channel // quarter for channel in range(width)]


def test_token_shift_is_a_weighted_sum_of_three_positions():
    history, shares = torch.randn(2, 7, 4), torch.randn(3, 4)
    expected = sum(history[:, back : back + 5] * shares[back] for back in range(3))
    assert defect(shift_tokens(history, shares), expected) < 1e-5


def test_hooks_still_fire_while_sampling():
    model, seen = GPT(config()), []
    model.blocks[1].feed_forward.register_forward_hook(lambda *call: seen.append(call[2].shape))
    Decoder(model).feed(torch.zeros(1, 3, dtype=torch.long))
    assert seen == [(1, 3, 16)]


def test_too_long_an_input_is_refused():
    with pytest.raises(ValueError, match="block_size 12"):
        GPT(config())(torch.zeros(1, 13, dtype=torch.long))


@pytest.fixture
def kernels_run(monkeypatch):
    """The names of the operations whose substitutes have given a result."""
    names = set()

    def spy(operation, substitute):
        def call(*args, **kwargs):
            if (result := substitute(*args, **kwargs)) is not None:
                names.add(operation.__name__)
            return result

        return call

    for operation, substitute in list(cpu_kernels.SUBSTITUTES.items()):
        monkeypatch.setitem(cpu_kernels.SUBSTITUTES, operation, spy(operation, substitute))
    monkeypatch.setattr(cpu_kernels, "HAS_ONEDNN", True)
    monkeypatch.setattr(cpu_kernels, "onednn_multiplies_faster", lambda: True)
    return names


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("tie_head", [False, True])
def test_cpu_kernels_give_the_plain_loss_and_gradients(dtype, tolerance, tie_head, kernels_run):
    sizes = {"vocab_size": 600, "n_embd": 64, "block_size": 64, "tie_head": tie_head}
    model, ids = randomised(GPT(config(activation="swiglu", **sizes))), torch.randint(600, (8, 65))
    targets = ids[:, 1:].clone()
    targets[0, 20:] = -100
    results = []
    for hardware in (Hardware(fast_kernels=False), Hardware(dtype=dtype)):
        with hardware.autocast():
            loss = token_loss(model(ids[:, :-1]), targets)
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    for plain, fast in zip(*results, strict=True):
        assert (plain - fast).norm() < tolerance * plain.norm()
    own = {"linear"} if dtype == torch.float32 else {"embedding", "cross_entropy"}
    assert kernels_run == {"rms_norm", "conv1d", *own}


@pytest.mark.parametrize("epsilon", [None, 1e-10, 1e-8, 1e-5, 0.5])
@pytest.mark.parametrize("smallest", [0, 1e-6, 1e-3, 1])
def test_the_norms_kernel_keeps_to_any_epsilon(epsilon, smallest):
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
def test_products_go_to_onednn_only_where_it_wins(monkeypatch, name, avx512, cap, expected):
    monkeypatch.setattr(
        torch.cpu, "get_capabilities", lambda: {"cpu_name": name, "avx512_f": avx512}
    )
    monkeypatch.setattr(cpu_kernels, "HAS_ONEDNN", True)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    assert cpu_kernels.onednn_multiplies_faster.__wrapped__() == expected


def test_cpu_dropout_drops_its_share_and_keeps_the_mean(kernels_run):
    with Hardware().autocast():
        first, second = (torch.nn.functional.dropout(torch.ones(50_000), 0.25) for _ in range(2))
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert first.mean() == pytest.approx(1, abs=0.02)
    assert not torch.equal(first, second) and kernels_run == {"dropout"}
