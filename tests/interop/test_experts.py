import json

import pytest
import torch

from mpcore.cli import main
from mpcore.errors import ConfigError
from mpcore.interop import convert, open_model
from mpcore.interop.hf_config import read_config
from mpcore.training.settings import load_config
from mpcore.training.trainer import Trainer
from tests.harness import MOE, assemble, boxes
from tests.interop.helpers import (
    assert_near,
    assert_same_bits,
    edit_json,
    load_in_transformers,
    our_logits,
    save_random,
    save_transformers,
    tensors_of,
    their_logits,
)
from tests.interop.test_conversion import history, train
from tests.interop.test_generation import generate
from tests.interop.test_huggingface import MODELS, stored_weights


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    settings = {"num_local_experts": 4, "vocab_size": 256, "eos_token_id": None}
    return save_transformers(tmp_path_factory.mktemp("mixtral"), "mixtral", **settings)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_stacked_experts_come_in_and_go_out_under_the_hubs_names(tmp_path, family):
    stacked = save_transformers(tmp_path / "stacked", family, stacked=True, **MODELS[family])
    assert "model.layers.0.mlp.experts.gate_up_proj" in stored_weights(stacked)
    convert(stacked, str(tmp_path / "ours"), layout={"tp": 2, "ep": 4})
    convert(str(tmp_path / "ours"), str(tmp_path / "out"), "hf")
    assert_near(our_logits(tmp_path / "ours"), their_logits(stacked))
    apart = save_transformers(tmp_path / "apart", family, **MODELS[family])
    assert_same_bits(stored_weights(tmp_path / "out"), stored_weights(apart))
    assert json.loads((tmp_path / "out/config.json").read_text()).keys() & {"num_experts", "num_local_experts"} == {
        "num_local_experts" if family == "mixtral" else "num_experts"  # as transformers 4 needs them
    }


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"mlp_only_layers": [0]}, r"mlp_only_layers=\[0\] puts dense layers"),
        ({"decoder_sparse_step": 2}, "decoder_sparse_step=2 puts dense layers"),
        ({"num_experts": 0}, "num_experts"),
        ({"num_experts": 8, "num_local_experts": 16}, "mean the same, but are 8 and 16"),
        ({"model_type": "qwen2_moe"}, "model_type='qwen2_moe'"),
    ],
)
def test_experts_that_cannot_be_expressed_are_refused(changes, named):
    with pytest.raises(ConfigError, match=named):
        read_config({"model_type": "qwen3_moe"} | changes)


def test_a_routing_that_no_family_has_is_refused(tmp_path):
    source = save_random(tmp_path / "in", MOE | {"moe": {"num_experts": 2, "normalize_top_k": False}})
    with pytest.raises(ConfigError, match=r"mixtral, cannot express moe\.normalize_top_k=False"):
        convert(source, str(tmp_path / "out"), "hf")


def test_router_noise_is_reported_and_absurd_counts_are_refused(tmp_path):
    source = save_transformers(tmp_path, "mixtral", router_jitter_noise=0.01)
    assert "router_jitter_noise=0.01 is not applied" in open_model(source).notes[0]
    edit_json(tmp_path / "config.json", num_local_experts=10**9)
    with pytest.raises(ConfigError, match="2000000000 experts"):
        open_model(source)


def test_a_run_is_converted_to_another_ep_and_resumes_as_the_original_does(tmp_path, ranks):
    model = MOE | {"num_layers": 1, "vocab_size": 256}
    train(tmp_path / "run", 1, model)
    for layout, message in (({"ep": 3}, "must divide the 8 experts"), ({"ep": 2, "dp": 3}, "must divide dp=3")):
        with pytest.raises(ConfigError, match=message):
            convert(str(tmp_path / "run"), str(tmp_path / "out"), layout=layout)
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["convert", str(tmp_path / "run"), str(tmp_path / "out"), "--ep", "2"])
    assert open_model(str(tmp_path / "out")).source.values["layout"] == {"tp": 1, "pp": 1, "dp": 2, "ep": 2}
    for name, source in (("a", "run"), ("b", "out")):
        ranks(2, train, tmp_path / name, 2, model, {"ep": 2}, resume_from=str(tmp_path / source))
    assert history(tmp_path / "a") == history(tmp_path / "b") and history(tmp_path / "a")[0][0] == 2


def test_training_starts_from_a_mixtral_and_takes_its_architecture(tmp_path, ranks, mixtral):
    settings = {"train": {"init_from": mixtral, "steps": 1, "seq_length": 8, "global_batch_size": 2}}
    settings["train"]["precision"] = "fp32"
    settings |= {"optimizer": {"lr": 0}, "parallel": {"tp": 2, "ep": 2}, "data": {"train": "demo"}}
    (tmp_path / "run.yaml").write_text(json.dumps(settings | {"output_dir": str(tmp_path)}))

    def weights_after_a_step():
        trainer = Trainer(load_config(tmp_path / "run.yaml"))
        trainer.train()
        return boxes(trainer.model.sharded_state_dict())

    assert_same_bits(assemble(ranks(4, weights_after_a_step)), tensors_of(mixtral))


def test_a_mixtral_generates_what_transformers_does(mixtral, capsys):
    expected = load_in_transformers(mixtral).generate(torch.tensor([list(b"ab")]), max_new_tokens=12)[0]
    capsys.readouterr()
    generate(mixtral, "ab", "--tokenizer", "bytes")
    assert capsys.readouterr().out == bytes(expected.tolist()).decode(errors="replace") + "\n"


def test_inspect_lists_a_layers_experts_once(mixtral, capsys):
    for options in ([], ["--json"]):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(["inspect", mixtral, *options])
    text, _, rest = capsys.readouterr().out.partition("\n{\n")
    (line,) = (line for line in text.splitlines() if line.startswith("layers.1.mlp.experts.") and ".down." in line)
    assert line.split() == ["layers.1.mlp.experts.{0..3}.down.weight", "float32", "[32,", "52]", f"{4 * 32 * 52 * 4:,}"]
    assert "moe.num_experts=4" in text and json.loads("{" + rest)["tensors"].keys() == tensors_of(mixtral).keys()
