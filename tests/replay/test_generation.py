"""`replay_generation()`, against eager, and for sampling against the plain device."""

import copy
import gc
import io
import math
import re
import threading
import weakref

import pytest
import torch
import transformers as hf
from transformers.modeling_outputs import BaseModelOutput

import torch_kiln
from tests.support import assert_identical, assert_same, count, on, unfused

VOCABULARY = 97
NEAR = {"rtol": 1e-4, "atol": 1e-4}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
# Large weights, or every prompt would lead to one repeated token.
DECODER = TOKENS | {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "initializer_range": 0.5,
}
TWO_PARTS = TOKENS | {
    "d_model": 16,
    "decoder_start_token_id": 1,
    "init_std": 0.5,
    **{f"{part}_layers": 1 for part in ("encoder", "decoder")},
    **{f"{part}_attention_heads": 4 for part in ("encoder", "decoder")},
    **{f"{part}_ffn_dim": 16 for part in ("encoder", "decoder")},
}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)),
    "qwen3": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER)),
    "mistral": lambda: hf.MistralForCausalLM(hf.MistralConfig(**DECODER, sliding_window=5)),
    "gemma2": lambda: hf.Gemma2ForCausalLM(
        hf.Gemma2Config(
            **DECODER, sliding_window=5, tie_word_embeddings=False, attn_implementation="eager"
        )
    ),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(**TOKENS, n_embd=16, n_layer=1, n_head=4, initializer_range=0.5)
    ),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            **TOKENS,
            d_model=16,
            d_kv=4,
            d_ff=16,
            num_layers=1,
            num_heads=4,
            decoder_start_token_id=1,
            initializer_factor=3.0,
        )
    ),
    "bart": lambda: hf.BartForConditionalGeneration(hf.BartConfig(**TWO_PARTS)),
    "whisper": lambda: hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(
            **TWO_PARTS, num_mel_bins=4, max_source_positions=6, begin_suppress_tokens=[3, 4]
        )
    ),
}
DETAILS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


class Twins:
    def __init__(self, model):
        self.eager = model.eval()
        self.plain = copy.deepcopy(model).to("kiln")
        self.replayed = torch_kiln.replay_generation(copy.deepcopy(self.plain))

    def check(self, inputs, tokens=8, **options):
        """Returns eager's output and the replayed one."""
        options |= DETAILS | {"max_new_tokens": tokens}
        expected = self.eager.generate(**inputs, **options)
        actual = self.replayed.generate(**on("kiln", inputs), **options)
        assert_same_output(actual, expected)
        return expected, actual


def tensors_of(cache):
    if isinstance(cache, hf.EncoderDecoderCache):
        return tensors_of(cache.self_attention_cache) + tensors_of(cache.cross_attention_cache)
    return [(layer.keys, layer.values, layer.get_seq_length()) for layer in cache.layers]


def assert_same_output(actual, expected):
    assert type(actual) is type(expected)
    assert actual.keys() == expected.keys()
    assert_identical(actual.sequences, expected.sequences.cpu())
    assert_same(
        (actual.scores, actual.logits), on("cpu", (expected.scores, expected.logits)), **NEAR
    )
    assert type(actual.cache) is type(expected.cache)
    assert_same(tensors_of(actual.cache), on("cpu", tensors_of(expected.cache)), **NEAR)


def prompts(*lengths):
    """Padded on the left."""
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return {
        "input_ids": torch.randint(2, VOCABULARY, mask.shape) * mask,
        "attention_mask": mask * 1,
    }


def replays_of(work, part=r"\w+\.generate"):
    """Whether each of the model's steps, or each call of another part, was replayed."""
    with torch_kiln.explain() as explanation:
        work()
    return [call.is_replayed for call in explanation.calls if re.match(part, call.function)]


@pytest.fixture(scope="module")
def llama():
    torch_kiln.device()
    torch.manual_seed(0)
    twins = Twins(MODELS["llama"]())
    twins.check(prompts(3))
    return twins


@pytest.fixture
def new_llama():
    twins = Twins(MODELS["llama"]())
    twins.check(prompts(3), tokens=5)
    return twins


@pytest.mark.parametrize("name", [name for name in MODELS if name != "whisper"])
def test_one_recording_serves_padded_prompts_of_other_lengths(name):
    twins = Twins(MODELS[name]())
    twins.check(prompts(3, 2), tokens=5)
    assert replays_of(lambda: twins.check(prompts(4, 7), tokens=10)) == [True] * 9


@pytest.mark.parametrize(("name", "lengths"), [("llama", (7,)), ("gemma2", (7, 4))])
def test_prompts_are_replayed_once_their_shape_has_proved_common(name, lengths):
    twins = Twins(MODELS[name]())

    def ask(*shapes):
        return replays_of(lambda: [twins.check(prompts(*each), 3) for each in shapes], "the prompt")

    assert ask((2,), (3,), lengths, (4,), lengths) == []
    assert ask(*[lengths] * 5) == [False] * 3 + [True] * 2


def test_whisper_with_a_padded_prompt_for_its_decoder():
    twins = Twins(MODELS["whisper"]())
    inputs = {"input_features": torch.randn(2, 4, 12)}
    twins.check(inputs, tokens=5)
    assert replays_of(lambda: twins.check(inputs)) == [True] * 7

    inputs |= {f"decoder_{name}": each for name, each in prompts(2, 4).items()}
    inputs["decoder_input_ids"][:, 0] = 1
    options = DETAILS | {"max_new_tokens": 7}
    generate = hf.GenerationMixin.generate
    actual = generate(twins.replayed, **on("kiln", inputs), **options)
    assert_same_output(actual, generate(twins.eager, **inputs, **options))


def test_a_token_records_nothing_and_leaves_one_operator_in_a_layer_unfused(llama):
    def counters(tokens):
        torch_kiln.metrics.clear_all()
        inputs = on("kiln", prompts(tokens)) | {"cache": hf.DynamicCache()}
        llama.replayed.generate(**inputs, max_new_tokens=tokens).cpu()
        names = ("RecordedOp", "ReplayedCall", "ExecuteComputation")
        return {name: count(name) for name in names} | unfused()

    counters(5)
    short, long = counters(5), counters(15)
    growth = {name: long[name] - short[name] for name in long if long[name] != short[name]}
    assert growth == {"ReplayedCall": 20, "ExecuteComputation": 20, "_write_position_": 20}


def test_the_cache_grows_with_the_answer_and_not_with_its_limit(llama, monkeypatch):
    monkeypatch.setattr("torch_kiln._generation.decoder._FORESIGHT", 6)
    llama.check(prompts(120, 118), tokens=14)
    monkeypatch.undo()

    inputs = prompts(3)
    last = llama.eager.generate(**inputs, max_new_tokens=3)[0, -1].item()
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    llama.check(inputs, tokens=10**7, eos_token_id=last)
    assert torch.accelerator.max_memory_allocated() - before < 10**7


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_floats_give_the_plain_devices_tokens(dtype):
    twins = Twins(MODELS["llama"]().to(dtype))
    inputs = on("kiln", prompts(5))
    actual = twins.replayed.generate(**inputs, max_new_tokens=10)
    assert count("ReplayedCall") >= 12
    assert_identical(actual, twins.plain.generate(**inputs, max_new_tokens=10).cpu())


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 0},
        {"temperature": 1.7, "top_k": 9, "top_p": 0.8, "repetition_penalty": 1.5},
        {"temperature": 3.0, "top_k": 0, "top_p": 0.5, "num_return_sequences": 2},
        {"top_k": 1000, "min_p": 0.1},
        {"top_k": 5, "renormalize_logits": True},
        {"typical_p": 0.7, "no_repeat_ngram_size": 1},
    ],
    ids=str,
)
def test_sampling_draws_what_the_plain_device_draws(llama, options):
    inputs = on("kiln", prompts(6))

    def sample(model):
        torch.manual_seed(5)
        output = model.generate(**inputs, **DETAILS, **options, do_sample=True, max_new_tokens=6)
        return output, model.generate(**inputs, **options, do_sample=True, max_new_tokens=8).cpu()

    (actual, later), (expected, expected_later) = sample(llama.replayed), sample(llama.plain)
    assert_same_output(actual, expected)
    assert_identical(later, expected_later)


def test_other_settings_do_not_record_the_model_again(llama):
    inputs = on("kiln", prompts(4))
    for turn in range(1, 5):
        options = {"temperature": turn * 0.7, "top_k": turn + 5, "top_p": 1 - turn / 9}
        options |= {"do_sample": True, "max_new_tokens": 5}
        torch.manual_seed(turn)
        with torch_kiln.explain() as explanation:
            actual = llama.replayed.generate(**inputs, **options)
        steps = [call for call in explanation.calls if call.function.startswith("Llama")]
        assert [call.is_replayed for call in steps] == [True] * 4
        assert explanation.calls[-1].is_replayed
        torch.manual_seed(turn)
        assert_identical(actual, llama.plain.generate(**inputs, **options).cpu())


@pytest.mark.parametrize(
    "options",
    [
        {"min_new_tokens": 4, "eos_token_id": list(range(2, 90))},
        {"min_length": 9, "eos_token_id": list(range(2, 90))},
        {"suppress_tokens": [*range(40), 500], "begin_suppress_tokens": list(range(40, 80))},
        {"forced_eos_token_id": 7, "repetition_penalty": 2.0},
        {"bad_words_ids": [[3], [4, 5]], "repetition_penalty": 0.5, "suppress_tokens": [6]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_processors_that_depend_on_the_sequence(llama, options):
    llama.check(prompts(4), **options)


def test_a_forced_first_token(llama):
    assert llama.check(prompts(1), forced_bos_token_id=9)[1].sequences[0, 1] == 9


class Collector(hf.generation.BaseStreamer):
    def __init__(self):
        self.items = []

    def put(self, value):
        self.items.append((value.device, value.dtype, value.tolist()))

    def end(self):
        self.items.append("end")


def test_rows_end_one_by_one_and_are_streamed(llama):
    inputs = prompts(4, 2, 3)
    free = llama.eager.generate(**inputs, max_new_tokens=8)[:, 4:]
    options = {"eos_token_id": free[[0, 1, 2], [1, 6, 4]].tolist(), "max_new_tokens": 20}
    expected, _ = llama.check(inputs, tokens=20, eos_token_id=options["eos_token_id"])
    assert expected.sequences.shape[1] <= 11
    assert (expected.sequences[:, -1] == 0).any()

    eager, replayed = Collector(), Collector()
    llama.eager.generate(**inputs, **options, streamer=eager)
    llama.replayed.generate(**on("kiln", inputs), **options, streamer=replayed)
    assert replayed.items == eager.items


def test_the_users_processor_and_criterion_see_each_sequence(llama):
    class Shift(hf.LogitsProcessor):
        def __call__(self, input_ids, scores):
            return scores.roll(int(input_ids.sum()), -1)

    class EndsAtNine(hf.StoppingCriteria):
        def __call__(self, input_ids, scores, **_):
            assert len(scores) == input_ids.shape[1] - 3
            return input_ids.new_full((len(input_ids),), input_ids.shape[1] == 9, dtype=torch.bool)

    _, actual = llama.check(
        prompts(3), logits_processor=[Shift()], stopping_criteria=[EndsAtNine()]
    )
    assert actual.sequences.shape == (1, 9)


def test_a_processor_may_change_the_model_between_tokens(new_llama):
    def generate(model):
        def steer(input_ids, scores):
            if input_ids.shape[1] == 6:
                model.model.norm.weight = torch.nn.Parameter(-model.model.norm.weight)
            return scores

        inputs = on(model.device, given)
        return model.generate(**inputs, **DETAILS, max_new_tokens=8, logits_processor=[steer])

    given = prompts(3)
    assert_same_output(generate(new_llama.replayed), generate(new_llama.eager))


def test_a_changed_model_shows_in_the_next_call(new_llama):
    for model in (new_llama.eager, new_llama.replayed):
        model.lm_head.weight.data = model.lm_head.weight.data.flip(0)
        model.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    new_llama.check(prompts(3))


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_chat_goes_on_from_its_cache(name):
    twins = Twins(MODELS[name]())
    eager, replayed = twins.check(prompts(3), tokens=6)
    ids = torch.cat([eager.sequences, torch.randint(2, VOCABULARY, (1, 4))], 1)
    options = DETAILS | {"max_new_tokens": 6}
    expected = twins.eager.generate(ids, cache=eager.cache, **options)
    torch_kiln.metrics.clear_all()
    actual = twins.replayed.generate(ids.to("kiln"), cache=replayed.cache, **options)
    assert count("ReplayedCall") == 11
    assert actual.cache is replayed.cache
    assert_same_output(actual, expected)


def test_an_interrupted_call_leaves_the_users_cache_whole(llama):
    class Impatient(Collector):
        def put(self, value):
            super().put(value)
            if len(self.items) == 5:
                raise KeyboardInterrupt

    def cache_after(model):
        cache = hf.DynamicCache()
        with pytest.raises(KeyboardInterrupt):
            model.generate(ids.to(model.device), cache=cache, streamer=Impatient(), max_length=20)
        return tensors_of(cache)

    ids = prompts(3)["input_ids"]
    assert_same(cache_after(llama.replayed), cache_after(llama.eager), **NEAR)


def test_an_interrupt_while_the_cache_is_taken_over_leaves_it_whole(llama, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    inputs, cache = prompts(3), hf.DynamicCache()
    monkeypatch.setattr("torch_kiln._generation.decoder.Repeated", interrupt)
    with pytest.raises(KeyboardInterrupt):
        llama.replayed.generate(**on("kiln", inputs), cache=cache, max_new_tokens=4)
    expected = llama.eager.generate(**inputs, **DETAILS, max_new_tokens=1).cache
    assert_same(tensors_of(cache), tensors_of(expected), **NEAR)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_processor_may_read_and_steer_the_users_cache(name):
    def generate(model):
        cache, lengths = hf.DynamicCache(config=model.config), []

        def steer(_, scores):
            lengths.append(cache.get_seq_length())
            cache.layers[0].keys.mul_(0.9)
            cache.layers[1].values = cache.layers[1].values.flip(2)
            return scores

        options = DETAILS | {"max_new_tokens": 8, "cache": cache, "logits_processor": [steer]}
        output = model.generate(**on(model.device, inputs), **options)
        assert lengths == list(range(3, 11))
        return output

    twins, inputs = Twins(MODELS[name]()), prompts(3)
    expected = generate(twins.eager)
    assert replays_of(lambda: assert_same_output(generate(twins.replayed), expected))[-1]


def test_a_processor_must_not_resize_the_users_cache(llama):
    cache = hf.DynamicCache()
    options = {"cache": cache, "logits_processor": [lambda _, scores: cache.crop(-1) or scores]}
    with pytest.raises(RuntimeError, match="has resized the cache"):
        llama.replayed.generate(**on("kiln", prompts(3)), **options, max_new_tokens=4)


def test_later_calls_leave_earlier_results_alone(llama):
    expected, actual = llama.check(prompts(3))
    llama.check(prompts(3))
    assert_same_output(actual, expected)


def test_other_kinds_of_prompt(llama):
    llama.check({"inputs_embeds": torch.randn(1, 4, 16)})
    llama.check(prompts(3), tokens=1)
    llama.check(prompts(3) | {"position_ids": torch.tensor([[0, 5, 30]])})
    with torch.inference_mode():
        llama.check(prompts(3))


def test_a_prompt_on_the_cpu_is_sampled_there(llama):
    def sample(model):
        torch.manual_seed(3)
        return model.generate(**inputs, do_sample=True, max_new_tokens=8)

    inputs = prompts(3)
    torch.testing.assert_close(sample(llama.replayed), sample(llama.eager))
    assert count("ReplayedCall") == 7


def test_a_given_encoding_and_an_unpadded_text():
    twins = Twins(MODELS["t5"]())
    twins.check({"input_ids": torch.randint(2, VOCABULARY, (1, 32))})
    twins.check({"encoder_outputs": BaseModelOutput(last_hidden_state=torch.randn(1, 40, 16))})


def test_a_position_that_the_model_lacks_raises_eagers_error():
    config = hf.GPT2Config(**TOKENS, n_embd=8, n_layer=1, n_head=2, n_positions=10)
    twins = Twins(hf.GPT2LMHeadModel(config))
    with pytest.raises(IndexError, match="index out of range"):
        twins.replayed.generate(**on("kiln", prompts(3)), max_new_tokens=12)
    assert replays_of(lambda: twins.check(prompts(3), tokens=6)) == [True] * 5


def test_threads_generate_at_once():
    twins = Twins(MODELS["llama"]())
    inputs = [prompts(length) for length in (2, 3, 4, 5)]
    results = {}

    def work(index):
        results[index] = twins.replayed.generate(**on("kiln", inputs[index]), max_new_tokens=20)

    for _ in range(2):
        threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        for index, each in enumerate(inputs):
            assert_identical(results.pop(index), twins.eager.generate(**each, max_new_tokens=20))
    assert count("ReplayedCall") >= 4 * 30


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"output_hidden_states": True}, "it has output_hidden_states=True"),
        ({"use_cache": False}, "it uses no cache"),
        ({"cache_implementation": "static"}, "its cache is a StaticCache"),
    ],
    ids=str,
)
def test_what_is_not_replayed_says_why(llama, options, cause):
    inputs = prompts(3)
    options = options | {"max_new_tokens": 3, "return_dict_in_generate": True}
    with pytest.warns(torch_kiln.ReplayWarning, match=f"because {cause}, at "):
        actual = llama.replayed.generate(**on("kiln", inputs), **options)
    expected = llama.eager.generate(**inputs, **options)
    assert_identical(actual.sequences, expected.sequences)
    assert_same(actual.hidden_states, expected.hidden_states, **NEAR)
    assert count("ReplayedCall") == 0


def test_a_forward_hook_runs_for_each_token(new_llama):
    calls = []
    new_llama.replayed.lm_head.register_forward_hook(lambda *_: calls.append(1))
    with pytest.warns(torch_kiln.ReplayWarning, match="lm_head has a forward hook"):
        new_llama.check(prompts(3), tokens=6)
    assert len(calls) == 6


@pytest.mark.parametrize("route", ["logits_processor", "prefix_allowed_tokens_fn"])
def test_a_hook_that_is_added_between_tokens_runs_for_the_rest(llama, route):
    calls, handles = [], []

    def add_hook(ids, result):
        if ids.shape[-1] == 5:
            handles.append(llama.replayed.lm_head.register_forward_hook(lambda *_: calls.append(1)))
        return result

    routes = {
        "logits_processor": [add_hook],
        "prefix_allowed_tokens_fn": lambda _, ids: add_hook(ids, list(range(VOCABULARY))),
    }
    inputs, options = prompts(3), DETAILS | {"max_new_tokens": 10}
    try:
        with pytest.warns(torch_kiln.ReplayWarning, match="lm_head has a forward hook"):
            actual = llama.replayed.generate(
                **on("kiln", inputs), **options, **{route: routes[route]}
            )
    finally:
        handles.pop().remove()
    assert len(calls) == 7
    assert_same_output(actual, llama.eager.generate(**inputs, **options))


def test_a_wrapped_forward_runs_for_each_token(new_llama):
    head, calls = new_llama.replayed.lm_head, []
    head.forward = lambda x: calls.append(1) or torch.nn.Linear.forward(head, x)
    with pytest.warns(torch_kiln.ReplayWarning, match=r"forward\(\) of lm_head was replaced"):
        new_llama.check(prompts(3), tokens=6)
    assert len(calls) == 6


@pytest.mark.filterwarnings("ignore::torch_kiln.ReplayWarning")
def test_a_rotation_that_changes_past_the_models_length():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    config = hf.LlamaConfig(**DECODER, max_position_embeddings=10, rope_parameters=rope)
    twins = Twins(hf.LlamaForCausalLM(config))
    replays = replays_of(lambda: twins.check(prompts(3), tokens=11))
    assert replays[3:] == [True] * 3 + [False] * 4
    twins.check(prompts(3), tokens=4)


def test_a_cache_that_the_prompt_does_not_fill_stays_as_it_is(llama):
    def generate(model):
        cache = hf.DynamicCache(config=hf.LlamaConfig(**DECODER | {"num_hidden_layers": 3}))
        return model.generate(**on(model.device, inputs), **DETAILS, cache=cache, max_new_tokens=4)

    inputs = prompts(3, 2)
    with pytest.warns(torch_kiln.ReplayWarning, match="has not filled each layer"):
        assert_same_output(generate(llama.replayed), generate(llama.eager))


def test_a_model_that_fails_with_a_static_cache_goes_on_without():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = hf.FalconConfig(**TOKENS, **sizes, alibi=True, initializer_range=0.5)
    with pytest.warns(torch_kiln.ReplayWarning, match="a static cache makes it raise ValueError"):
        Twins(hf.FalconForCausalLM(config)).check(prompts(3, 5), tokens=4)


def test_a_tokenizer_is_no_input_of_the_model(llama):
    assert replays_of(lambda: llama.check(prompts(3), tokenizer=object()))[-3:] == [True] * 3


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 2}], ids=str)
def test_other_searches_run_as_they_did(llama, options):
    inputs = prompts(3)
    actual = llama.replayed.generate(**on("kiln", inputs), **options, max_new_tokens=4)
    assert_identical(actual, llama.eager.generate(**inputs, **options, max_new_tokens=4))


def test_the_model_can_be_copied_saved_moved_and_freed(tmp_path):
    twins = Twins(MODELS["llama"]())
    inputs = prompts(3)
    expected = twins.check(inputs)[0].sequences
    model = twins.replayed
    torch.save(model, file := io.BytesIO())
    model.save_pretrained(tmp_path)
    for other in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        hf.LlamaForCausalLM.from_pretrained(tmp_path),
    ):
        assert_identical(other.generate(**on(other.device, inputs), max_new_tokens=8), expected)
    with pytest.warns(torch_kiln.ReplayWarning, match="the model is on cpu"):
        assert_identical(model.cpu().generate(**inputs, max_new_tokens=8), expected)

    alive = weakref.ref(model)
    del twins, model
    gc.collect()
    assert alive() is None


def test_a_wrapped_model():
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    twins = Twins(peft.get_peft_model(MODELS["llama"](), config))
    assert replays_of(lambda: twins.check(prompts(3)))[-3:] == [True] * 3
    with twins.eager.disable_adapter(), twins.replayed.disable_adapter():
        twins.check(prompts(3))


def test_quantized_weights():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = MODELS["llama"]()
    quantize_(model, Int8WeightOnlyConfig())
    twins = Twins(model)
    assert replays_of(lambda: twins.check(prompts(3)))[-3:] == [True] * 3


@pytest.mark.parametrize("model", [torch.nn.Linear(1, 1), "gpt2"], ids=["module", "name"])
def test_something_that_cannot_generate_is_refused(model):
    with pytest.raises(TypeError, match="transformers"):
        torch_kiln.replay_generation(model)


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_kept", "min_p"),
    [
        (1, 1.0, 1, 0.0),
        (4, 1.0, 1, 0.0),
        (50, 0.9, 1, 0.0),
        (700, 0.3, 1, 0.0),
        (900, 0.999, 1, 0.0),
        (700, 0.0, 1, 0.0),
        (700, 0.2, 40, 0.0),
        (300, 0.95, 1, 0.2),
    ],
)
def test_a_filtered_draw_is_multinomials_after_transformers_filters(top_k, top_p, min_kept, min_p):
    tied, few, steep = torch.randint(-8, 8, (3, 40, 700)) / 2
    few[:, 3:] = -math.inf
    scores = torch.cat([tied, few, steep * torch.rand(700) * 9, torch.arange(700)[None] / 64])
    filtered = hf.TopKLogitsWarper(top_k)(None, scores)
    filtered = hf.TopPLogitsWarper(top_p, min_tokens_to_keep=min_kept)(None, filtered)
    filtered = hf.MinPLogitsWarper(min_p)(None, filtered)
    torch.manual_seed(1)
    expected = filtered.to("kiln").softmax(-1).multinomial(1)[:, 0].cpu()
    torch.manual_seed(1)
    actual = torch.ops._kiln._draw_likely(scores.to("kiln"), top_k, 1 - top_p, min_kept, min_p)
    assert_identical(actual, expected)


@pytest.mark.parametrize("row", [[0.0, math.nan], [math.inf, 0.0], [-math.inf, -math.inf]], ids=str)
def test_scores_that_are_no_distribution_raise_eagers_error(row):
    with pytest.raises(RuntimeError, match="probability tensor contains either"):
        torch.ops._kiln._draw_likely(torch.tensor([row], device="kiln"), 1, 0.0, 1, 0.0).cpu()


@pytest.mark.parametrize(
    ("sizes", "position", "message"),
    [
        ((1, 2, 1, 3), 4, "outside"),
        ((1, 2, 1, 3), -1, "outside"),
        ((1, 2, 2, 3), 0, "one position"),
    ],
)
def test_a_write_outside_a_cache_is_refused(sizes, position, message):
    def write():
        keys, values = (torch.zeros(1, 2, 4, 3, device="kiln") for _ in range(2))
        states = torch.ones(sizes, device="kiln")
        at = torch.tensor(position, device="kiln")
        torch.ops._kiln._write_position_(keys, values, states, states, at)
        torch_kiln.sync()

    with pytest.raises((IndexError, RuntimeError), match=message):
        write()


def test_a_forced_token_outside_the_vocabulary_raises(llama):
    ids = torch.ones(1, 3, dtype=torch.long)
    for model in (llama.eager, llama.replayed):
        with pytest.raises(IndexError, match="out of bounds"):
            model.generate(ids.to(model.device), max_new_tokens=3, forced_eos_token_id=10**6)
