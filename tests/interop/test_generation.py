import pytest
import tokenizers
import torch
import transformers

from mpcore import dist_checkpointing as dc
from mpcore.cli import main
from tests.harness import LLAMA
from tests.interop.helpers import edit_json, save_random, save_transformers
from tests.interop.test_megatron import SAMPLES
from tests.quantization.helpers import save


def generate(source, prompt, *options):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["generate", str(source), "--prompt", prompt, "--temperature", "0", "--max-tokens", "12", *options])


def test_a_chat_prompt_is_read_and_ended_as_in_transformers(tmp_path, capsys):
    save_transformers(tmp_path)
    words = {"</s>": 0, "<turn>": 1} | {f"w{number}": number for number in range(2, 101)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "</s>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_special_tokens(["</s>", "<turn>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.save_pretrained(tmp_path)
    prompt = "w7 <turn> w9"
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    new = model.generate(tokenizer(prompt, return_tensors="pt").input_ids, max_new_tokens=6)[0, 3:].tolist()
    edit_json(tmp_path / "generation_config.json", eos_token_id=[0, new[-1]])
    capsys.readouterr()
    generate(tmp_path, prompt)
    assert capsys.readouterr().out == f"{prompt} {tokenizer.decode(new[: new.index(new[-1])])}\n"
    with pytest.raises(SystemExit, match="carries another tokenizer"):
        main(["generate", str(tmp_path), "--prompt", "1", "--tokenizer", "bytes"])


def test_sources_that_record_no_precision_or_no_optimizer_give_only_text(tmp_path, capsys):
    for source in (save_random(tmp_path, LLAMA | {"vocab_size": 128}), SAMPLES / "tp2"):
        generate(source, "a", "--tokenizer", "bytes")
        output = capsys.readouterr()
        assert output.out.startswith("a") and len(output.out) > 2 and not output.err


def test_a_mistake_or_a_diverged_model_gets_one_message(tmp_path):
    settings = LLAMA | {"num_layers": 1}
    weights = dc.load_plain_tensors(save_random(tmp_path / "random", settings))
    weights["output.weight"][5, 0] = torch.nan
    source = save(tmp_path / "diverged", settings, weights)
    for options, message in (
        (["--prompt", "a", "--temperature", "0"], "logits are not finite"),
        (["--prompt", "a"], "logits are not finite"),
        (["--prompt", "caf\udce9"], "not valid UTF-8"),
    ):
        with pytest.raises(SystemExit, match=message):
            main(["generate", source, "--tokenizer", "bytes", *options])
