"""Each decoding kernel and its reference, against fp64 or transformers, on seeded random shapes."""

from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from fastmm.kernels import sampling
from fastmm.kernels.decode_attention import LayerKV, Rotation, SlotTable, SoftmaxParams, attend, rotate_and_store
from fastmm.kernels.delta_rule import DeltaWeights, convolution_step, delta_step
from fastmm.kernels.layer_ops import Norm, add_rms_norm, rms_norm
from fastmm.kernels.product import LowRank, stacked_product
from fastmm.kernels.sampling import NEVER, SamplingMetadata, sample
from fastmm.kernels.weights import Dense
from fastmm.models.loading.quantization import stored_weight
from support.kernels import DEVICE, DTYPES, FORMATS, assert_rounds_to, by_bitsandbytes, draw, quantised

dtypes = st.sampled_from(DTYPES)
few = settings(max_examples=12)


def integers(values):
    return torch.tensor(values, device=DEVICE)


def normalized(x, norm):
    return functional.rms_norm(x.double(), x.shape[-1:], norm.offset + norm.weight.double(), norm.epsilon)


def rows_of(prompt_of_row, lengths, prompt_lengths):
    """A row whose prompt is None is idle."""
    places = len(prompt_of_row)
    cells = [-1 if prompt is None else prompt * places + row for row, prompt in enumerate(prompt_of_row)]
    members = [cells.index(cell) if cell in cells else -1 for cell in range(places * len(prompt_lengths))]
    return SlotTable(integers(lengths), integers(cells), integers(members).view(-1, places), integers(prompt_lengths))


@few
@given(rows=st.integers(1, 4), width=st.integers(2, 300), offset=st.sampled_from([0.0, 1.0]), dtype=dtypes)
def test_rms_norm_with_and_without_the_residual(implementation, rows, width, offset, dtype):
    torch.manual_seed(0)
    residual, branch = draw(2, rows, width, dtype=dtype)
    norm = Norm(draw(width, dtype=dtype), offset, 0.01)
    assert_rounds_to(rms_norm(residual, norm), normalized(residual, norm), dtype)
    total, found = add_rms_norm(residual, branch, norm)
    assert torch.equal(total, residual + branch)
    assert_rounds_to(found, normalized(total, norm), dtype)


@settings(max_examples=30)
@given(
    form=st.sampled_from([*FORMATS, "dense"]),
    rows=st.sampled_from([1, 2, 3, 9, 17, 32]),
    blocks=st.sampled_from([1, 2, 5, 35]),
    sizes=st.lists(st.integers(2, 70), min_size=1, max_size=4),
    rank=st.sampled_from([0, 3, 20]),
    extras=st.sets(st.sampled_from(["bias", "gains", "wide"])),
    dtype=dtypes,
)
def test_stacked_products_with_lora(implementation, form, rows, blocks, sizes, rank, extras, dtype):
    torch.manual_seed(0)
    x = draw(rows, 64 * blocks, dtype=dtype)
    if form == "dense":
        dense = [draw(size, x.shape[1], dtype=dtype) / 8 for size in sizes]
        weights = [Dense(tuple(matrix.shape), matrix) for matrix in dense]
    else:
        layers = [quantised(form, x.shape[1], size, dtype) for size in sizes]
        weights = list(map(stored_weight, layers))
        dense = [by_bitsandbytes(layer, torch.float32) for layer in layers]
    bias = draw(sum(sizes), dtype=dtype) if "bias" in extras else None
    gains = draw(sum(sizes)) if "gains" in extras else None
    result_dtype = torch.float32 if "wide" in extras else dtype
    features, up = draw(rows, len(sizes), rank, dtype=dtype), draw(sum(sizes), rank, dtype=dtype) / 4

    parts = []
    for matrix, own_features, own_up in zip(dense, features.unbind(1), up.split(sizes), strict=True):
        parts.append(x.double() @ matrix.double().T + own_features.double() @ own_up.double().T)
    exact = torch.cat(parts, 1) * (1 if gains is None else gains) + (0 if bias is None else bias)
    low_rank = LowRank(features.flatten(1).to(result_dtype), up) if rank else None
    found = stacked_product(x, weights, bias, low_rank, gains, result_dtype)
    assert found.dtype == result_dtype
    assert_rounds_to(found, exact, dtype)


@pytest.mark.parametrize("form", FORMATS[:4])
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_decoding_multiplies_by_the_very_weights_that_training_dequantises(implementation, form, dtype):
    layer = quantised(form, 192, 24, dtype)
    picks = torch.eye(192, device=DEVICE, dtype=dtype)
    found = [stacked_product(rows, [stored_weight(layer)], None, None) for rows in picks.split(32)]
    assert torch.equal(torch.cat(found).T, by_bitsandbytes(layer, dtype))


def test_a_product_in_fp16_may_have_a_result_beyond_fp16(implementation):
    x, weight = torch.full((2, 64), 6e4), torch.full((8, 64), 3.0)
    weights = [Dense((8, 64), weight.to(DEVICE, torch.float16))]
    found = stacked_product(x.to(DEVICE, torch.float16), weights, None, None, None, torch.float32)
    assert_rounds_to(found.cpu(), (x @ weight.T).double(), torch.float16)


@few
@given(
    lengths=st.lists(st.integers(0, 20), min_size=1, max_size=3),
    width=st.sampled_from([8, 24, 32]),
    rotated=st.sampled_from([0, 4, 8]),
    has_norms=st.booleans(),
    dtype=dtypes,
)
def test_rotation_and_the_cache_write(implementation, lengths, width, rotated, has_norms, dtype):
    torch.manual_seed(0)
    count, capacity = len(lengths), 7
    query, key, value = draw(count, 8, width, dtype=dtype).split([4, 2, 2], 1)
    angles = draw(count, rotated // 2).repeat(1, 2)
    norms = [Norm(draw(width, dtype=dtype), 1.0, 1e-3) for _ in range(2 * (has_norms and rotated > 0))]

    def expected(heads, norm):
        heads = normalized(heads, norm) if norm else heads.double()
        pairs = torch.complex(heads[:, :, : rotated // 2], heads[:, :, rotated // 2 : rotated])
        turned = pairs * torch.exp(1j * angles[:, None, : rotated // 2].double())
        return torch.cat([turned.real, turned.imag, heads[:, :, rotated:]], 2)

    keys, values = torch.zeros(2, count, 2, capacity, width, device=DEVICE, dtype=dtype)
    rotation = Rotation(angles.cos(), angles.sin(), *norms) if rotated else None
    found = rotate_and_store(query, key, value, rotation, keys, values, rows_of([0] * count, lengths, [1]))
    query_norm, key_norm = norms or (None, None)
    assert_rounds_to(found, expected(query, query_norm), dtype)
    written = (range(count), slice(None), [length % capacity for length in lengths])
    assert_rounds_to(keys[written], expected(key, key_norm), dtype)
    assert torch.equal(values[written], value)
    keys[written] = values[written] = 0
    assert not keys.any() and not values.any()


@few
@given(
    rows=st.lists(st.tuples(st.sampled_from([0, 1, None]), st.integers(0, 270)), min_size=1, max_size=5),
    prompt_lengths=st.lists(st.integers(1, 270), min_size=2, max_size=2),
    group=st.sampled_from([1, 3, 7]),
    width=st.sampled_from([8, 24]),
    window=st.sampled_from([None, None, 5, 200]),
    extras=st.sets(st.sampled_from(["softcap", "sinks", "gate"])),
    dtype=dtypes,
)
def test_attention_over_a_shared_prompt(implementation, rows, prompt_lengths, group, width, window, extras, dtype):
    torch.manual_seed(0)
    prompt_of_row, lengths = zip(*rows, strict=True)
    query, gate = draw(2, len(rows), 2 * group, width, dtype=dtype)
    prompts = draw(2, 2, 2, max(prompt_lengths), width, dtype=dtype)
    own = draw(2, len(rows), 2, max(lengths) + 1, width, dtype=dtype)
    ring = draw(2, len(rows), 2, window or own.shape[3], width, dtype=dtype)
    for row, length in enumerate(lengths):
        for position in range(length + 1):
            ring[:, row, :, position % ring.shape[3]] = own[:, row, :, position]
    sinks = draw(2 * group) if "sinks" in extras else None
    scoring = SoftmaxParams(0.3, window, 2.0 if "softcap" in extras else None, sinks)
    state = rows_of(prompt_of_row, lengths, prompt_lengths)
    found = attend(query, LayerKV(*prompts, *ring), state, scoring, gate if "gate" in extras else None)

    assert found.isfinite().all()
    for row, (prompt, length) in enumerate(rows):
        if prompt is None:
            assert not found[row].any()
            continue
        whole = torch.cat([prompts[:, prompt, :, -prompt_lengths[prompt] :], own[:, row, :, : length + 1]], 2)
        keys, values = whole[:, :, -(window or 0) :].double().repeat_interleave(group, 1)
        scores = 0.3 * torch.einsum("hw,hkw->hk", query[row].double(), keys)
        weights = (2 * (scores / 2).tanh() if scoring.softcap else scores).exp()
        weights /= weights.sum(1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None])
        exact = torch.einsum("hk,hkw->hw", weights, values)
        assert_rounds_to(found[row], exact * gate[row].double().sigmoid() if "gate" in extras else exact, dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scores_in_the_hundreds_keep_their_differences_in_16_bits(implementation, dtype):
    """Every key shares one large term, as Qwen2's key bias gives it."""
    torch.manual_seed(0)
    common = 8 * draw(64)
    query = (common + draw(1, 2, 64)).to(dtype)
    keys, values = (common + 0.1 * draw(1, 2, 41, 64)).to(dtype), draw(1, 2, 41, 64, dtype=dtype)
    exact = functional.scaled_dot_product_attention(query[:, :, None].double(), keys.double(), values.double())
    parts = [tensor[:, :, span].contiguous() for span in (slice(40), slice(40, 41)) for tensor in (keys, values)]
    with torch.autocast(DEVICE, dtype):
        found = attend(query, LayerKV(*parts), rows_of([0], [0], [40]), SoftmaxParams(64**-0.5), None)
    assert found.dtype == dtype
    assert_rounds_to(found, exact[:, :, 0], dtype)


@few
@given(rows=st.integers(1, 3), channels=st.integers(2, 600), taps=st.integers(2, 4), bias=st.booleans(), dtype=dtypes)
def test_the_convolutions_step(implementation, rows, channels, taps, bias, dtype):
    torch.manual_seed(0)
    inputs, weight = draw(rows, channels, taps + 1, dtype=dtype), draw(channels, taps, dtype=dtype)
    bias = draw(channels, dtype=dtype) if bias else None
    history = inputs[:, :, :-1].clone()
    found = convolution_step(inputs[:, :, -1].contiguous(), history, weight, bias)
    exact = functional.conv1d(inputs.double(), weight[:, None].double(), groups=channels)[:, :, -1]
    assert_rounds_to(found, functional.silu(exact if bias is None else exact + bias), dtype)
    assert torch.equal(history, inputs[:, :, 1:])


@few
@given(rows=st.integers(1, 3), group=st.integers(1, 2), widths=st.tuples(*[st.integers(2, 20)] * 2), dtype=dtypes)
def test_the_delta_rules_step(implementation, rows, group, widths, dtype):
    family = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    torch.manual_seed(0)
    heads, (key_width, value_width) = 2 * group, widths
    query, key = draw(2, rows, 1, 2, key_width, dtype=dtype)
    value, gate = draw(2, rows, 1, heads, value_width, dtype=dtype)
    strength, decay = draw(2, rows, 1, heads, dtype=dtype)
    state = draw(rows, heads, key_width, value_width)
    weights = DeltaWeights(draw(heads), draw(heads), Norm(draw(value_width, dtype=dtype), 0.0, 1e-3))
    output, expected_state = family.torch_recurrent_gated_delta_rule(
        *(tensor.float().repeat_interleave(group, 2) for tensor in (query, key)),
        value.float(),
        g=-weights.log_rate.exp() * functional.softplus(decay + weights.decay_bias),
        beta=strength.float().sigmoid(),
        initial_state=state.clone(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    mixed = torch.cat([tensor.flatten(1) for tensor in (query, key, value)], 1)
    gates = torch.cat([tensor.flatten(1) for tensor in (gate, strength, decay)], 1)
    exact = normalized(output, weights.norm) * functional.silu(gate.double())
    assert_rounds_to(delta_step(mixed, gates, state, weights), exact.flatten(1), dtype)
    assert_rounds_to(state, expected_state.double(), torch.float32)


@settings(max_examples=20)
@given(
    vocabulary=st.sampled_from([7, 300, 1025, 9000]),
    penalty=st.sampled_from([1.0, 1.6]),
    temperature=st.sampled_from([0.0, 0.6, 1.0, 1.7]),
    top_k=st.sampled_from([0, 1, 20]),
    top_p=st.sampled_from([1.0, 0.8]),
    min_p=st.sampled_from([0.0, 0.1]),
    seed=st.integers(0, 99),
)
def test_the_sampler_inverts_the_distribution_that_transformers_defines(
    implementation, vocabulary, penalty, temperature, top_k, top_p, min_p, seed
):
    torch.manual_seed(seed)
    logits, uniform = 2 * draw(2, vocabulary), torch.rand(2, dtype=torch.float64).to(DEVICE)
    earlier = torch.randint(vocabulary, (2, vocabulary // 2)).to(DEVICE)
    allowed_from = integers([0, NEVER, 0, 0, 3]).repeat(vocabulary)[:vocabulary]
    lengths = integers([2, 3])

    changed = transformers.RepetitionPenaltyLogitsProcessor(penalty)(earlier, logits.double())
    changed[:, 1::5] = changed[0, 4::5] = -torch.inf
    changed = changed / (temperature or 1)
    changed = transformers.TopKLogitsWarper((top_k or vocabulary) if temperature else 1)(earlier, changed)
    changed = transformers.MinPLogitsWarper(min_p)(earlier, transformers.TopPLogitsWarper(top_p)(earlier, changed))
    shares = changed.softmax(1)

    seen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, earlier, True) if penalty != 1 else None
    rules = SamplingMetadata(allowed_from, penalty, temperature, top_k, top_p, min_p, logprob_temperature=0.9)
    tokens, scores = sample(logits, uniform, rules, lengths, seen)
    share, up_to = (table.gather(1, tokens[:, None])[:, 0] for table in (shares, shares.cumsum(1)))
    assert (share > 0).all() and (up_to - share - 1e-6 <= uniform).all() and (uniform <= up_to + 1e-6).all()
    policy = torch.distributions.Categorical(logits=logits.double() / 0.9)
    assert_rounds_to(scores, torch.stack([policy.log_prob(tokens), policy.entropy()], 1), torch.float32)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_bad_logits_give_a_valid_token_and_no_finite_log_prob(implementation, bad):
    logits = draw(2, 50)
    logits[1, 7] = bad
    uniform = torch.full((2,), 0.5, dtype=torch.float64, device=DEVICE)
    tokens, scores = sample(logits, uniform, SamplingMetadata(), integers([0, 0]), None)
    assert 0 <= tokens.min() <= tokens.max() < 50 and scores[:, 0].isfinite().tolist() == [True, False]


@few
@given(rows=st.integers(2, 9), chunk=st.integers(1, 99), penalty=st.sampled_from([1.0, 1.5]))
def test_a_cpu_samples_a_few_rows_at_a_time_with_the_same_result(rows, chunk, penalty):
    torch.manual_seed(0)
    rules = SamplingMetadata(torch.randint(3, (50,)), penalty, top_p=0.9)
    seen = None if penalty == 1 else torch.rand(rows, 50) < 0.5
    arguments = torch.randn(rows, 50), torch.rand(rows, dtype=torch.float64), rules, torch.randint(3, (rows,)), seen
    whole = sample(*arguments)
    with (
        mock.patch.object(sampling, "CPU_LOGITS", chunk),
        mock.patch.object(sampling, "_sample_rows", wraps=sampling._sample_rows) as sample_rows,
    ):
        torch.testing.assert_close(sample(*arguments), whole)
    assert sample_rows.call_count == rows
