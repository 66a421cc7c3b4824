import json

import qbackend
from qbackend.conformance.samples import tiny_model, tokens
from qbackend.conformance.testing import conformance_test

test_conformance = conformance_test(quant="int4-gptq")


def test_it_runs_on_the_tuned_kernels_and_saves_as_standard_gptq(tmp_path):
    model = qbackend.load(tiny_model("llama"), "int4", "cpu", calibration=tokens(8, 32))
    assert qbackend.report(model).to_dict()["fused_step"]["on"]
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (config["quant_method"], config["bits"], config["sym"]) == ("gptq", 4, True)
    assert qbackend.load(tmp_path, device="cpu")(tokens()).logits.equal(model(tokens()).logits)
