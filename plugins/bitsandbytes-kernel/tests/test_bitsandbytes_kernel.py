import qbackend
from qbackend.backends.cpu.kernel import VectorKernel
from qbackend.conformance.samples import tiny_model
from qbackend.conformance.testing import conformance_test

test_conformance = conformance_test(quant="nf4", only="*/bitsandbytes/*")


def test_it_runs_where_the_native_kernel_cannot(monkeypatch):
    monkeypatch.setattr(VectorKernel, "refusal", lambda *_: "is switched off")
    facts = qbackend.report(qbackend.load(tiny_model("llama"), "nf4", "cpu")).to_dict()
    assert {layer["kernel"] for layer in facts["layers"].values()} == {"bitsandbytes"}
    assert facts["check"]["passed"]
